// Forward and backward-data for groups of 4 or 8 channels. A block keeps one slice of the weights,
// and streams tiles past it.
//
//   source --cp.async--> box --> registers --mma--> sums --transpose, epilogue--> result
//
// One step of K is four taps of half an octet: each lane reads the pixels of one tap. The halves
// have sums of their own, which are added only if they are one group. So groups never meet.
#pragma once

#include "cuda/kernels/grouped/taps.cuh"
#include "cuda/kernels/portable/writer.cuh"

namespace jaxconv::cuda {

template <Scheme kScheme, Dtype kDtype>
struct Grouped {
  using Arguments = GroupedArguments;
  static constexpr GroupedLayout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    const auto [first_tile, slice_index] = a.slices.divmod(blockIdx.x);
    const Slice slice{slice_index * kSlice, a.destination.channels};
    write_zeros();
    stage_weights(a, slice);
    stream_tiles(
        a.tiling, first_tile, a.tile_step, ptx::shared_memory() + a.tile_offset, a.box.bytes,
        [&](const Tile& tile, char* box) {
          copy_box<kDtype>(box, a.box, a.source, tile.source, slice);
        },
        [&](const Tile& tile, const char* box) { convolve(a, tile, slice, box); });
  }

 private:
  static constexpr int kSlice = kLayout.slice_bytes() / size_of(kDtype);
  static constexpr int kRows = kScheme.partition.m, kOctets = 4;  // Of one warp.
  static constexpr int kWarpsAcross = kSlice / (kOctets * kOctet);
  static constexpr int kLoads = kOctet * size_of(kDtype) / 16;  // For one octet of one pixel.
  static constexpr int kPairsInStep = kLayout.weight_step_bytes() / kFragmentPairBytes;
  static_assert(kScheme.partition.n == kOctets * kOctet);

  using Sums = float[kRows / 16][kOctets][2][4];

  __device__ static int all_steps(const Arguments& a) { return a.tiling.phases * a.steps.value; }
  __device__ static char* weights() { return zeros() + kGroupedZeroBytes; }
  __device__ static GroupedTap* taps(const Arguments& a) {
    return reinterpret_cast<GroupedTap*>(weights() + all_steps(a) * kLayout.weight_step_bytes());
  }

  // A pair of fragments goes with 16 bytes of each tap's pixel, word for word.
  __device__ static void stage_weights(const Arguments& a, Slice slice) {
    for (int i = threadIdx.x; i < 4 * all_steps(a); i += kThreads) {
      const auto [phase, step] = a.steps.divmod(i / 4);
      taps(a)[i] = tap_of_phase(a, phase, 4 * step + i % 4);
    }
    __syncthreads();
    stage_fragment_pairs<kDtype, kThreads>(
        weights(), all_steps(a) * kPairsInStep, a.rhs.data, [&](int pair, int word, int element) {
          const int tap = taps(a)[pair / kPairsInStep * 4 + ptx::mma_slot()].number;
          const int from = slice((pair % kPairsInStep * 16 + word * 4) / size_of(kDtype) + element);
          const int to = from / kOctet * kOctet + ptx::mma_row();
          if (tap == kAbsent || from == kNoChannel || (from ^ to) >= a.group_channels)
            return kAbsent;
          const int row = (a.transposed ? to : from) & (a.group_channels - 1);
          return (tap * a.group_channels + row) * slice.channels + (a.transposed ? from : to);
        });
  }

  __device__ static void convolve(const Arguments& a, const Tile& tile, Slice slice,
                                  const char* box) {
    constexpr int kStride = kThreads / 32 / kWarpsAcross * kRows;
    const int first_octet = threadIdx.x / 32 % kWarpsAcross * kOctets;
    int first = threadIdx.x / 32 / kWarpsAcross * kRows;
#pragma unroll 1
    for (int index = 0; index < a.tiling.phases; ++index) {
#pragma unroll 1
      for (; first < a.tiling.positions(); first += kStride) {
        Sums sums = {};
        multiply(sums, a, box, index, first, first_octet);
        float runs[kRows / 8][kOctet];
        collect(runs, sums, a.group_channels);
        const int channel = unhoisted(slice.first) + (first_octet + ptx::mma_slot()) * kOctet;
        const TilePhase phase(a.tiling, tile, index);
        Writer<kDtype, kOctet>(a.destination, 0, channel, slice.channels - channel)
            .write(runs, [&](int i) { return phase.result_row(first + 8 * i + ptx::mma_row()); });
      }
      first -= round_up(a.tiling.positions(), kRows);
    }
  }

  __device__ static void multiply(Sums& sums, const Arguments& a, const char* box, int phase,
                                  int first, int first_octet) {
    const char* windows[kRows / 8];
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const int row = min(first + 8 * i + ptx::mma_row(), a.tiling.positions() - 1);
      windows[i] = box + offset_in_box(a.tiling, a.box, position_in_tile(a.tiling, row)) +
                   first_octet * kLoads * 16;
    }
#pragma unroll 1
    for (int step = phase * a.steps.value; step < (phase + 1) * a.steps.value; ++step) {
      if (taps(a)[4 * step].offset == kAbsent) break;
      const int offset = taps(a)[4 * step + ptx::mma_slot()].offset;
      const char* pixels[kRows / 8];
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i)
        pixels[i] = offset == kAbsent ? zeros() : windows[i] + offset;
#pragma unroll
      for (int load = 0; load < kOctets * kLoads; ++load) {
        const Words<4> b =
            read_fragment_pair(weights(), step * kPairsInStep + first_octet * kLoads + load);
#pragma unroll
        for (int m = 0; m < kRows / 16; ++m) {
          const Words<4> upper = load_words<4>(pixels[2 * m] + 16 * load);
          const Words<4> lower = load_words<4>(pixels[2 * m + 1] + 16 * load);
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            uint32_t fragment[] = {upper.word[i], lower.word[i], upper.word[i + 1],
                                   lower.word[i + 1]};
            ptx::round_operands<kDtype>(fragment);
            const int half = (4 * load + i) / (2 * kLoads);
            ptx::mma<kDtype>(sums[m][half / 2][half % 2], fragment, b.word[i], b.word[i + 1]);
          }
        }
      }
    }
  }

  // A lane has two channels of each of four octets. It trades them for one whole octet.
  __device__ static void collect(float (&runs)[kRows / 8][kOctet], const Sums& sums,
                                 int group_channels) {
    const bool one_group = group_channels == kOctet;
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      auto& run = runs[i];
#pragma unroll
      for (int c = 0; c < kOctet; ++c) {
        const auto& [low, high] = sums[i / 2][c / 2];
        const int own = i % 2 * 2 + c % 2;
        run[c] = one_group || ptx::mma_slot() < 2 ? low[own] : high[own];
        if (one_group) run[c] += high[own];
      }
#pragma unroll
      for (int distance = 1; distance <= 2; distance *= 2) {
        const bool is_upper = ptx::mma_slot() & distance;
#pragma unroll
        for (int c = 0; c < kOctet; ++c) {
          if (c & 2 * distance) continue;
          float &low = run[c], &high = run[c + 2 * distance];
          const float traded = __shfl_xor_sync(~0u, is_upper ? low : high, distance);
          low = is_upper ? traded : low, high = is_upper ? high : traded;
        }
      }
    }
  }
};

}  // namespace jaxconv::cuda
