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
        tiles_(plan, buffers.lhs, phase_, pixels_),
        weights_(plan, buffers.rhs),
        epilogue_(plan, buffers) {}

  void run(int64_t task) {
    if (!start(task)) return;
    // A phase without taps still has its zeros to write.
    const int64_t chunks = std::max<int64_t>(
        ceil_div(taps_, plan_.block.taps[2]) * ceil_div(inputs_, plan_.block.inputs), 1);
    // If no sums wait for a later chunk in the buffer, every tile uses the same rows of it.
    const int64_t pitch = round_up(plan_.block.outputs, kLanes);
    const int64_t pixel_pitch = chunks > 1 && !in_place_ ? pitch : 0;
    float* const sums = scratch(Buffer::kSums, kTileRows * pitch + pixels_.size() * pixel_pitch);

    for (int64_t i = 0; i < chunks; ++i) {
      select(chunk(i));
      for (Range tile = pixels_.tile_after({}); !tile.empty(); tile = pixels_.tile_after(tile)) {
        convolve(tile, {sums + tile.begin * pixel_pitch, pitch, /*add=*/i > 0},
                 /*last=*/i == chunks - 1);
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
      phase_.source = Strides::dense(sizes(phase_.axes, &Axis::input), channels_.groups * inputs_);
      taps_ = volume(sizes(phase_.axes, &Axis::kernel));
      epilogue_.select(outputs + group * channels_.outputs);
      in_place_ = epilogue_.fits_microkernel(dot_ ? 1 : kLanes);
    }
    pixels_.fill(phase_, plan_.problem.batch, index.take(most_pixels_, plan_.block.pixels[2]));
    return pixels_.size() > 0;
  }

  Chunk chunk(int64_t number) const {
    BlockIndex index(number);
    const Range inputs = index.take(inputs_, plan_.block.inputs);
    return {taps_ > 0 ? index.take(taps_, plan_.block.taps[2]) : Range{}, inputs};
  }

  // Weights that fit in one chunk stay packed from task to task.
  void select(const Chunk& chunk) {
    if (chunk_ != chunk) weights_.pack(phase_, chunk_.emplace(chunk), group_, outputs_);
    tiles_.select(chunk, group_ * inputs_);
  }

  // What the next tile reads and writes.
  Queue look_ahead(Range next, bool first_write) {
    if (next.empty()) return {};
    lines_.clear();
    tiles_.list_lines(next.begin, lines_);
    if (first_write && !hardware_follows(outputs_.size() * size_of(plan_.problem.result_dtype))) {
      epilogue_.list_lines(pixels_.results(next), lines_);
    }
    return lines_.all();
  }

  void convolve(Range pixels, Sums buffer, bool last) {
    const Tile tile = tiles_.make(pixels);
    const bool write = last && !in_place_;
    if (tile.steps.empty() && buffer.add && !last) return;
    const auto results = pixels_.results(pixels);
    TileSums sums = buffer.tile();
    if (in_place_) epilogue_.aim(sums, results, last);
    Queue ahead =
        look_ahead(pixels_.tile_after(pixels), /*first_write=*/in_place_ ? !buffer.add : last);

    const int64_t width = write ? kStripWidth : outputs_.size();
    for (int64_t first = 0; first < outputs_.size(); first += width) {
      const Range strip{first, std::min(first + width, outputs_.size())};
      if (dot_) {
        dot_product(tile, weights_.panels(), strip, sums, ahead);
      } else {
        outer_product(tile, weights_.panels(), strip, plan_.pairs, sums, ahead);
      }
      if (write) epilogue_.write_pixels(buffer.at(0, first), results, strip);
    }
  }

  const Plan& plan_;
  const Channels channels_;
  const int64_t inputs_;  // Of a group, in lanes.
  const int64_t most_pixels_;
  const bool dot_;

  // The task at hand.
  int64_t phase_index_ = 0, group_ = 0, taps_ = 0;
  bool in_place_ = false;  // The sums go straight to the result.
  Range outputs_;
  Phase phase_;
  PixelList pixels_;
  std::optional<Chunk> chunk_;

  Tiles tiles_;
  PackedWeights weights_;
  Epilogue epilogue_;
  Lines lines_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
