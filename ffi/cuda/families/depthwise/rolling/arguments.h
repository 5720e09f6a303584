// What the rolling depthwise kernels and their planner share. Each is compiled for one filter.
//
// In their schemes, the partition is what a thread holds of one row: positions of y, channels and
// taps. The stage is the same for a block, with all the filter's taps. The tile's K is the stride.
#pragma once

#include "cuda/common/scheme.h"
#include "cuda/common/tensors.h"
#include "cuda/families/depthwise/rolling/steps.h"

namespace jaxconv::cuda::rolling {

inline constexpr int kCopyBytes = 16, kWarpCopyBytes = 32 * kCopyBytes;

// Along each axis, tap t joins result i and source j where
//
//   i * result_step + t = j * source_step + padding
//
// So forward has the stride as its result_step, and backward-data, whose filter is mirrored, as its
// source_step. In backward-weight, x is the source, and dy stands for the result.
struct Layout {
  Scheme scheme;
  Operation operation;

  constexpr int stride() const { return scheme.tile.k; }
  constexpr int source_step() const { return operation == Operation::kBackwardData ? stride() : 1; }
  constexpr int result_step() const { return stride() / source_step(); }
  constexpr int taps() const { return scheme.stage.k; }
  constexpr int filter_width() const { return scheme.partition.k; }
  constexpr int filter_height() const { return taps() / filter_width(); }

  // A 1D layer has no rows, so each row of a strip is the next few positions of its series.
  constexpr bool is_series() const { return filter_height() == 1; }

  // Whether it has steps beyond the common ones. A larger filter leaves them no registers.
  constexpr bool has_steps() const { return taps() <= 9; }
  // A series' longer rows leave none for a gate, or for a residual in its place, and an image's
  // sums none for the cotangent's steps in the weight gradient.
  constexpr bool has_gate() const { return !is_series(); }
  constexpr bool weights_take_cotangent() const { return is_series(); }

  constexpr int run() const { return scheme.partition.n; }  // Of channels, in a thread.
  constexpr int slice() const { return scheme.stage.n; }
  constexpr int lanes() const { return slice() / run(); }  // Of a team, which covers the slice.
  constexpr int teams() const { return scheme.stage.m / scheme.partition.m; }
  constexpr int threads() const { return lanes() * teams(); }

  // From the first tap of the first result to the last tap of the last. Down a band, these are the
  // steps of the main loop.
  constexpr int reach(int results, int taps) const { return (results - 1) * result_step() + taps; }
  constexpr int sources(int results, int taps) const {
    return ceil_div(reach(results, taps), source_step());
  }

  // In one row of a whole strip.
  constexpr int positions() const { return scheme.partition.m; }
  constexpr int row_results() const { return positions() * source_step(); }
  constexpr int row_sources() const { return sources(row_results(), filter_width()); }

  // Strips are cut evenly, so only an image narrower than this gives a strip fewer positions.
  constexpr int least_positions() const { return is_series() ? 0 : ceil_div(positions(), 2); }

  // A thread holds the filter, a row of sources, and a row of results for each row of the filter.
  constexpr int blocks_per_multiprocessor() const {
    // Forward shares its kernel with backward-data, whose rows are longer.
    const int results = positions() * (operation == Operation::kBackwardWeight ? 1 : stride());
    const int held = run() * (taps() + row_sources() + filter_height() * results);
    return (held > 128 ? 256 : 384) / threads();
  }

  // A warp's row in shared memory is [pixel][lane][run], for elements of `size` bytes. So both the
  // copies and the reads of a warp touch consecutive bytes.
  constexpr int pixel_bytes(int size) const { return 32 * run() * size; }
  constexpr int row_bytes(int pixels, int size) const {
    return round_up(pixels * pixel_bytes(size), kWarpCopyBytes);
  }

  // A weight gradient's sums meet as floats, in [tap][channel of the run][thread]. The padding
  // spreads any 32 neighbouring channels of a team over all the banks.
  constexpr int sum_pitch() const { return threads() + 32 / run(); }
  constexpr int sum_bytes() const { return taps() * run() * sum_pitch() * sizeof(float); }
};

struct Span {
  int first, count;
};

// An axis, cut into strips or bands. Each has `positions` of y, and the first `longer` one more.
struct Cut {
  FastDivisor pieces;
  int positions, longer;
  int source_origin, result_origin;  // Of the first piece. They may lie before the tensor.

  struct Piece {
    Span source, result;
  };

  JAXCONV_HOST_DEVICE constexpr Piece piece(const Layout& layout, int taps, int index) const {
    const int first = index * positions + (index < longer ? index : longer);
    const int results = (positions + (index < longer)) * layout.source_step();
    return {{source_origin + first * layout.result_step(), layout.sources(results, taps)},
            {result_origin + first * layout.source_step(), results}};
  }
};

// The shape of the source or of the result.
struct Images {
  Dtype dtype;
  int count, height, width;
  uint32_t pixel_bytes, row_bytes;
  int64_t image_bytes;
};

struct Geometry {
  Images source, result;
  Cut bands, strips;
  int taps;  // A series may have fewer than its kernel.
  // A warp's stage is a row of the source and then, if they are read, a row like the result's and
  // one of the saved tensor.
  int second_row, saved_row, stage_bytes;
};

struct ConvolveArguments {
  const char *source, *weights;
  Destination destination;
  Geometry geometry;
  FastDivisor runs;  // In a pixel.
  bool backward;
  Steps steps;

  void bind(const char* lhs, const char* rhs) { source = lhs, weights = rhs; }
};

struct WeightGradientArguments {
  const char *x, *dy;
  Destination destination;
  Geometry geometry;
  FastDivisor slices;
  int tiles, splits;
  Steps steps;

  void bind(const char* lhs, const char* rhs) { x = lhs, dy = rhs; }
};

}  // namespace jaxconv::cuda::rolling
