// Backward-weight for groups of 2, 4 or 8 channels. A block has one slice of the channels, a few
// taps and its share of the tiles; each warp has one octet.
//
//   x, dy --cp.async--> two regions --ldmatrix--> registers --mma--> sums --> result, or a part
//
// K is positions, so each sum has one channel of x and one of dy. Those of two groups are dropped.
#pragma once

#include "cuda/common/ptx/ldmatrix.cuh"
#include "cuda/common/writer.cuh"
#include "cuda/families/grouped/taps.cuh"

namespace jaxconv::cuda {

template <Scheme kScheme, Dtype kDtype>
struct GroupedWeight {
  using Arguments = GroupedArguments;
  static constexpr GroupedLayout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    int part = blockIdx.x;
    const Slice slice{take_digit(part, a.slices) * kScheme.stage.n, a.destination.channels};
    const int first_tap = take_digit(part, a.tap_blocks) * kTaps;
    if (threadIdx.x < kGroupedZeroBytes / 4) reinterpret_cast<int*>(zeros())[threadIdx.x] = 0;
    const auto offset_of = [&](int pixel) {
      return GroupedLayout{kScheme}.weight_pixel_offset(kDtype, pixel, a.window_step.divide(pixel));
    };

    // Taps past the last read the last. Their sums are dropped.
    int* table = reinterpret_cast<int*>(zeros() + kGroupedZeroBytes);
    if (threadIdx.x <= kTaps) {
      table[threadIdx.x] =
          tap_of_phase(a, 0, min(first_tap + threadIdx.x, a.taps - 1), offset_of).offset;
    }
    __syncthreads();
    Offsets offsets;
#pragma unroll
    for (int i = 0; i <= kTaps; ++i)
      offsets[i / 2][i % 2] = table[kByLdmatrix ? (i & ~1) + lane_tap() : i];

    Sums sums = {};
    stream_tiles<kScheme.stages>(
        a.tiling, part, a.tile_step, ptx::shared_memory() + a.tile_offset,
        a.region.bytes + a.dy_region.bytes,
        [&](const Tile& tile, char* stage) {
          copy_region<kDtype>(stage, a.region, a.source, tile.source, slice, offset_of);
          copy_region<kDtype>(stage + a.region.bytes, a.dy_region, a.rhs, tile.result, slice);
        },
        [&](const Tile& tile, const char* stage) {
          multiply(sums, a, TilePhase(a.tiling, tile, 0),
                   stage + octet() * kOctet * size_of(kDtype), offsets);
        });
    finish(sums, a, slice, first_tap, part);
  }

 private:
  static constexpr int kTaps = kLayout.taps_in_block(), kPairs = (kTaps + 1) / 2;
  static constexpr int kStep = 32 / size_of(kDtype),
                       kPitch = kLayout.weight_pixel_offset(kDtype, 1, 1);
  static constexpr bool kByLdmatrix = size_of(kDtype) == 2;
  static_assert(kByLdmatrix || size_of(kDtype) == 4);
  using Offsets = int[kPairs][2];
  using Sums = float[kPairs][4];

  __device__ static char* zeros() { return ptx::shared_memory(); }
  __device__ static int octet() { return threadIdx.x / 32; }
  // For ldmatrix, a lane names one position of one tap of each pair.
  __device__ static int lane_tap() { return threadIdx.x / 8 % 2; }
  __device__ static int lane_position() { return threadIdx.x / 16 % 2 * 8 + threadIdx.x % 8; }

  __device__ static void multiply(Sums& sums, const Arguments& a, const TilePhase& phase,
                                  const char* stage, const Offsets& offsets) {
    const int start = stage - zeros();
    // Where one position has a tap, or dy in the place of the tap after the last.
    auto pixels_of = [&](int index) {
      const Position position = position_in_tile(a.tiling, index);
      const int window = start + offset_in_region(a.region, position);
      const int dy = start + a.region.bytes + index * kPitch;
      // A position past the edge keeps its banks, so that it meets none of its neighbours.
      const int mask = unhoisted(phase.holds(position) ? ~0 : kGroupedZeroBytes - 1);
      return
          [=](int offset, bool is_dy) { return zeros() + ((is_dy ? dy : window + offset) & mask); };
    };
#pragma unroll 2
    for (int first = 0; first < a.tiling.positions; first += kStep) {
      uint32_t fragments[kPairs][4];
      if constexpr (kByLdmatrix) {
        const auto pixel = pixels_of(first + lane_position());
#pragma unroll
        for (int i = 0; i < kPairs; ++i) {
          ptx::ldmatrix<true>(fragments[i], pixel(offsets[i][0], i + 1 == kPairs && lane_tap()));
        }
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto pixel = pixels_of(first + 4 * half + ptx::mma_slot());
#pragma unroll
          for (int i = 0; i <= kTaps; ++i) {
            const char* channels = pixel(offsets[i / 2][i % 2], i == kTaps);
            fragments[i / 2][2 * half + i % 2] = ptx::mma_operand<kDtype>(
                reinterpret_cast<const uint32_t*>(channels)[ptx::mma_row()]);
          }
        }
      }
      const auto& last = fragments[kPairs - 1];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) ptx::mma<kDtype>(sums[i], fragments[i], last[1], last[3]);
    }
  }

  __device__ static void finish(const Sums& sums, const Arguments& a, Slice slice, int first_tap,
                                int part) {
    const int from = ptx::mma_row(), to = 2 * ptx::mma_slot();
    if ((from ^ to) >= a.group_channels) return;
    float pairs[kTaps][2];
#pragma unroll
    for (int i = 0; i < 2 * kTaps; ++i) pairs[i / 2][i % 2] = sums[i / 4][i % 4];
    const int channel = slice.first + octet() * kOctet + to;
    Writer<kDtype, 2, false>(a.destination, part, channel, slice.channels - channel)
        .write(pairs, [&](int i) {
          const int tap = first_tap + i;
          return Row{tap * a.group_channels + (from & (a.group_channels - 1)), tap < a.taps};
        });
  }
};

}  // namespace jaxconv::cuda
