// The direct driver's left operand: six pixels of the source, under one chunk of the sum.
#pragma once

#include "cpu/kernels/microkernels.h"
#include "cpu/kernels/pack.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Tiles {
 public:
  // Follows the caller's phase and pixels as they change.
  Tiles(const Plan& plan, const void* source, const Phase& phase, const PixelList& pixels)
      : phase_(phase),
        pixels_(pixels),
        dot_(plan.kernel.lanes == Lanes::kSum),
        source_{source, plan.problem.dtype, plan.problem.lhs_elements()},
        pitch_(spread_pitch(plan.block.taps[2] * plan.block.inputs + kLanes)),
        copies_(scratch(Buffer::kSource, kTileRows * pitch_)) {
    if (plan.pairs) source_ = source_.as_pairs();
  }

  // Each tile will go to `calls` microkernels. The chunk's inputs count from `first_input`.
  void select(const Chunk& chunk, int64_t first_input, int64_t calls) {
    chunk_ = chunk;
    first_input_ = first_input;
    streams_.resize(calls);
    window_.reset();
    streams_window_.reset();
  }

  // Valid until the next one is made.
  Tile make(Range pixels) {
    const Tile tile = can_read_in_place(pixels) ? in_place(pixels) : copy(pixels);
    if (streams_window_ != window_) plan_streams();
    const int64_t next = source_of(std::min(pixels.end, pixels_.size() - 1));
    next_tile_ = reinterpret_cast<uintptr_t>(source_.data) + next * size_of(source_.dtype);
    return tile;
  }

  // One call's share of prefetching the tile that follows.
  Stream ahead(int64_t call) const {
    return {next_tile_ + streams_[call].address, streams_[call].step};
  }

 private:
  int64_t source_of(int64_t pixel) const { return pixels_.source(pixel) + first_input_; }

  std::span<const Step> steps_of(const Box& window) {
    if (window_ != window) list_steps(phase_, chunk_, window_.emplace(window), steps_);
    return steps_.list();
  }

  bool can_read_in_place(Range pixels) {
    const int64_t last = pixels.end - 1;
    if (source_.dtype != Dtype::kFloat32 || !pixels_.same_window(pixels.begin, last)) return false;
    // A dot product loads whole vectors, even at the end of a step.
    const auto steps = steps_of(pixels_.window(last));
    return !dot_ || steps.empty() ||
           source_of(last) + steps.back().row + steps.back().length + kLanes <= source_.size;
  }

  // Follows can_read_in_place, which has listed the steps.
  Tile in_place(Range pixels) const {
    Tile tile{.steps = steps_.list()};
    for (int r = 0; r < kTileRows; ++r) {
      const int64_t pixel = std::min(pixels.begin + r, pixels.end - 1);
      tile.rows[r] = static_cast<const float*>(source_.data) + source_of(pixel);
    }
    return tile;
  }

  // As floats, with zeros for the taps that only some of the pixels have.
  Tile copy(Range pixels) {
    const bool mixed = !pixels_.same_window(pixels.begin, pixels.end - 1);
    Box all = pixels_.window(pixels.begin);
    for (int64_t i = pixels.begin; mixed && i < pixels.end; ++i) all = hull(all, pixels_.window(i));
    copied_steps_.clear();
    for (const Step& step : steps_of(all)) copied_steps_.add(step.packed, step.packed, step.length);

    Tile tile{.steps = copied_steps_.list()};
    for (int r = 0; r < kTileRows; ++r) {
      float* row = copies_ + std::min<int64_t>(r, pixels.size() - 1) * pitch_;
      tile.rows[r] = row;
      if (r >= pixels.size() || tile.steps.empty()) continue;
      const Box& window = pixels_.window(pixels.begin + r);
      if (mixed && window != all) {
        for (const Step& step : tile.steps) std::fill_n(row + step.row, step.length, 0.0f);
      }
      pack_steps(source_, source_of(pixels.begin + r), mixed ? steps_of(window) : steps_.list(),
                 row);
    }
    return tile;
  }

  // The next tile most often has the same steps, and each step of its six pixels is one stretch of
  // memory. The last steps come first: they reach rows of the source that are not yet in the cache.
  void plan_streams() {
    streams_window_ = window_;
    std::ranges::fill(streams_, Stream{});
    const auto steps = steps_.list();
    const Axis& width = phase_.axes[2];
    const int64_t advance = std::min(width.stride, width.input) * phase_.source.step[2];
    if (steps.empty() || advance > 2 * steps.back().length) return;  // Mostly gaps.

    int64_t rounds = 0;
    for (const Step& step : steps) rounds += dot_ ? ceil_div(step.length, kLanes) : step.length;
    const int64_t covered = std::min(steps.size(), streams_.size());
    const int64_t parts = streams_.size() / covered, size = size_of(source_.dtype);
    for (int64_t i = 0; i < covered * parts; ++i) {
      const Step& step = steps[steps.size() - 1 - i / parts];
      const int64_t bytes = ((kTileRows - 1) * advance + step.length) * size / parts;
      streams_[i] = {uintptr_t(step.row * size + i % parts * bytes), ceil_div(bytes, rounds)};
    }
  }

  const Phase& phase_;
  const PixelList& pixels_;
  const bool dot_;
  Source source_;
  const int64_t pitch_;
  float* const copies_;

  Chunk chunk_;
  int64_t first_input_ = 0;

  std::optional<Box> window_;  // Whose steps are listed.
  Steps steps_, copied_steps_;

  std::optional<Box> streams_window_;
  std::vector<Stream> streams_;  // Counted from the next tile's first pixel.
  uintptr_t next_tile_ = 0;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
