// How the direct macrokernel avoids padding: it sorts pixels by the taps that they really have.
#pragma once

#include "cpu/geometry.h"
#include "cpu/tile.h"

namespace jaxconv::cpu {

// Some pixels of a phase. A pixel's valid taps are those that read the source and not its padding.
// Pixels with the same valid taps are next to each other, and make a run.
class PixelList {
 public:
  // `pixels` counts through the images, then depth, height and width. It may go past their end.
  void add(const Phase& phase, int64_t images, Range pixels = kAll);
  void clear();

  int64_t size() const { return size_; }
  // Runs are numbered in the order of the list.
  int run_of(int64_t pixel) const { return run_of_pixel_[pixel]; }
  const Ranges& valid_taps(int64_t pixel) const { return runs_[run_of(pixel)].valid_taps; }
  bool same_taps(int64_t a, int64_t b) const { return run_of(a) == run_of(b); }
  int64_t end_of_run(int64_t pixel) const { return runs_[run_of(pixel)].end; }
  Range tile_after(Range tile) const { return {tile.end, std::min(tile.end + kTileRows, size())}; }
  // From the start of the first tile that has any of these taps, to the last pixel that has.
  Range tiles_under(Range taps) const;

  // Where each pixel's first valid tap reads, and where the result goes.
  int64_t source(int64_t pixel) const { return sources_[pixel]; }
  std::span<const int64_t> sources(Range pixels) const {
    return std::span(sources_).subspan(pixels.begin, pixels.size());
  }
  std::span<const int64_t> results(Range pixels) const {
    return std::span(results_).subspan(pixels.begin, pixels.size());
  }

 private:
  // Neighbours along one axis that have the same valid taps.
  struct Band {
    Range outputs, taps;
  };

  struct Run {
    Ranges valid_taps;
    Range taps;  // From the first of them to the last, in row-major order.
    int64_t end;
  };

  static void list_bands(const Axis& axis, Range outputs, std::vector<Band>& bands);
  // Adds those of the pixels that lie where the bands cross.
  void add_run(const Phase& phase, const std::array<Band, kMaxRank>& bands, Range pixels);

  std::array<std::vector<Band>, kMaxRank> bands_;
  Range taps_;  // Of all the runs.
  std::vector<Run> runs_;
  std::vector<int> run_of_pixel_;
  Offsets sources_, results_;
  int64_t size_ = 0;
};

// The part of the sum whose weights are packed at one time, tap after tap.
struct Chunk {
  Range taps;  // In row-major order.
  Range inputs;

  bool operator==(const Chunk&) const = default;
};

// The steps that cover the valid taps' share of a chunk, counted from the first of them.
void list_steps(const Phase& phase, const Chunk& chunk, const Ranges& valid_taps, Steps& steps);

// Where each tap of a chunk starts in w.
void list_taps(const Phase& phase, const Chunk& chunk, Offsets& offsets);

}  // namespace jaxconv::cpu
