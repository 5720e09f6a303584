// What the depthwise kernels and their planners share.
//
// In their schemes, M counts positions along the width, N channels and K taps along the width.
// The partition is what one thread holds, and the stage what the block's threads hold together.
#pragma once

#include "cuda/common/halo/tiling.h"
#include "cuda/common/scheme.h"

namespace jaxconv::cuda {

struct DepthwiseLayout {
  Scheme scheme;

  constexpr int lanes() const { return scheme.stage.n / scheme.partition.n; }  // In one pixel.
  constexpr int teams() const { return scheme.stage.m / scheme.partition.m; }  // Of such lanes.
  constexpr int threads() const { return lanes() * teams(); }
  constexpr int blocks_per_multiprocessor() const {
    return (scheme.partition.m > 8 ? 384 : scheme.partition.m > 1 ? 512 : 640) / threads();
  }
};

// A filter row is taken in runs of these many taps, each with its own unrolled code.
JAXCONV_HOST_DEVICE constexpr int run_of_taps(int taps) {
  return taps >= 7 ? 7 : taps == 6 ? 3 : taps;
}

struct DepthwiseArguments {
  Source source;
  const char* weights;
  Destination destination;
  Tiling tiling;
  Region region;
  FastDivisor slices, strips;  // Of the result's channels, and of a tile's rows.
  int taps;
  // With a channel multiplier, one of these is not 1. Forward, `spread` results read each source
  // channel. Backward, each result adds up `planes` of them, which get a region each.
  FastDivisor spread;
  int planes;

  void bind(const char* lhs, const char* rhs) { source.data = lhs, weights = rhs; }
};

struct DepthwiseWeightArguments {
  Source x, dy;
  Destination destination;
  Tiling tiling;
  Region x_region, dy_region;
  FastDivisor multiplier;
  // A team sums one run of taps. A block has `runs_in_block` of the filter's runs, and as many
  // `workers` for each, who share the tile's strips.
  int run_taps, runs, workers, strip_positions, splits;
  FastDivisor runs_in_row, filter_height, runs_in_block, strips;
  FastDivisor slices, run_blocks;

  void bind(const char* lhs, const char* rhs) { x.data = lhs, dy.data = rhs; }
};

}  // namespace jaxconv::cuda
