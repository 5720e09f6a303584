// Kernels that are bound by memory cut the result into tiles. For each tile they copy the region of
// source pixels that its windows cover to shared memory once, and read every tap from there.
//
// Below rank 3, the batch is the next axis, so that a tile can hold several small images.
// A dilated axis without a stride falls into `dilation` subgrids, which are tiled one by one:
// within a subgrid, neighbouring taps read neighbouring pixels, and the region stays small.
#pragma once

#include "cuda/common/tensors.h"

namespace jaxconv::cuda {

inline constexpr int kDepth = 0, kHeight = 1, kWidth = 2;
inline constexpr int kMaxTilePhases = 8;

// Position i of a phase reads pixel offset + i * step + t * spacing of the region for its tap t,
// which is first_tap + t * tap_step in the filter. A tile holds all the phases (see phases.h).
struct TileAxis {
  struct Phase {
    int offset, taps, first_tap;
  };

  int step, spacing, tap_step, kernel;
  int origin, source_step;  // Of the first region, and from one pixel of a region to the next.
  int source_size, result_size;
  uint32_t result_pitch;  // In pixels, from one position to the next.
  FastDivisor result_step, subgrids, phases, tiles;
  FastDivisor positions;  // Of each phase in a tile.
  int extent;             // Of the region.
  Phase phase[kMaxTilePhases];
};

struct Tiling {
  TileAxis axes[kMaxRank];
  int tiles, phases, positions;  // Of all the axes together.
};

// A region of a tensor's pixels, as it lies in shared memory.
struct Region {
  uint32_t size[kMaxRank], step[kMaxRank];  // In the tensor.
  int pitch[kMaxRank];                      // In bytes.
  int window_pitch[kMaxRank];               // From one position's window to the next.
  FastDivisor height, width;
  int depth, bytes;

  // How a block's threads share the copies: each keeps to one column of the region's rows.
  int copy_bits;  // A pixel has 2^copy_bits copies.
  int copies_in_row, rows_at_once;
  FastDivisor copies_at_once;
};

}  // namespace jaxconv::cuda
