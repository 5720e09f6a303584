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
  Direct(const Plan& plan, const Buffers& buffers)
      : plan_(plan),
        channels_(plan.problem),
        terms_per_lane_(plan.pairs ? 2 : 1),
        most_pixels_(most_pixels(plan.problem)),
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
        convolve(pixels, tile_sums, /*finish=*/i == chunks - 1);
      }
    }
  }

 private:
  bool dot() const { return plan_.kernel.lanes == Lanes::kSum; }

  // False if the task is empty, in one of the smaller phases.
  bool start(int64_t task) {
    // Tasks that read the same pixels follow each other.
    BlockIndex index(task);

    const Range outputs = index.take(channels_.outputs, plan_.block.outputs);
    const int64_t group = index.take(channels_.groups);
    const int64_t phase = index.take(count_phases(plan_.problem));
    const Range pixels = index.take(most_pixels_, plan_.block.pixels[2]);
    if (outputs != outputs_ || group != group_ || phase != phase_index_) {
      outputs_ = outputs, group_ = group, phase_index_ = phase;
      chunk_.reset();
      phase_ = make_phase(plan_.problem, phase);
      phase_.source =
          Grid::dense(sizes(phase_.axes, &Axis::input), channels_.all_inputs() / terms_per_lane_);
      const int64_t first = group * channels_.outputs;
      epilogue_.select({first + outputs.begin, first + outputs.end});
    }
    pixels_.fill(phase_, plan_.problem.batch, pixels);
    return pixels_.size() > 0;
  }

  // Weights that fit in one chunk stay packed from task to task.
  void select(const Chunk& chunk) {
    if (chunk_ == chunk) return;
    chunk_ = chunk;
    window_.reset();
    streams_window_.reset();
    list_taps(phase_, chunk, taps_);
    if (plan_.problem.operation == Operation::kForward) {
      pack_forward_weights();
    } else {
      pack_backward_weights();
    }
  }

  // A row of w holds the outputs of one term of the sum.
  void pack_forward_weights() {
    offsets_.clear();
    for (int64_t tap : taps_) {
      for (int64_t input = chunk_->inputs.begin; input < chunk_->inputs.end; ++input) {
        offsets_.push_back(tap + channels_.weight(group_, input * terms_per_lane_, outputs_.begin));
      }
    }
    if (plan_.pairs) {
      partners_ = offsets_;
      for (int64_t& partner : partners_) partner += channels_.input_step;
    }
    const Rows rows{w_, offsets_, 0, partners_};
    if (dot()) return pack_transposed(rows, outputs_.size(), panels_, panel_pitch_);
    pack_panels<kPanelWidth>(rows, outputs_.size(), panels_, panel_pitch_);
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
    return pixels_.sources({pixel, pixel + 1})[0] + group_ * (channels_.inputs >> plan_.pairs);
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

  void convolve(Range pixels, Sums sums, bool finish) {
    const Tile tile = make_tile(pixels);
    if (tile.steps.empty() && sums.add && !finish) return;
    if (streams_window_ != window_) plan_streams();
    const int64_t next = source_of(std::min(pixels.end, pixels_.size() - 1));
    const uintptr_t next_tile =
        reinterpret_cast<uintptr_t>(source_.data) + next * size_of(source_.dtype);
    const auto results = pixels_.results(pixels);

    const auto in_place =
        finish && !sums.add ? epilogue_.in_place(results, dot() ? 1 : kLanes) : std::nullopt;
    sums = in_place.value_or(sums);

    const Stream* stream = streams_.data();
    for (int64_t first = 0; first < outputs_.size(); first += kStripWidth) {
      const Range strip{first, std::min(first + kStripWidth, outputs_.size())};
      for (int64_t column = strip.begin; column < strip.end; column += call_width(), ++stream) {
        const Range columns{column, std::min(column + call_width(), strip.end)};
        const Stream ahead{next_tile + stream->address, stream->step};
        const Panels panels{panels_, panel_pitch_};
        if (finish && !in_place) epilogue_.prefetch(results, columns);
        if (dot()) {
          dot_product(tile, panels.from(column), columns.size(), sums.at(0, column), ahead);
        } else {
          outer_product(tile, panels.from(column / kPanelWidth).data, columns.size(), plan_.pairs,
                        sums.at(0, column), ahead);
        }
      }
      if (finish && !in_place) epilogue_.write_pixels(sums.at(0, first), results, strip);
    }
  }

  int call_width() const { return dot() ? kDotColumns : kPanelWidth; }

  // The calls for one tile share the prefetching of the next, which most often has the same steps.
  // The last steps come first: they reach rows of the source that are not in the cache yet.
  void plan_streams() {
    streams_window_ = window_;
    streams_.assign(ceil_div(outputs_.size(), call_width()), {});
    const auto steps = steps_.list();
    const Axis& width = phase_.axes[2];
    const int64_t advance = std::min(width.stride, width.input) * phase_.source.step[2];
    if (steps.empty() || advance > 2 * steps.back().length) return;

    int64_t rounds = 0;
    for (const Step& step : steps) rounds += step.length;
    if (dot()) rounds = ceil_div(rounds, kLanes) * dot_passes(outputs_.size());
    const int64_t covered = std::min(steps.size(), streams_.size());
    const int64_t parts = streams_.size() / covered, size = size_of(source_.dtype);
    for (int64_t i = 0; i < covered * parts; ++i) {
      const Step& step = steps[steps.size() - 1 - i / parts];
      const int64_t bytes = ((kTileRows - 1) * advance + step.length) * size / parts;
      streams_[i] = {uintptr_t(step.row * size + i % parts * bytes), ceil_div(bytes, rounds)};
    }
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
  Offsets taps_, offsets_, partners_;

  // The steps of the latest window, and the latest tile that had to be copied.
  std::optional<Box> window_, streams_window_;
  std::vector<Stream> streams_;
  Steps steps_, copied_steps_;
  float* rows_;
  int64_t row_pitch_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
