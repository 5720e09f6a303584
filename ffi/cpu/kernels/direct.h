// Forward and backward-data as a matrix product whose left operand is never built:
//
//   source --six pixels, in place--> Tile   --+
//                                             +--outer or dot product--> sums --epilogue--> result
//   w ------one chunk, packed------> Panels --+
//
// A task is a block of pixels and of output channels, in one phase and one group.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/microkernels.h"
#include "cpu/kernels/pack.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Direct {
 public:
  static int64_t count_tasks(const Plan& plan) {
    const Channels channels(plan.problem);
    return ceil_div(count_pixels(plan, largest_phase(plan.problem)), plan.block.pixels[2]) *
           ceil_div(channels.outputs, plan.block.outputs) * channels.groups *
           count_phases(plan.problem);
  }

  Direct(const Plan& plan, const Buffers& buffers)
      : plan_(plan),
        channels_(plan.problem),
        terms_per_lane_(plan.pairs ? 2 : 1),
        most_pixels_(count_pixels(plan, largest_phase(plan.problem))),
        source_{buffers.lhs, plan.problem.dtype, plan.problem.lhs_elements()},
        w_{buffers.rhs, plan.problem.dtype, plan.problem.rhs_elements()},
        epilogue_(plan, buffers) {
    if (plan.pairs) source_ = source_.as_pairs();
    const int64_t depth = plan.block.taps[2] * plan.block.inputs;
    row_pitch_ = spread_pitch(depth + kLanes);
    rows_ = scratch(Buffer::kSource, kTileRows * row_pitch_);
    panel_pitch_ = dot() ? row_pitch_ : spread_pitch(depth * kPanelWidth);
    panels_ = scratch(Buffer::kPacked,
                      ceil_div(plan.block.outputs, dot() ? 1 : kPanelWidth) * panel_pitch_);
  }

  void run(int64_t task) {
    if (!start(task)) return;
    const int64_t taps = volume(sizes(phase_.axes, &Axis::kernel));
    const int64_t inputs = channels_.inputs / terms_per_lane_;
    const Block& block = plan_.block;
    // A phase without taps still has its zeros to write.
    const int64_t chunks =
        std::max<int64_t>(ceil_div(taps, block.taps[2]) * ceil_div(inputs, block.inputs), 1);
    const int64_t pitch = round_up(block.outputs, kLanes);
    float* const sums = scratch(Buffer::kSums, (kTileRows + (chunks > 1) * pixels_.size()) * pitch);

    for (int64_t i = 0; i < chunks; ++i) {
      BlockIndex index(i);
      const Range chunk_inputs = index.take(inputs, block.inputs);
      select({taps ? index.take(taps, block.taps[2]) : Range{}, chunk_inputs});
      for (int64_t first = 0; first < pixels_.size(); first += kTileRows) {
        const Range pixels{first, std::min(first + kTileRows, pixels_.size())};
        const Sums tile_sums{sums + (chunks > 1) * first * pitch, pitch, i > 0};
        const bool last = i == chunks - 1;
        if (last) epilogue_.prefetch(pixels_.results(pixels));
        multiply(make_tile(pixels), tile_sums);
        if (last) epilogue_.write_pixels(tile_sums, pixels_.results(pixels));
      }
    }
  }

 private:
  static int64_t count_pixels(const Plan& plan, const Axes& axes) {
    return plan.problem.batch * volume(sizes(axes, &Axis::output));
  }

  bool dot() const { return plan_.lanes == Lanes::kSum; }

  // False if the task is empty, in one of the smaller phases.
  bool start(int64_t task) {
    BlockIndex index(task);
    Range pixels = index.take(most_pixels_, plan_.block.pixels[2]);
    const Range outputs = index.take(channels_.outputs, plan_.block.outputs);
    const int64_t group = index.take(channels_.groups);
    const int64_t phase = index.take(count_phases(plan_.problem));
    if (outputs != outputs_ || group != group_ || phase != phase_index_) {
      outputs_ = outputs, group_ = group, phase_index_ = phase;
      chunk_.reset();
      phase_ = make_phase(plan_.problem, phase);
      phase_.source =
          Grid::dense(sizes(phase_.axes, &Axis::input), channels_.all_inputs() / terms_per_lane_);
      const int64_t first = group * channels_.outputs;
      epilogue_.select({first + outputs.begin, first + outputs.end});
    }
    pixels = intersect(pixels, {0, count_pixels(plan_, phase_.axes)});
    if (!pixels.empty()) pixels_.fill(phase_, pixels);
    return !pixels.empty();
  }

  // Weights that fit in one chunk stay packed from task to task.
  void select(const Chunk& chunk) {
    if (chunk_ == chunk) return;
    chunk_ = chunk;
    window_.reset();
    list_taps(phase_, chunk, taps_);
    if (plan_.problem.operation == Operation::kForward) {
      pack_forward_weights();
    } else {
      pack_backward_weights();
    }
  }

  // A row of w holds the outputs of one term of the sum.
  void pack_forward_weights() {
    const Range inputs{chunk_->inputs.begin * terms_per_lane_,
                       chunk_->inputs.end * terms_per_lane_};
    offsets_.clear();
    for (int64_t tap : taps_) {
      for (int64_t input = inputs.begin; input < inputs.end; ++input) {
        offsets_.push_back(tap + channels_.weight(group_, input, outputs_.begin));
      }
    }
    const Rows rows{.source = w_, .offsets = offsets_, .pairs = plan_.pairs};
    if (dot()) return pack_transposed(rows, outputs_.size(), panels_, panel_pitch_);
    pack_panels(rows, outputs_.size(), kPanelWidth, panels_, panel_pitch_);
  }

  // A row of w holds one tap's terms for one output.
  void pack_backward_weights() {
    const Source w = plan_.pairs ? w_.as_pairs() : w_;
    const Range inputs = chunk_->inputs;
    const int width = dot() ? 1 : kPanelWidth;
    offsets_.clear();
    for (int64_t output = outputs_.begin; output < outputs_.end; ++output) {
      offsets_.push_back(channels_.weight(group_, 0, output) / terms_per_lane_);
    }
    float* panel = panels_;
    for (int64_t first = 0; first < outputs_.size(); first += width, panel += panel_pitch_) {
      const auto outputs =
          std::span(offsets_).subspan(first, std::min<int64_t>(width, outputs_.size() - first));
      float* to = panel;
      for (int64_t tap : taps_) {
        const int64_t column = tap / terms_per_lane_ + inputs.begin;
        if (dot()) {
          const Step all{column, 0, int32_t(inputs.size())};
          pack_steps(w, outputs[0], {&all, 1}, to);
        } else {
          pack_transposed({w, outputs, column}, inputs.size(), to, kPanelWidth);
        }
        to += inputs.size() * width;
      }
    }
  }

  std::span<const Step> steps_of(const Box& window) {
    if (window_ != window) list_steps(phase_, *chunk_, window_.emplace(window), steps_);
    return steps_.list();
  }

  int64_t source_of(int64_t pixel) const {
    return pixels_.source(pixel) + group_ * (channels_.inputs >> plan_.pairs);
  }

  // Pixels with the same window are read where they lie, if they are floats.
  Tile make_tile(Range pixels) {
    const int64_t last = pixels.end - 1;
    if (source_.dtype != Dtype::kFloat32 || !pixels_.same_window(pixels.begin, last)) {
      return copy_tile(pixels);
    }
    Tile tile{.steps = steps_of(pixels_.window(last))};
    if (dot() && !tile.steps.empty()) {
      const int64_t end = source_of(last) + tile.steps.back().row + tile.steps.back().length;
      if (end + kLanes > source_.size) return copy_tile(pixels);
    }
    for (int r = 0; r < kTileRows; ++r) {
      tile.rows[r] =
          static_cast<const float*>(source_.data) + source_of(std::min(pixels.begin + r, last));
    }
    return tile;
  }

  // Otherwise they are copied, with zeros for the taps that only some of them have.
  Tile copy_tile(Range pixels) {
    const bool same_window = pixels_.same_window(pixels.begin, pixels.end - 1);
    Box all = pixels_.window(pixels.begin);
    if (!same_window) {
      for (int64_t i = pixels.begin; i < pixels.end; ++i) all = hull(all, pixels_.window(i));
    }
    copied_steps_.clear();
    for (const Step& step : steps_of(all)) copied_steps_.add(step.packed, step.packed, step.length);

    Tile tile{.steps = copied_steps_.list()};
    for (int r = 0; r < kTileRows; ++r) {
      float* row = rows_ + std::min<int64_t>(r, pixels.size() - 1) * row_pitch_;
      tile.rows[r] = row;
      if (r >= pixels.size() || tile.steps.empty()) continue;
      const int64_t pixel = pixels.begin + r;
      if (!same_window && pixels_.window(pixel) != all) {
        for (const Step& step : tile.steps) std::fill_n(row + step.row, step.length, 0.0f);
      }
      pack_steps(source_, source_of(pixel),
                 same_window ? steps_.list() : steps_of(pixels_.window(pixel)), row);
    }
    return tile;
  }

  void multiply(const Tile& tile, Sums sums) const {
    if (tile.steps.empty() && sums.add) return;
    if (dot()) return dot_products(tile, {panels_, panel_pitch_}, outputs_.size(), sums);
    outer_products(tile, {panels_, panel_pitch_}, outputs_.size(), plan_.pairs, sums);
  }

  const Plan& plan_;
  const Channels channels_;
  const int terms_per_lane_;
  const int64_t most_pixels_;
  Source source_;
  const Source w_;
  Epilogue epilogue_;

  // The task at hand.
  int64_t phase_index_ = 0, group_ = 0;
  Range outputs_;
  Phase phase_;
  PixelList pixels_;

  // The packed weights.
  std::optional<Chunk> chunk_;
  float* panels_;
  int64_t panel_pitch_;
  Offsets taps_, offsets_;

  // The steps of the latest window, and the latest tile that had to be copied.
  std::optional<Box> window_;
  Steps steps_, copied_steps_;
  float* rows_;
  int64_t row_pitch_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
