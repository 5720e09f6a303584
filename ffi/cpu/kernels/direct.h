// Forward and backward-data as a matrix product whose left operand is never built:
//
//   source --six pixels, in place--> Tile   --+
//                                             +--outer or dot product--> sums --epilogue--> result
//   w ------one chunk, packed------> Panels --+
//
// A task is a block of pixels and of output channels, in one phase and one group.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/tiles.h"
#include "cpu/kernels/weights.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Direct {
 public:
  Direct(const Plan& plan, const Buffers& buffers)
      : plan_(plan),
        channels_(plan.problem),
        inputs_(channels_.inputs / plan.terms_per_lane()),
        most_pixels_(most_pixels(plan.problem)),
        dot_(plan.kernel.lanes == Lanes::kSum),
        call_width_(dot_ ? kDotColumns : kPanelWidth),
        tiles_(plan, buffers.lhs, phase_, pixels_),
        weights_(plan, buffers.rhs),
        epilogue_(plan, buffers) {}

  void run(int64_t task) {
    if (!start(task)) return;
    const Block& block = plan_.block;
    const int64_t taps = volume(sizes(phase_.axes, &Axis::kernel));
    // A phase without taps still has its zeros to write.
    const int64_t chunks =
        std::max<int64_t>(ceil_div(taps, block.taps[2]) * ceil_div(inputs_, block.inputs), 1);
    // With one chunk, no sums have to wait, and every tile uses the same rows.
    const int64_t pitch = round_up(block.outputs, kLanes), pixel_pitch = chunks > 1 ? pitch : 0;
    float* const sums = scratch(Buffer::kSums, kTileRows * pitch + pixels_.size() * pixel_pitch);

    for (int64_t i = 0; i < chunks; ++i) {
      BlockIndex index(i);
      const Range inputs = index.take(inputs_, block.inputs);
      select({taps > 0 ? index.take(taps, block.taps[2]) : Range{}, inputs});
      for (Range tile = pixels_.tile_after({}); !tile.empty(); tile = pixels_.tile_after(tile)) {
        convolve(tile, {sums + tile.begin * pixel_pitch, pitch, /*add=*/i > 0},
                 /*finish=*/i == chunks - 1);
      }
    }
  }

 private:
  // False if the task is empty, in one of the smaller phases.
  bool start(int64_t task) {
    // Tasks that read the same pixels follow each other.
    BlockIndex index(task);
    const Range outputs = index.take(channels_.outputs, plan_.block.outputs);
    const int64_t group = index.take(channels_.groups);
    const int64_t phase = index.take(count_phases(plan_.problem));
    if (outputs != outputs_ || group != group_ || phase != phase_index_) {
      outputs_ = outputs, group_ = group, phase_index_ = phase;
      chunk_.reset();
      phase_ = make_phase(plan_.problem, phase);
      // Tiles count a pair as one element.
      phase_.source = Grid::dense(sizes(phase_.axes, &Axis::input), channels_.groups * inputs_);
      epilogue_.select(outputs + group * channels_.outputs);
    }
    pixels_.fill(phase_, plan_.problem.batch, index.take(most_pixels_, plan_.block.pixels[2]));
    return pixels_.size() > 0;
  }

  // Weights that fit in one chunk stay packed from task to task.
  void select(const Chunk& chunk) {
    if (chunk_ == chunk) return;
    chunk_ = chunk;
    weights_.pack(phase_, chunk, group_, outputs_);
    tiles_.select(chunk, group_ * inputs_, ceil_div(outputs_.size(), call_width_));
  }

  void convolve(Range pixels, Sums sums, bool finish) {
    const Tile tile = tiles_.make(pixels);
    if (tile.steps.empty() && sums.add && !finish) return;
    const auto results = pixels_.results(pixels);
    const auto next_results = pixels_.results(finish ? pixels_.tile_after(pixels) : Range{});
    if (finish && !sums.add) {
      if (const auto in_place = epilogue_.in_place(results, dot_ ? 1 : kLanes)) {
        sums = *in_place;
        finish = false;
      }
    }

    int64_t call = 0;
    for (int64_t first = 0; first < outputs_.size(); first += kStripWidth) {
      const Range strip{first, std::min(first + kStripWidth, outputs_.size())};
      for (int64_t column = strip.begin; column < strip.end; column += call_width_, ++call) {
        const Range columns{column, std::min(column + call_width_, strip.end)};
        prefetch_results(next_results, columns);
        if (dot_) {
          dot_product(tile, weights_.panels().from(column), columns.size(), sums.at(0, column),
                      tiles_.ahead(call));
        } else {
          outer_product(tile, weights_.panels().from(call).data, columns.size(), plan_.pairs,
                        sums.at(0, column), tiles_.ahead(call));
        }
      }
      if (finish) epilogue_.write_pixels(sums.at(0, first), results, strip);
    }
  }

  // One call's share of the next tile's results: in the order of memory, if they are one stretch.
  void prefetch_results(std::span<const int64_t> pixels, Range columns) const {
    if (pixels.empty() || outputs_.size() != phase_.result.step[2])
      return epilogue_.prefetch(pixels, columns);
    epilogue_.prefetch(pixels.first(1), {columns.begin * kTileRows, columns.end * kTileRows});
  }

  const Plan& plan_;
  const Channels channels_;
  const int64_t inputs_;  // Of a group, in lanes.
  const int64_t most_pixels_;
  const bool dot_;
  const int call_width_;

  // The task at hand.
  int64_t phase_index_ = 0, group_ = 0;
  Range outputs_;
  Phase phase_;
  PixelList pixels_;
  std::optional<Chunk> chunk_;

  Tiles tiles_;
  PackedWeights weights_;
  Epilogue epilogue_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
