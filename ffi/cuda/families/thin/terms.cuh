// The thin tensor's im2col matrix, which mma's fragments gather straight from a region.
#pragma once

#include "cuda/common/halo/region.cuh"
#include "cuda/common/halo/weights.cuh"
#include "cuda/families/thin/arguments.h"

namespace jaxconv::cuda {

// Where a group starts in each tensor.
struct Group {
  int thin_channel, wide_channel, weight;

  __device__ Group(const ThinArguments& a, int index)
      : thin_channel(index * a.thin_channels.value),
        wide_channel(index * a.wide_channels),
        weight(index * a.group_stride) {}
};

__device__ inline int weight_index(const ThinArguments& a, int tap, int thin_channel) {
  return tap * a.tap_stride + thin_channel * a.thin_stride;
}

// For expand and correlate, whose tiles have one phase.
template <Dtype kDtype>
struct Term {
  bool exists;
  int channel, tap[kMaxRank];  // Taps are counted along the source.
  int offset;                  // In bytes, from the start of a position's window.
  int weight;                  // Its index for the first wide channel of the first group.

  __device__ Term(const ThinArguments& a, int place) {
    const int entry = a.term_in(place);
    exists = entry >= 0;
    const int index = exists ? entry : ~entry;
    channel = a.thin_channels.divmod(index).remainder;
    offset = a.locate(index, kDtype, tap);
    int filter_tap = 0;
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      const TileAxis& axis = a.tiling.axes[i];
      filter_tap = filter_tap * axis.kernel + axis.phase[0].first_tap + tap[i] * axis.tap_step;
    }
    weight = weight_index(a, filter_tap, channel);
  }
};

// Where the group's channels of a region's first pixel lie in their line.
template <Dtype kDtype>
__device__ inline uint32_t first_byte(const ThinArguments& a, const Tile& tile, Group group) {
  return (tile.source.coordinate[kWidth] * a.all_thin_channels + group.thin_channel) *
         size_of(kDtype);
}

template <Dtype kDtype>
__device__ inline void copy_thin_region(char* region, const ThinArguments& a, const Tile& tile,
                                        Group group) {
  const uint32_t first = first_byte<kDtype>(a, tile, group) & -a.thin.copy_bytes;
  Corner corner = tile.source;
  corner.coordinate[kWidth] = 0;
  copy_region<kDtype>(region, a.thin_region, a.thin, corner, [&](int i) {
    const uint32_t byte =
        first + (i + a.copied_channels.divide(i) * a.skipped_channels) * size_of(kDtype);
    return byte < a.thin.row_bytes ? int(byte / size_of(kDtype)) : kNoChannel;
  });
}

// The first copy is the one that holds the first pixel.
template <Dtype kDtype>
__device__ inline const char* first_pixel(const char* region, const ThinArguments& a,
                                          const Tile& tile, Group group) {
  return region + (first_byte<kDtype>(a, tile, group) & (a.thin.copy_bytes - 1));
}

// The elements of K that a lane holds of one fragment. Element (row, k) of the matrix lies at the
// row's address plus k's offset.
template <Dtype kDtype>
class TermGather {
 public:
  static constexpr int kInWord = 4 / size_of(kDtype), kStep = 8 * kInWord;
  static_assert(kInWord == 1 || kInWord == 2);

  // Where `offset_of(k)` gives ~offset, the element is zero, whatever the region holds there.
  __device__ explicit TermGather(auto offset_of) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      keep_[half] = 0;
#pragma unroll
      for (int i = 0; i < kInWord; ++i) {
        const int offset = offset_of((4 * half + ptx::mma_slot()) * kInWord + i);
        offsets_[half][i] = max(offset, ~offset);
        if constexpr (kInWord == 1) {
          keep_[half] = offset < 0 ? 0 : ~0u;
        } else {  // For prmt. Byte 2 of a loaded element is zero.
          keep_[half] |= (offset < 0 ? 0x22 : i ? 0x54 : 0x10) << 8 * i;
        }
      }
    }
  }

  __device__ void read(uint32_t (&fragment)[4], const char* row, const char* row_below) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = word(i % 2 ? row_below : row, i / 2);
  }

 private:
  __device__ uint32_t word(const char* row, int half) const {
    if constexpr (kInWord == 1) {
      return *reinterpret_cast<const uint32_t*>(row + offsets_[half][0]) & keep_[half];
    } else {
      return __byte_perm(*reinterpret_cast<const uint16_t*>(row + offsets_[half][0]),
                         *reinterpret_cast<const uint16_t*>(row + offsets_[half][1]), keep_[half]);
    }
  }

  int offsets_[2][kInWord];
  uint32_t keep_[2];
};

}  // namespace jaxconv::cuda
