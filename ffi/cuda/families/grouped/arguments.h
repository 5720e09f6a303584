// What the kernels for groups of 2, 4 or 8 channels and their planners share.
//
// They work on octets: eight neighbouring channels, which are one, two or four groups.
#pragma once

#include "cuda/common/halo/tiling.h"
#include "cuda/common/scheme.h"

namespace jaxconv::cuda {

inline constexpr int kOctet = 8;
inline constexpr int kOctetsInWarp =
    4;  // In forward and backward-data: one for each lane of a row.
// In backward-weight, shared memory starts with zeros, for the positions past the edge to read.
// They span all the banks, so that masking an offset finds zeros in the same ones.
inline constexpr int kGroupedZeroBytes = 128;

struct GroupedLayout {
  Scheme scheme;

  constexpr int threads() const {
    return 32 * (scheme.stage.m / scheme.partition.m) * (scheme.stage.n / scheme.partition.n);
  }
  constexpr int blocks_per_multiprocessor() const { return scheme.stages == 1 ? 3 : 2; }

  // Forward and backward-data have slices of so many bytes, whatever the type.
  constexpr int slice_bytes() const { return Scheme::kKUnitBytes * scheme.stage.n; }
  // For one step, of four taps. A group of 4 holds its weights twice.
  constexpr int weight_step_bytes(int group_channels) const {
    return 4 * (group_channels == 2 ? 2 : kOctet) * slice_bytes();
  }

  // Backward-weight multiplies pairs of taps. The last pair's spare half loads dy.
  constexpr int taps_in_block() const { return scheme.stage.m / kOctet - 1; }
  // Where a pixel lies in its row. An octet's gap comes before each window, so that the windows of
  // neighbouring positions start in neighbouring banks at any stride.
  JAXCONV_HOST_DEVICE constexpr int weight_pixel_offset(Dtype dtype, int pixel, int gaps) const {
    return (pixel * scheme.stage.n + gaps * kOctet) * size_of(dtype);
  }
};

struct GroupedArguments {
  Source source, rhs;  // The latter is w, or dy.
  Destination destination;
  Tiling tiling;
  Region region, dy_region;
  int group_channels, taps;
  bool transposed;  // Whether w's last axis is the source's.

  // A block's index has these digits, the fastest first, and then its first tile.
  FastDivisor slices, tap_blocks;
  int tile_step;
  FastDivisor steps;        // In the phase that has the most.
  FastDivisor window_step;  // In backward-weight: the pixels from one gap to the next.
  int taps_offset;          // In shared memory, past the weights.
  int tile_offset;          // And past all that stays there.

  void bind(const char* lhs_data, const char* rhs_data) {
    source.data = lhs_data, rhs.data = rhs_data;
  }
};

}  // namespace jaxconv::cuda
