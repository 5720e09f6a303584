// Forward and backward-data for groups of 4 or 8 channels. A block keeps one slice of the weights,
// and streams tiles past it.
//
//   source --cp.async--> region --> registers --mma--> sums --transpose, epilogue--> result
//
// One step of K is four taps of half an octet: each lane reads the pixels of one tap. The halves
// have sums of their own, which are added only if they are one group. So groups never meet.
#pragma once

#include "cuda/common/halo/rows.cuh"
#include "cuda/common/ptx/warp.cuh"
#include "cuda/common/writer.cuh"
#include "cuda/families/grouped/taps.cuh"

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
    stage_weights(a, slice);
    stream_tiles<kScheme.stages>(
        a.tiling, first_tile, a.tile_step, ptx::shared_memory() + a.tile_offset, a.region.bytes,
        [&](const Tile& tile, char* region) {
          copy_region<kDtype>(region, a.region, a.source, tile.source, slice);
        },
        [&](const Tile& tile, const char* region) { convolve(a, tile, slice, region); });
  }

 private:
  static constexpr int kSlice = kLayout.slice_bytes() / size_of(kDtype);
  static constexpr int kRows = kScheme.partition.m, kOctets = 4;  // Of one warp.
  static constexpr int kWarpsAcross = kSlice / (kOctets * kOctet);
  static constexpr int kLoads = kOctet * size_of(kDtype) / 16;  // For one octet of one pixel.
  static constexpr int kPairsInStep = kLayout.weight_step_bytes() / kFragmentPairBytes;
  static_assert(kScheme.partition.n == kOctets * kOctet && kLoads >= 1);

  using Rows = LaneRows<kRows / 8>;
  using Sums = float[kRows / 16][kOctets][2][4];

  __device__ static int all_steps(const Arguments& a) { return a.tiling.phases * a.steps.value; }
  __device__ static char* weights() { return ptx::shared_memory(); }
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
          if (tap == kAbsent || from == kNoChannel) return kAbsent;
          const int to = (from & -a.group_channels) + (ptx::mma_row() & (a.group_channels - 1));
          const int row = (a.transposed ? to : from) & (a.group_channels - 1);
          return (tap * a.group_channels + row) * slice.channels + (a.transposed ? from : to);
        });
  }

  __device__ static void convolve(const Arguments& a, const Tile& tile, Slice slice,
                                  const char* region) {
    const int warp = ptx::warp_index(), first_octet = warp % kWarpsAcross * kOctets;
    share_positions(a.tiling.positions, a.tiling.phases, kRows, warp / kWarpsAcross,
                    kThreads / 32 / kWarpsAcross, [&](int phase, int first) {
                      const Rows rows(a.tiling, TilePhase(a.tiling, tile, phase), a.region,
                                      region + first_octet * kLoads * 16, first);
                      Sums sums = {};
                      multiply(sums, a, rows, phase, first_octet);
                      float runs[kRows / 8][kOctet];
                      collect(runs, sums, a.group_channels);
                      const int channel =
                          unhoisted(slice.first) + (first_octet + ptx::mma_slot()) * kOctet;
                      Writer<kDtype, kOctet>(a.destination, 0, channel, slice.channels - channel)
                          .write(runs, rows);
                    });
  }

  __device__ static void multiply(Sums& sums, const Arguments& a, const Rows& rows, int phase,
                                  int first_octet) {
#pragma unroll 1
    for (int step = phase * a.steps.value; step < (phase + 1) * a.steps.value; ++step) {
      const GroupedTap* four = taps(a) + 4 * step;
      const int offset = four[ptx::mma_slot()].offset;
      const char* pairs =
          weights() + (step * kPairsInStep + first_octet * kLoads) * kFragmentPairBytes;
      if (four[3].offset != kAbsent) {
        add_step(sums, rows, pairs, offset, ~0u);
      } else if (four[0].offset != kAbsent) {
        // Lanes without a tap join in the first one's reads, which is free, and mask them.
        const bool absent = offset == kAbsent;
        add_step(sums, rows, pairs, absent ? four[0].offset : offset, unhoisted(absent ? 0 : ~0));
      }
    }
  }

  __device__ static void add_step(Sums& sums, const Rows& rows, const char* pairs, int offset,
                                  uint32_t mask) {
#pragma unroll
    for (int load = 0; load < kOctets * kLoads; ++load) {
      const Words<4> b = read_fragment_pair(pairs, load);
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) {
        const Words<4> upper = load_words<4>(rows.windows[2 * m] + offset + 16 * load);
        const Words<4> lower = load_words<4>(rows.windows[2 * m + 1] + offset + 16 * load);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          uint32_t fragment[] = {upper.word[i] & mask, lower.word[i] & mask,
                                 upper.word[i + 1] & mask, lower.word[i + 1] & mask};
          ptx::round_operands<kDtype>(fragment);
          const int half = (4 * load + i) / (2 * kLoads);
          ptx::mma<kDtype>(sums[m][half / 2][half % 2], fragment, b.word[i], b.word[i + 1]);
        }
      }
    }
  }

  // A lane has two channels of each of four octets, and trades them for one whole octet. A group
  // of 4 fills the eight columns twice, so there a choice takes the place of the first trade.
  __device__ static void collect(float (&runs)[kRows / 8][kOctet], const Sums& sums,
                                 int group_channels) {
    auto sum = [&](int row, int octet, int half, int c) {
      return sums[row / 2][octet][half][row % 2 * 2 + c % 2];
    };
    if (group_channels == kOctet) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int row = i / kOctet, c = i % kOctet;
        runs[row][c] = sum(row, c / 2, 0, c) + sum(row, c / 2, 1, c);
      }
      trade<2>(runs);
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int row = i / kOctet, c = i % kOctet, octet = c / 2 % 2;
        runs[row][c] =
            ptx::mma_slot() < 2 ? sum(row, octet, c / 4, c) : sum(row, octet + 2, c / 4, c);
      }
    }
    trade<1>(runs);
  }

  // Swaps one bit of the lane's number with that bit of the number of a pair of channels.
  template <int kBit>
  __device__ static void trade(float (&runs)[kRows / 8][kOctet]) {
    const bool is_set = ptx::mma_slot() & kBit;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i & 2 * kBit) continue;
      float &low = runs[i / kOctet][i % kOctet], &high = runs[i / kOctet][i % kOctet + 2 * kBit];
      const float traded = __shfl_xor_sync(~0u, is_set ? low : high, kBit);
      low = is_set ? traded : low, high = is_set ? high : traded;
    }
  }
};

}  // namespace jaxconv::cuda
