// What the host tells the Hopper kernels.
#pragma once

#include <cuda.h>

#include "cuda/common/epilogue.h"
#include "cuda/common/traversal.h"
#include "cuda/families/hopper/step_arguments.h"

namespace jaxconv::cuda::hopper {

// The output map's three outer coordinates, which each kind of tile uses in its own way.
struct MapCoordinates {
  int x, y, z;
};

// How the rows of a tile reach their places in the result.
enum class Route {
  kTiled,      // Through one map of (column, group, x, y, z).
  kByPhase,    // Through an im2col map for each phase, whose strides skip the other phases.
  kScattered,  // By ordinary stores.
};

// The result, as a matrix for each group. Split sums go to the workspace instead, as float32.
struct Output {
  Epilogue epilogue;
  int columns;                 // Of one group.
  int channels;                // Of all groups.
  FastDivisor channel_period;  // Of a per-channel operand. Reshaping may repeat the channels.
  Route route;
  int64_t part_bytes;  // From one split's sums to the next's.

  constexpr int64_t element(int pixel, int group, int column) const {
    return int64_t(pixel) * channels + (group * columns + column);
  }
};

// Clusters count through the work in this order, the first fastest, so that what runs at the same
// time reads the same input.
struct Schedule {
  FastDivisor column_tiles, groups, phases, row_tiles, splits;
  int total;
  bool is_plain;  // There are only column tiles and row tiles.
};

// How a call shares out the shared memory between the ring and the staging buffers.
struct Buffering {
  struct Room {
    int first_byte, consumer_bytes;
    int buffers;  // For each consumer.

    constexpr int start(int consumer) const { return first_byte + consumer * consumer_bytes; }
  };

  FastDivisor stages;
  Room own, ring;  // The ring's is free after a block's last tile.
};

struct Input {
  CUtensorMap map;
  int rank;  // Of an im2col map. Zero if the pixels are just the rows of a tiled one.
  int group_channels;
};

struct ConvolveArguments {
  static constexpr int kMaxOutputMaps = 8, kMaxKnownPhases = 8;

  Input input;
  CUtensorMap weights;  // (contiguous channel, group, other channel, tap)
  // The result's, and then from `residual_maps` on the residual's.
  CUtensorMap output_maps[kMaxOutputMaps];
  int residual_maps;
  Output output;
  Schedule schedule;
  Buffering buffering;
  int steps_of_phase[kMaxKnownPhases];
  bool knows_steps;   // The tiles of a phase all have the same taps, and no sum is split.
  bool weights_stay;  // Each stage always holds the same weights, so they load only once.
  Dtype dtype;
  bool weights_k_contiguous;
  FastDivisor channel_blocks;  // A step of the reduction is one tap of one block of channels.
  int block_channels;
  int line_tap_step;  // From one tap of a step to the next, with a halo; or from limb to limb.
  int last_k_blocks;  // The last block's wgmmas stop at the group's edge.
  FastDivisor wave;   // Clusters that run at once.
  Gather gather;
};

struct FusedArguments : ConvolveArguments {
  Input state;
  CUtensorMap
      second;  // (channel, width, height, depth, image), in the boxes of the source's loads.
  bool has_state, prefetches_second;
  FastDivisor image_tiles;  // All the tiles, if no step tells images apart.
  Rework rework;
  Normalising norm;
  Gate gate;
  Tally tally;
  Gather state_gather;
};
static_assert(sizeof(FusedArguments) <= 4096, "too large for a kernel's parameters");

struct WeightGradientArguments {
  Input input;
  CUtensorMap output_gradient;  // (channel, group, pixel, 1), or regions like the input's.
  CUtensorMap result;
  Output output;
  Schedule schedule;
  Buffering buffering;
  Dtype dtype;
  int steps;                       // A step of the reduction is a run of pixels, or a region.
  int whole_steps, last_k_blocks;  // In a series, the other steps' wgmmas stop at its end.
  FastDivisor channel_chunks;      // Rows are chunks of channels, tap after tap.
  Traversal traversal;
  FastDivisor kernel[kMaxRank];  // With a halo, the taps that share a load count as one.
  int dilation[kMaxRank];
  Rework rework;            // Only the fused kernels read these two.
  FastDivisor image_steps;  // All the steps, if the prologue does not tell images apart.
};

}  // namespace jaxconv::cuda::hopper
