// The direct macrokernel's left operand: six pixels of the source, under one chunk of the sum.
#pragma once

#include "cpu/kernels/microkernels.h"
#include "cpu/kernels/pack.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Tiles {
 public:
  // Follows the caller's phase and pixels as they change.
  Tiles(const Plan& plan, const Phase& phase, const PixelList& pixels)
      : phase_(phase),
        pixels_(pixels),
        dot_(plan.kernel.lanes == Lanes::kSum),
        pairs_(plan.terms_per_lane() == 2),
        pairs_in_copy_(plan.pairs_in_copy),
        by_tap_(!plan.kernel.packs && plan.problem.taps() > 1),
        pitch_(spread_pitch(plan.block.taps[2] * plan.block.inputs + kLanes)),
        copies_(scratch(Buffer::kSource, kTileRows * pitch_)) {
    if (by_tap_) std::fill_n(copies_, plan.block.inputs, 0.0f);
  }

  // The chunk's inputs count from `first_input`. Must follow any change of the pixels.
  void select(const Source& source, const Chunk& chunk, int64_t first_input) {
    source_ = pairs_ ? source.as_pairs() : source;
    chunk_ = chunk;
    first_input_ = first_input;
    listed_taps_.reset();
    lines_taps_.reset();
    listed_run_ = -1;
    if (by_tap_ && !chunk.taps.empty())
      tap_ =
          corner(BlockIndex(chunk.taps.begin).take(sizes(phase_.axes, &Axis::kernel), {1, 1, 1}));
  }

  // Valid until the next one is made.
  [[gnu::always_inline]] Tile make(Range pixels) {
    if (by_tap_) return under_one_tap(pixels);
    if (can_read_in_place(pixels)) return in_place(pixels);
    return kHasPairs && pairs_in_copy_ ? copy_as_pairs(pixels) : copy(pixels);
  }

  // Of a 1x1 layer, whose rows start with the chunk's inputs wherever the caller has put them.
  [[gnu::noinline]] Tile make(const Source& given, std::span<const int64_t> rows) {
    const Source source = pairs_ ? given.as_pairs() : given;
    only_step_ = {0, 0, int32_t(chunk_.inputs.size())};
    Tile tile{.steps = {&only_step_, 1}};
    for (size_t r = 0; r < kTileRows; ++r) {
      if (r >= rows.size()) {
        tile.rows[r] = tile.rows[r - 1];
      } else if (source.dtype == Dtype::kFloat32 && !dot_) {
        tile.rows[r] = static_cast<const float*>(source.data) + (pairs_ ? rows[r] / 2 : rows[r]);
      } else {
        pack_steps(source, rows[r], tile.steps, copies_ + r * pitch_);
        tile.rows[r] = copies_ + r * pitch_;
      }
    }
    return tile;
  }

  // What the tile from this pixel on will read, if it is like the one just made.
  void list_lines(int64_t pixel, Lines& lines) const {
    const auto first = reinterpret_cast<uintptr_t>(source_.data);
    lines.add(lines_.all(), first + source_of(pixel) * size_of(source_.dtype));
  }

 private:
  int64_t source_of(int64_t pixel) const { return pixels_.source(pixel) + first_input_; }

  std::span<const Step> steps_of(const Ranges& valid_taps) {
    if (listed_taps_ != valid_taps)
      list_steps(phase_, chunk_, listed_taps_.emplace(valid_taps), steps_);
    return steps_.list();
  }

  [[gnu::noinline]] void start_run(int64_t pixel) {
    listed_run_ = pixels_.run_of(pixel);
    steps_of(pixels_.valid_taps(pixel));
    if (lines_taps_ != listed_taps_) plan_lines();
  }

  [[gnu::always_inline]] bool can_read_in_place(Range pixels) {
    const int64_t last = pixels.end - 1;
    if (pixels_.run_of(last) != listed_run_) start_run(last);
    if (source_.dtype != Dtype::kFloat32 || !pixels_.same_taps(pixels.begin, last)) return false;
    // A dot product loads whole vectors, even at the end of a step.
    const auto steps = steps_.list();
    return !dot_ || steps.empty() ||
           source_of(last) + steps.back().row + steps.back().length + kLanes <= source_.size;
  }

  // Follows can_read_in_place, which has listed the steps.
  [[gnu::always_inline]] Tile in_place(Range pixels) const {
    Tile tile;
    tile.steps = steps_.list();
    JAXCONV_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const int64_t pixel = std::min(pixels.begin + r, pixels.end - 1);
      tile.rows[r] = static_cast<const float*>(source_.data) + source_of(pixel);
    }
    return tile;
  }

  // A small image has few pixels with the same valid taps. Under one tap that does not matter: each
  // reads the source, or a row of zeros.
  [[gnu::noinline]] Tile under_one_tap(Range pixels) {
    only_step_ = {0, 0, int32_t(chunk_.inputs.size())};
    Tile tile{};
    for (int r = 0; r < kTileRows; ++r) {
      const int64_t pixel = std::min(pixels.begin + r, pixels.end - 1);
      const Ranges& valid_taps = pixels_.valid_taps(pixel);
      tile.rows[r] = copies_;
      if (!contains(valid_taps, tap_)) continue;
      tile.rows[r] = static_cast<const float*>(source_.data) + source_of(pixel) +
                     phase_.source.across(distance(phase_.axes, valid_taps, tap_)) +
                     chunk_.inputs.begin;
      tile.steps = {&only_step_, 1};
    }
    return tile;
  }

  // As floats, with zeros for the taps that only some of the pixels have.
  [[gnu::noinline]] Tile copy(Range pixels) {
    const bool mixed = !pixels_.same_taps(pixels.begin, pixels.end - 1);
    if (mixed) listed_run_ = -1;
    Ranges all = pixels_.valid_taps(pixels.begin);
    for (int64_t i = pixels.begin; mixed && i < pixels.end; ++i)
      all = hull(all, pixels_.valid_taps(i));
    copied_steps_.clear();
    for (const Step& step : steps_of(all)) copied_steps_.add(step.packed, step.packed, step.length);

    Tile tile{.steps = copied_steps_.list()};
    for (int r = 0; r < kTileRows; ++r) {
      float* row = copies_ + std::min<int64_t>(r, pixels.size() - 1) * pitch_;
      tile.rows[r] = row;
      if (r >= pixels.size() || tile.steps.empty()) continue;
      const Ranges& valid_taps = pixels_.valid_taps(pixels.begin + r);
      if (mixed && valid_taps != all) {
        for (const Step& step : tile.steps) std::fill_n(row + step.row, step.length, 0.0f);
      }
      pack_steps(source_, source_of(pixels.begin + r), mixed ? steps_of(valid_taps) : steps_.list(),
                 row);
    }
    return tile;
  }

  // The whole chunk, with zeros for padding and for the second half of an odd last pair.
  [[gnu::noinline]] Tile copy_as_pairs(Range pixels) {
    const bool mixed = !pixels_.same_taps(pixels.begin, pixels.end - 1);
    if (mixed) listed_run_ = -1;
    const int64_t terms = chunk_.taps.size() * chunk_.inputs.size();
    only_step_ = {0, 0, int32_t(ceil_div(terms, 2))};
    Tile tile{.steps = {&only_step_, terms > 0}};
    for (int r = 0; r < kTileRows; ++r) {
      float* row = copies_ + std::min<int64_t>(r, pixels.size() - 1) * pitch_;
      tile.rows[r] = row;
      if (r >= pixels.size()) continue;
      for (int64_t i = 0; i < only_step_.length; i += kLanes) store(row + i, Vector{});
      pack_halves(source_, source_of(pixels.begin + r),
                  mixed ? steps_of(pixels_.valid_taps(pixels.begin + r)) : steps_.list(), row);
    }
    return tile;
  }

  // The last steps come first: they reach rows of the source that are not yet in the cache.
  void plan_lines() {
    lines_taps_ = listed_taps_;
    lines_.clear();
    const Axis& width = phase_.axes[2];
    const int64_t advance = std::min(width.stride, width.input) * phase_.source.step[2];
    const int64_t size = size_of(source_.dtype);
    if (shares_lines(advance * size)) return;
    const auto steps = steps_.list();
    for (auto last = steps.end(); last != steps.begin();) {
      const Step& step = *--last;
      if (advance <= step.length) {
        lines_.add(step.row * size, ((kTileRows - 1) * advance + step.length) * size);
        continue;
      }
      for (int r = 0; r < kTileRows; ++r) {
        lines_.add((step.row + r * advance) * size, step.length * size);
      }
    }
  }

  const Phase& phase_;
  const PixelList& pixels_;
  const bool dot_, pairs_, pairs_in_copy_, by_tap_;
  const int64_t pitch_;
  float* const copies_;

  Source source_{};
  Chunk chunk_;
  Point tap_{};  // Its only one, if by_tap_.
  int64_t first_input_ = 0;

  std::optional<Ranges> listed_taps_;  // Whose steps are listed.
  Steps steps_, copied_steps_;
  Step only_step_;

  int listed_run_;  // Of the pixels, if its valid_taps is that one.

  std::optional<Ranges> lines_taps_;
  Lines lines_;  // Counted from a tile's first pixel.
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
