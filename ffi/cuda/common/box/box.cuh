// Finding a tile, and copying its box.
#pragma once

#include "cuda/common/box/tiling.h"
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
__device__ inline int offset_in_box(const Box& box, Position position) {
  int offset = 0;
#pragma unroll
  for (int i = 0; i < kMaxRank; ++i) {
    offset += position.along[i] * box.window_pitch[i];
  }
  return offset;
}

// Which pixel of the tensor a pixel of a box is.
__device__ inline Row row_in_tensor(const Box& box, const Corner& corner, Position pixel) {
  uint32_t index = corner.image;
  bool exists = true;
#pragma unroll
  for (int i = 0; i < kMaxRank; ++i) {
    const uint32_t coordinate = corner.coordinate[i] + pixel.along[i] * box.step[i];
    index = index * box.size[i] + coordinate;
    exists &= coordinate < box.size[i];
  }
  return {int(index), exists};
}

struct Tile {
  Corner source, result;

  __device__ Tile(const Tiling& tiling, int index) {
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) {
      const TileAxis& axis = tiling.axes[i];
      const int lattice = take_digit(index, axis.lattices);
      const uint32_t position = take_digit(index, axis.tiles) * axis.positions.value;
      source.coordinate[i] = position * axis.step * axis.source_step + lattice + axis.origin;
      result.coordinate[i] = position * axis.result_step.value + lattice;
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

  // Where the first tap reads, in bytes from a position's offset_in_box.
  __device__ int first_offset(const Box& box) const {
    return taps[kDepth].offset * box.pitch[kDepth] + taps[kHeight].offset * box.pitch[kHeight] +
           taps[kWidth].offset * box.pitch[kWidth];
  }

  // Calls body(offset in bytes, tap of the filter) for the first tap of each row of taps.
  __device__ void for_each_tap_row(const Box& box, auto body) const {
    const auto& [depth, height, width] = tiling_.axes;
#pragma unroll 1
    for (int d = 0; d < taps[kDepth].taps; ++d) {
      const int plane = taps[kDepth].first_tap + d * depth.tap_step;
      int tap =
          (plane * height.kernel + taps[kHeight].first_tap) * width.kernel + taps[kWidth].first_tap;
      int offset = first_offset(box) + d * depth.spacing * box.pitch[kDepth];
#pragma unroll 1
      for (int h = 0; h < taps[kHeight].taps; ++h) {
        body(offset, tap);
        offset += height.spacing * box.pitch[kHeight];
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

// Copies one piece of every rows_at_once-th of `rows` rows. The first is row h of the tensor.
template <int kBytes>
__device__ inline void copy_column(char* destination, const Box& box, const char* source,
                                   int64_t source_step, uint32_t h, uint32_t height, int rows) {
  constexpr int kBatch = 4;
  const int step = box.rows_at_once, destination_step = unhoisted(step * box.pitch[kHeight]);
  const uint32_t h_step = unhoisted(step * box.step[kHeight]);
#pragma unroll 1
  while (rows > 0) {
    copy_pieces<kBytes, kBatch>([&](int i) {
      const bool wanted = i == 0 || rows > 0;
      const Piece piece{destination, source, (kBytes > 2 || wanted) && h < height, wanted};
      destination += destination_step, source += source_step, h += h_step, rows -= step;
      return piece;
    });
  }
}

// Starts to copy a box; what lies outside the tensor becomes zero. Element i of a pixel in the box
// is channel `channel_of(i)` of the tensor, or zero for kNoChannel.
template <Dtype kDtype>
__device__ inline void copy_box(char* destination, const Box& box, const Source& source,
                                const Corner& corner, auto channel_of) {
  const auto [line, first_piece] = box.pieces_at_once.divmod(unhoisted(threadIdx.x));
  if (line >= box.rows_at_once) return;
  const uint32_t h = corner.coordinate[kHeight] + line * box.step[kHeight];
  const int64_t line_bytes = int64_t(box.size[kWidth]) * source.row_bytes;
  const int64_t source_step = line_bytes * (box.rows_at_once * box.step[kHeight]);
#pragma unroll 1
  for (int plane = 0; plane < box.depth; ++plane) {
    const uint32_t d = corner.coordinate[kDepth] + plane * box.step[kDepth];
    const int64_t lines = int64_t(corner.image * box.size[kDepth] + d) * box.size[kHeight] + int(h);
    const char* from = source.data + lines * line_bytes;
    char* to = destination + plane * box.pitch[kDepth] + line * box.pitch[kHeight];
#pragma unroll 1
    for (int piece = first_piece; piece < box.pieces_in_row; piece += box.pieces_at_once.value) {
      const int pixel = piece >> box.piece_bits;
      const uint32_t byte = (piece - (pixel << box.piece_bits)) * source.copy_bytes;
      const int channel = channel_of(byte / size_of(kDtype));
      const uint32_t w = corner.coordinate[kWidth] + pixel * box.step[kWidth];
      const bool present =
          (channel != kNoChannel) & (d < box.size[kDepth]) & (w < box.size[kWidth]);
      with_copy_bytes<kDtype>(source.copy_bytes, [&]<int kBytes>() {
        copy_column<kBytes>(
            to + pixel * box.pitch[kWidth] + byte, box,
            row_address(from + uint32_t(channel) * size_of(kDtype), w, source.row_bytes),
            source_step, h, present ? box.size[kHeight] : 0, box.height.value - line);
      });
    }
  }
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
