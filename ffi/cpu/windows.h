// How the direct driver avoids padding: it sorts pixels by the taps that they really have.
#pragma once

#include "cpu/geometry.h"
#include "cpu/tile.h"

namespace jaxconv::cpu {

// Some pixels of a phase. Those with the same window, the box of taps that fall inside the source,
// are next to each other.
class PixelList {
 public:
  // `pixels` counts through the images, then depth, height and width. It may go past their end.
  void fill(const Phase& phase, int64_t images, Range pixels);

  int64_t size() const { return results_.size(); }
  // Windows are numbered in the order of the list.
  int window_number(int64_t pixel) const { return window_numbers_[pixel]; }
  const Box& window(int64_t pixel) const { return runs_[window_number(pixel)].window; }
  bool same_window(int64_t a, int64_t b) const { return window_number(a) == window_number(b); }
  int64_t end_of_window(int64_t pixel) const { return runs_[window_number(pixel)].end; }
  Range tile_after(Range tile) const { return {tile.end, std::min(tile.end + kTileRows, size())}; }

  // Where the first tap of each window reads, and where the result goes.
  int64_t source(int64_t pixel) const { return sources_[pixel]; }
  std::span<const int64_t> sources(Range pixels) const {
    return std::span(sources_).subspan(pixels.begin, pixels.size());
  }
  std::span<const int64_t> results(Range pixels) const {
    return std::span(results_).subspan(pixels.begin, pixels.size());
  }

 private:
  // Some neighbours along the width. The offsets are those of column zero.
  struct Row {
    Range depth_taps, height_taps;
    int64_t result, source;
    Range columns;
  };

  struct Run {
    Box window;
    int64_t end;
  };

  void add_row(const Phase& phase, int64_t row, Range columns);
  void add_runs(const Phase& phase, std::span<const Row> rows);

  std::vector<Row> rows_;
  std::vector<Run> runs_;
  std::vector<int> window_numbers_;
  Offsets sources_, results_;
};

// The part of the sum whose weights are packed at one time, tap after tap.
struct Chunk {
  Range taps;  // In row-major order.
  Range inputs;

  bool operator==(const Chunk&) const = default;
};

// The steps that cover a window's share of a chunk, counted from the window's first tap.
void list_steps(const Phase& phase, const Chunk& chunk, const Box& window, Steps& steps);

// Where each tap of a chunk starts in w.
void list_taps(const Phase& phase, const Chunk& chunk, Offsets& offsets);

}  // namespace jaxconv::cpu
