// Forward and backward-data as one matrix product for each of Winograd's points:
//
//   source --windows of six quads--> points --+
//                                             +--outer products--> points --> sums --> epilogue
//   w ------one chunk--------------> points --+
//
// A task is a box of pixels and a block of output channels, in one phase and one group. Taps in
// depth are further terms of each product.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/loader.h"
#include "cpu/kernels/weights.h"
#include "cpu/kernels/winograd/weights.h"
#include "cpu/kernels/winograd/windows.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Winograd {
 public:
  Winograd(const Plan& plan, const Buffers& buffers, const CallSums& sums)
      : plan_(plan),
        channels_(plan.problem),
        boxes_(plan.boxes()),
        taps_(plan.block.taps[2]),
        segments_(plan.problem, plan.operands, buffers),
        row_pitch_(round_up(plan.block.taps[0] * plan.block.inputs + kLanes - 1, kLanes)),
        inputs_(points_in(Buffer::kSource, row_pitch_)),
        products_(points_in(Buffer::kPoints, kPanelWidth)),
        loader_(plan, Loader::kLhs, buffers, sums),
        windows_(plan),
        weights_(plan, buffers.rhs),
        next_weights_(plan, buffers.rhs),
        epilogue_(plan, buffers, sums) {}

  // The task that will follow the next one.
  void expect(std::optional<int64_t> task) { upcoming_ = task; }

  void run(int64_t task) {
    start(task);
    epilogue_.start(box_);
    if (!empty(box_.pixels)) {
      list_quads();
      multiply();
    }
    epilogue_.finish();
  }

 private:
  Points points_in(Buffer buffer, int64_t row_pitch) const {
    const int64_t pitch = spread_pitch(kTileRows * row_pitch);
    return {scratch(buffer, quad_points(taps_) * pitch), pitch};
  }

  struct Task {
    Box box;
    Range outputs;
    int64_t group, phase;
  };

  // Tasks with the same weights follow each other, since those may stay packed.
  Task locate(int64_t task) const {
    BlockIndex index(task);
    return {boxes_.take(index), index.take(channels_.outputs, plan_.block.outputs),
            index.take(channels_.groups), index.take(count_phases(plan_.problem))};
  }

  void list_next_weights(int64_t number, int64_t chunks) {
    const auto select = [&](const Chunk& chunk, int64_t group, Range outputs) {
      const Range taps{chunk.taps.begin * taps_ * taps_, chunk.taps.end * taps_ * taps_};
      next_weights_.select(phase_, {taps, chunk.inputs}, group, outputs);
    };
    next_weights_.clear();
    if (number < chunks) return select(chunk(number), group_, outputs_);
    if (!upcoming_) return;
    const Task next = locate(*upcoming_);
    const bool stays_packed = chunks == 1 && next.outputs == outputs_ && next.group == group_;
    if (next.phase == phase_index_ && !stays_packed) select(chunk(0), next.group, next.outputs);
  }

  void start(int64_t task) {
    const auto [box, outputs, group, phase] = locate(task);
    box_ = box;
    if (outputs != outputs_ || group != group_ || phase != phase_index_) {
      outputs_ = outputs, group_ = group, phase_index_ = phase;
      packed_.reset();
      phase_ = make_phase(plan_.problem, phase);
      epilogue_.select(outputs + group * channels_.outputs);
    }
    box_.place += phase * boxes_.places();
    box_ = within(phase_, box_);
  }

  void list_quads() {
    patch_.locate(loader_.operand(), phase_, box_, plan_.block.inputs);
    segments_.cut(box_, parts_);
    quads_.clear();
    for (const Part& part : parts_)
      add_quads(listed_ = patch_.phase_of(part), part.box.images.size(), quads_);
  }

  // A phase without taps in depth still has its zeros to write.
  int64_t depth_taps() const { return std::max<int64_t>(phase_.axes[0].kernel, 1); }

  // A staged patch serves all the taps of its inputs.
  Chunk chunk(int64_t number) const {
    BlockIndex index(number);
    const Range taps =
        intersect(index.take(depth_taps(), plan_.block.taps[0]), {0, phase_.axes[0].kernel});
    return {taps, index.take(channels_.inputs, plan_.block.inputs)};
  }

  void multiply() {
    const int64_t chunks = ceil_div(depth_taps(), plan_.block.taps[0]) *
                           ceil_div(channels_.inputs, plan_.block.inputs);
    const int64_t count = quads_.size();
    // If no sums wait for a later chunk, every tile uses the same rows of the buffer.
    const int64_t pitch = round_up(plan_.block.outputs, kLanes);
    const int64_t quad_pitch = chunks > 1 ? kQuadPixels * pitch : 0;
    float* const sums =
        scratch(Buffer::kSums, kTileRows * kQuadPixels * pitch + count * quad_pitch);

    for (int64_t i = 0; i < chunks; ++i) {
      select(chunk(i));
      list_next_weights(i + 1, chunks);
      for (int64_t first = 0; first < count; first += kTileRows) {
        const Sums rows{sums + first * quad_pitch, pitch, /*add=*/i > 0};
        const bool last = i == chunks - 1;
        transform_windows(tile_from(first));
        list_lines(first, rows, last);
        next_weights_.add_share(std::max<int64_t>(count / kTileRows, 1), lines_);
        multiply(tile_from(first), rows, lines_.all());
        if (last) write(tile_from(first), rows);
      }
    }
  }

  std::span<const Quad> tile_from(size_t first) const {
    const auto rest = std::span(quads_).subspan(std::min(first, quads_.size()));
    return rest.first(std::min<size_t>(rest.size(), kTileRows));
  }

  void select(const Chunk& chunk) {
    if (packed_ != chunk) weights_.pack(phase_, packed_.emplace(chunk), group_, outputs_);
    if (chunk.taps.begin > 0) return;
    const Range channels = chunk.inputs + group_ * channels_.inputs;
    windows_.select(loader_.load(patch_, channels), listed_, channels);
  }

  // Leaves out the taps in depth for which all the quads read padding.
  void transform_windows(std::span<const Quad> quads) {
    const auto& [taps, inputs] = *packed_;
    Range valid = quads[0].depth_taps;
    for (const Quad& quad : quads) valid = hull(valid, quad.depth_taps);
    valid = intersect(valid, taps);
    const int32_t skipped = (valid.begin - taps.begin) * inputs.size();
    step_ = {0, skipped, int32_t(std::max<int64_t>(valid.size(), 0) * inputs.size())};
    for (size_t r = 0; r < quads.size(); ++r) {
      for (int64_t tap = valid.begin; tap < valid.end; ++tap) {
        windows_.transform(quads[r], tap,
                           inputs_ + (r * row_pitch_ + (tap - valid.begin) * inputs.size()));
      }
    }
  }

  // What this tile will write, and what the next will read.
  void list_lines(int64_t first, Sums sums, bool last) {
    lines_.clear();
    if (sums.add || !last) {
      const int64_t floats = tile_from(first).size() * kQuadPixels * sums.pitch;
      lines_.add(reinterpret_cast<uintptr_t>(sums.data), floats * sizeof(float));
    }
    if (last) epilogue_.list_lines(list_results(tile_from(first)), lines_);
    for (const Quad& quad : tile_from(first + kTileRows)) {
      const Range taps = intersect(quad.depth_taps, packed_->taps);
      for (int64_t tap = taps.begin; tap < taps.end; ++tap) windows_.list_lines(quad, tap, lines_);
    }
  }

  void multiply(std::span<const Quad> quads, Sums sums, Queue ahead) {
    Tile tile{.steps = {&step_, step_.length > 0}, .height = int(quads.size())};
    const auto to_outputs =
        taps_ == 3 ? from_points<PointsToOutputs, 4, 2> : from_points<PointsToOutputs, 3, 2>;
    Vector doubt{};
    for (int64_t first = 0; first < outputs_.size(); first += kPanelWidth) {
      const Range columns{0, std::min<int64_t>(outputs_.size() - first, kPanelWidth)};
      for (int point = 0; point < quad_points(taps_); ++point) {
        for (int r = 0; r < kTileRows; ++r)
          tile.rows[r] = inputs_[point] + std::min(r, tile.height - 1) * row_pitch_;
        outer_product(tile, weights_.panels(point).from(first / kPanelWidth), columns,
                      /*pairs=*/false, Sums{products_[point], kPanelWidth, false}.tile(), ahead);
      }
      for (int r = 0; r < tile.height; ++r) {
        doubt += to_outputs(products_ + r * kPanelWidth, columns.size(),
                            sums.at(r * kQuadPixels, first));
      }
    }
    require_finite(doubt);
  }

  // Of the outputs that exist.
  std::span<const int64_t> list_results(std::span<const Quad> quads) {
    size_t count = 0;
    for (const Quad& quad : quads) {
      for (int i = 0; i < kQuadPixels; ++i) {
        results_[count] = quad.result + phase_.result.across({0, i / kQuadSide, i % kQuadSide});
        count += quad.outputs >> i & 1;
      }
    }
    return {results_, count};
  }

  void write(std::span<const Quad> quads, Sums sums) {
    const auto results = list_results(quads);
    if (results.size() < quads.size() * kQuadPixels) close_gaps(quads, sums);
    epilogue_.write_pixels(sums, results, {0, outputs_.size()});
  }

  // Drops the rows of outputs that lie past the edge.
  static void close_gaps(std::span<const Quad> quads, Sums sums) {
    for (size_t row = 0, kept = 0; row < quads.size() * kQuadPixels; ++row) {
      if (!(quads[row / kQuadPixels].outputs >> row % kQuadPixels & 1)) continue;
      if (kept < row) std::copy_n(sums.at(row, 0).data, sums.pitch, sums.at(kept, 0).data);
      ++kept;
    }
  }

  const Plan& plan_;
  const Channels channels_;
  const Boxes boxes_;
  const int taps_;  // Along the height, and along the width.
  const Segments segments_;
  const int64_t row_pitch_;
  const Points inputs_, products_;  // Of one tile. The second holds one panel.

  // The task at hand.
  int64_t phase_index_ = 0, group_ = 0;
  std::optional<int64_t> upcoming_;
  Range outputs_;
  Box box_;
  Phase phase_, listed_;  // The second is as the patch has it.
  Patch patch_;
  Parts parts_;
  Quads quads_;

  // The chunk and the tile at hand.
  std::optional<Chunk> packed_;
  Step step_;
  int64_t results_[kTileRows * kQuadPixels];

  Loader loader_;
  Windows windows_;
  WeightPoints weights_;
  NextWeights next_weights_;
  Epilogue epilogue_;
  Lines lines_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
