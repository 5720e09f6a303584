// What the host tells the Hopper kernels.
#pragma once

#include <cuda.h>

#include "cuda/common/epilogue.h"
#include "cuda/common/traversal.h"

namespace jaxconv::cuda::hopper {

// The output map's three outer coordinates, which each kind of tile uses in its own way.
struct MapCoordinates {
  int x, y, z;
};

// The result, as a matrix for each group. Split sums go to the workspace instead, as float32.
struct Output {
  CUtensorMap map;  // (column, group, x, y, z)
  Epilogue epilogue;
  int columns;                 // Of one group.
  int channels;                // Of all groups.
  FastDivisor channel_period;  // Of a per-channel operand. Reshaping may repeat the channels.
  bool scattered;       // The rows of a tile are not evenly spaced, so the map cannot place them.
  int64_t part_stride;  // Elements from one split's sums to the next's.

  constexpr int64_t element(int pixel, int group, int column) const {
    return int64_t(pixel) * channels + (group * columns + column);
  }
};

// Clusters count through the work in this order, the first fastest, so that what runs at the same
// time reads the same input.
struct Schedule {
  FastDivisor column_tiles, groups, phases, row_tiles, splits;
  int total;
};

struct Input {
  CUtensorMap map;
  int rank;
  int group_channels;
};

struct ConvolveArguments {
  Input input;
  CUtensorMap weights;  // (contiguous channel, group, other channel, tap)
  Output output;
  Schedule schedule;
  Dtype dtype;
  bool weights_k_contiguous;
  FastDivisor channel_blocks;  // A step of the reduction is one tap of one block of channels.
  int block_channels;
  int line_tap_step;  // With a halo: from one tap of a step to the next.
  int last_k_blocks;  // The last block's wgmmas stop at the group's edge.
  FastDivisor wave;   // Clusters that run at once.
  Gather gather;
};

struct WeightGradientArguments {
  Input input;
  CUtensorMap output_gradient;  // (channel, group, pixel, 1), or regions like the input's.
  Output output;
  Schedule schedule;
  Dtype dtype;
  int steps;                       // A step of the reduction is a run of pixels, or a region.
  int whole_steps, last_k_blocks;  // In a series, the other steps' wgmmas stop at its end.
  FastDivisor channel_chunks;      // Rows are chunks of channels, tap after tap.
  Traversal traversal;
  FastDivisor kernel[kMaxRank];  // With a halo, the taps that share a load count as one.
  int dilation[kMaxRank];
};

}  // namespace jaxconv::cuda::hopper
