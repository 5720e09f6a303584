// Finding a tile, and copying its region.
#pragma once

#include "cuda/common/halo/tiling.h"
#include "cuda/common/vector.cuh"

namespace jaxconv::cuda {

struct Corner {
  uint32_t image, coordinate[kMaxRank];
};

struct Position {
  int along[kMaxRank];
};

__device__ inline Position position_at(int index, const FastDivisor& height,
                                       const FastDivisor& width) {
  const int w = take_digit(index, width);
  const int h = take_digit(index, height);
  return {index, h, w};
}

__device__ inline Position position_in_tile(const Tiling& tiling, int index) {
  return position_at(index, tiling.axes[kHeight].positions, tiling.axes[kWidth].positions);
}

// Where the window of a position starts, in bytes.
__device__ inline int offset_in_region(const Region& region, Position position) {
  int offset = 0;
#pragma unroll
  for (int i = 0; i < kMaxRank; ++i) {
    offset += position.along[i] * region.window_pitch[i];
  }
  return offset;
}

// Which pixel of the tensor a pixel of a region is.
__device__ inline Row row_in_tensor(const Region& region, const Corner& corner, Position pixel) {
  uint32_t index = corner.image;
  bool exists = true;
#pragma unroll
  for (int i = 0; i < kMaxRank; ++i) {
    const uint32_t coordinate = corner.coordinate[i] + pixel.along[i] * region.step[i];
    index = index * region.size[i] + coordinate;
    exists &= coordinate < region.size[i];
  }
  return {int(index), exists};
}

struct Tile {
  Corner source, result;

  __device__ Tile(const Tiling& tiling, int index) {
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) {
      const TileAxis& axis = tiling.axes[i];
      const int subgrid = take_digit(index, axis.subgrids);
      const uint32_t position = take_digit(index, axis.tiles) * axis.positions.value;
      source.coordinate[i] = position * axis.step * axis.source_step + subgrid + axis.origin;
      result.coordinate[i] = position * axis.result_step.value + subgrid;
    }
    source.image = result.image = index;
  }
};

// One phase of one tile: its taps, and its place in the result.
class TilePhase {
 public:
  __device__ TilePhase(const Tiling& tiling, const Tile& tile, int index) : tiling_(tiling) {
    int phase[kMaxRank];
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) phase[i] = take_digit(index, tiling.axes[i].phases);
    first_pixel_ = tile.result.image;
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      const TileAxis& axis = tiling.axes[i];
      const int first = tile.result.coordinate[i] + phase[i];
      const int left = max(0, axis.result_size - first);
      taps[i] = axis.phase[phase[i]];
      positions[i] =
          min(axis.positions.value, axis.result_step.divide(left + axis.result_step.value - 1));
      first_pixel_ = first_pixel_ * axis.result_size + first;
    }
  }

  __device__ bool holds(Position position) const {
    return (position.along[kDepth] < positions[kDepth]) &
           (position.along[kHeight] < positions[kHeight]) &
           (position.along[kWidth] < positions[kWidth]);
  }

  __device__ uint32_t result_pixel(Position position) const {
    uint32_t pixel = first_pixel_;
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) pixel += position.along[i] * tiling_.axes[i].result_pitch;
    return pixel;
  }

  // Where the first tap reads, in bytes from a position's offset_in_region.
  __device__ int first_offset(const Region& region) const {
    return taps[kDepth].offset * region.pitch[kDepth] +
           taps[kHeight].offset * region.pitch[kHeight] +
           taps[kWidth].offset * region.pitch[kWidth];
  }

  // Calls body(offset in bytes, tap of the filter) for the first tap of each row of taps.
  __device__ void for_each_tap_row(const Region& region, auto body) const {
    const auto& [depth, height, width] = tiling_.axes;
#pragma unroll 1
    for (int d = 0; d < taps[kDepth].taps; ++d) {
      const int plane = taps[kDepth].first_tap + d * depth.tap_step;
      int tap =
          (plane * height.kernel + taps[kHeight].first_tap) * width.kernel + taps[kWidth].first_tap;
      int offset = first_offset(region) + d * depth.spacing * region.pitch[kDepth];
#pragma unroll 1
      for (int h = 0; h < taps[kHeight].taps; ++h) {
        body(offset, tap);
        offset += height.spacing * region.pitch[kHeight];
        tap += height.tap_step * width.kernel;
      }
    }
  }

  TileAxis::Phase taps[kMaxRank];
  int positions[kMaxRank];  // That lie within the result.

 private:
  const Tiling& tiling_;
  uint32_t first_pixel_;
};

inline constexpr int kNoChannel = -1;

// Starts one copy in every rows_at_once-th of `rows` rows. The first is row h of the tensor.
template <int kBytes>
__device__ inline void copy_column(char* destination, const Region& region, const char* source,
                                   int64_t source_step, uint32_t h, uint32_t height, int rows) {
  constexpr int kBatch = 4;
  const int step = region.rows_at_once, destination_step = unhoisted(step * region.pitch[kHeight]);
  const uint32_t h_step = unhoisted(step * region.step[kHeight]);
#pragma unroll 1
  while (rows > 0) {
    start_copies<kBytes, kBatch>([&](int i) {
      const bool wanted = i == 0 || rows > 0;
      const Copy copy{destination, source, (kBytes > 2 || wanted) && h < height, wanted};
      destination += destination_step, source += source_step, h += h_step, rows -= step;
      return copy;
    });
  }
}

// Starts to copy a region; what lies outside the tensor becomes zero. Element i of a pixel in the
// region is channel `channel_of(i)` of the tensor, or zero for kNoChannel. Pixel i of a row starts
// at its byte `offset_of(i)`.
template <Dtype kDtype>
__device__ inline void copy_region(char* destination, const Region& region, const Source& source,
                                   const Corner& corner, auto channel_of, auto offset_of) {
  const auto [line, first_copy] = region.copies_at_once.divmod(unhoisted(threadIdx.x));
  if (line >= region.rows_at_once) return;
  const uint32_t h = corner.coordinate[kHeight] + line * region.step[kHeight];
  const int64_t line_bytes = int64_t(region.size[kWidth]) * source.row_bytes;
  const int64_t source_step = line_bytes * (region.rows_at_once * region.step[kHeight]);
#pragma unroll 1
  for (int plane = 0; plane < region.depth; ++plane) {
    const uint32_t d = corner.coordinate[kDepth] + plane * region.step[kDepth];
    const int64_t lines =
        int64_t(corner.image * region.size[kDepth] + d) * region.size[kHeight] + int(h);
    const char* from = source.data + lines * line_bytes;
    char* to = destination + plane * region.pitch[kDepth] + line * region.pitch[kHeight];
#pragma unroll 1
    for (int copy = first_copy; copy < region.copies_in_row; copy += region.copies_at_once.value) {
      const int pixel = copy >> region.copy_bits;
      const uint32_t byte = (copy - (pixel << region.copy_bits)) * source.copy_bytes;
      const int channel = channel_of(byte / size_of(kDtype));
      const uint32_t w = corner.coordinate[kWidth] + pixel * region.step[kWidth];
      const bool present =
          (channel != kNoChannel) & (d < region.size[kDepth]) & (w < region.size[kWidth]);
      with_copy_bytes<kDtype>(source.copy_bytes, [&]<int kBytes>() {
        copy_column<kBytes>(
            to + offset_of(pixel) + byte, region,
            row_address(from + uint32_t(channel) * size_of(kDtype), w, source.row_bytes),
            source_step, h, present ? region.size[kHeight] : 0, region.height.value - line);
      });
    }
  }
}

// The `offset_of` of a region whose pixels are all one pitch apart.
__device__ inline auto evenly_spaced(const Region& region) {
  return [&region](int pixel) { return pixel * region.pitch[kWidth]; };
}

template <Dtype kDtype>
__device__ inline void copy_region(char* destination, const Region& region, const Source& source,
                                   const Corner& corner, auto channel_of) {
  copy_region<kDtype>(destination, region, source, corner, channel_of, evenly_spaced(region));
}

// The channels from `first` on, of a tensor that has `channels`.
struct Slice {
  int first, channels;

  __device__ int operator()(int i) const { return first + i < channels ? first + i : kNoChannel; }
};

// After this, every thread sees every copy that the block has started.
__device__ inline void await_copies() {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  __syncthreads();
}

// Takes a block through every `step`-th tile from `first`. Both load(tile, stage) and
// use(tile, stage) get the stage that the tile is in. With two, the next tile's copies are under
// way.
template <int kStages>
__device__ inline void stream_tiles(const Tiling& tiling, int first, int step, char* stages,
                                    int stage_bytes, auto load, auto use) {
  static_assert(kStages == 1 || kStages == 2);
  if constexpr (kStages == 1) {
#pragma unroll 1
    for (uint32_t index = first; index < tiling.tiles; index += step) {
      const Tile tile(tiling, index);
      load(tile, stages);
      await_copies();
      use(tile, stages);
      __syncthreads();
    }
  } else {
    int offset = 0;
#pragma unroll 1
    for (uint32_t index = first;; index += step) {
      if (index < tiling.tiles) load(Tile(tiling, index), stages + offset);
      offset = stage_bytes - offset;
      if (index != first) use(Tile(tiling, index - step), stages + offset);
      if (index >= tiling.tiles) break;
      await_copies();
    }
    __syncthreads();
  }
}

}  // namespace jaxconv::cuda
