// Two ways to multiply a warp's positions by its four octets. In both, one step of K is four taps,
// and each lane reads the pixels of one. No sum that is kept has met another group's channels.
//
//   kWidestGroup            the weights of a step take the room of groups so wide
//   weight_in(...)          which weight a lane holds in an element of a step's pairs of fragments
//   multiply(runs, ...)     gives each lane the sums of one whole octet, in each of its rows
#pragma once

#include "cuda/common/ptx/half_mma.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/families/grouped/taps.cuh"

namespace jaxconv::cuda {

// The channels of the source and of the result that a weight joins, counted within the slice.
struct Joined {
  int from, to;
};

// Swaps one bit of the lane's number with that bit of the number of a pair of channels.
template <int kBit, int kRows>
__device__ inline void trade(float (&runs)[kRows][kOctet]) {
  const bool is_set = ptx::mma_slot() & kBit;
#pragma unroll
  for (int i = 0; i < kRows * kOctet; ++i) {
    if (i & 2 * kBit) continue;
    float &low = runs[i / kOctet][i % kOctet], &high = runs[i / kOctet][i % kOctet + 2 * kBit];
    const float traded = __shfl_xor_sync(~0u, is_set ? low : high, kBit);
    low = is_set ? traded : low, high = is_set ? high : traded;
  }
}

// For groups of 4 or 8. An instruction takes half an octet of 16 positions. The halves have sums of
// their own, which are added only if they are one group.
template <Dtype kDtype, int kRows>
struct HalfOctetProduct {
  static constexpr int kWidestGroup = kOctet;

  // A pair of fragments goes with 16 bytes of each tap's pixel, word for word.
  __device__ static Joined weight_in(int pair, int word, int element, int group_channels) {
    const int from = (pair * 16 + word * 4) / size_of(kDtype) + element;
    return {from, (from & -group_channels) + (ptx::mma_row() & (group_channels - 1))};
  }

  __device__ static void multiply(float (&runs)[kRows / 8][kOctet],
                                  const char* const (&windows)[kRows / 8], int group_channels,
                                  auto for_each_step) {
    Sums sums = {};
    for_each_step([&](const char* pairs, int offset, uint32_t mask) {
      add_step(sums, windows, pairs, offset, mask);
    });
    collect(runs, sums, group_channels);
  }

 private:
  static constexpr int kLoads = kOctet * size_of(kDtype) / 16;  // For one octet of one pixel.
  using Sums = float[kRows / 16][kOctetsInWarp][2][4];

  __device__ static void add_step(Sums& sums, const char* const* windows, const char* pairs,
                                  int offset, uint32_t mask) {
#pragma unroll
    for (int load = 0; load < kOctetsInWarp * kLoads; ++load) {
      const Words<4> b = read_fragment_pair(pairs, load);
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) {
        const Words<4> upper = load_words<4>(windows[2 * m] + offset + 16 * load);
        const Words<4> lower = load_words<4>(windows[2 * m + 1] + offset + 16 * load);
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
};

// For groups of 2. An instruction takes half an octet of 8 positions, with one group in its upper
// rows and the other in its lower, so 16-bit fragments are words as they were loaded. Its columns
// have the weights of four groups: lane q keeps the upper rows if q is even, and of octets 0 and 1
// if q < 2. The other sums pair one group's pixels with another's weights, and are dropped.
template <Dtype kDtype, int kRows>
struct TwoChannelProduct {
  static constexpr int kWidestGroup = 2;

  // The elements count the channel in a group, the half, the octet of two, and the warp.
  __device__ static Joined weight_in(int pair, int word, int element, int) {
    const int i = (pair * 16 + word * 4) / size_of(kDtype) + element, slot = ptx::mma_row() / 2;
    const int octet = i / 8 * kOctetsInWarp + (slot & 2) + i / 4 % 2;
    const int first = octet * kOctet + i / 2 % 2 * 4 + slot % 2 * 2;
    return {first + i % 2, first + ptx::mma_row() % 2};
  }

  // The sums of all the rows at once would not fit the registers.
  __device__ static void multiply(float (&runs)[kRows / 8][kOctet],
                                  const char* const (&windows)[kRows / 8], int,
                                  auto for_each_step) {
#pragma unroll
    for (int first = 0; first < kRows / 8; first += kAtOnce) {
      Sums sums[kAtOnce] = {};
      for_each_step([&](const char* pairs, int offset, uint32_t mask) {
        const Weights weights = read_weights(pairs);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          add_step(sums[i], windows[first + i] + offset, weights, mask);
      });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) pick(runs[first + i], sums[i]);
    }
    trade<1>(runs);
  }

 private:
  static constexpr int kAtOnce = 2;
  static constexpr int kWords = 2 * size_of(kDtype) / 4;  // Of one group.
  using Sums = float[kOctetsInWarp][2][4];
  using Weights = Words<4 * kWords>;

  __device__ static Weights read_weights(const char* pairs) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < 4 * kWords; ++i) {
      weights.word[i] = read_fragment_pair(pairs, i / 4).word[i % 4];
    }
    return weights;
  }

  __device__ static void add_step(Sums& sums, const char* pixel, const Weights& weights,
                                  uint32_t mask) {
#pragma unroll
    for (int octet = 0; octet < kOctetsInWarp; ++octet) {
      const auto words = load_words<4 * kWords>(pixel + octet * kOctet * size_of(kDtype));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t* a = words.word + 2 * half * kWords;
        const uint32_t* b = weights.word + (octet % 2 * 2 + half) * kWords;
        if constexpr (kWords == 1) {
          ptx::half_mma<kDtype>(sums[octet][half], a[0] & mask, a[1] & mask, b[0]);
        } else {
          uint32_t fragment[] = {a[0] & mask, a[2] & mask, a[1] & mask, a[3] & mask};
          ptx::round_operands<kDtype>(fragment);
          ptx::mma<kDtype>(sums[octet][half], fragment, b[0], b[1]);
        }
      }
    }
  }

  __device__ static void pick(float (&run)[kOctet], const Sums& sums) {
#pragma unroll
    for (int c = 0; c < kOctet; ++c) {
      const auto of = [&](int octet) {
        const float* four = sums[octet + c / 2 % 2][c / 4];
        return ptx::mma_slot() % 2 ? four[2 + c % 2] : four[c % 2];
      };
      const float near = of(0), far = of(2);
      run[c] = ptx::mma_slot() < 2 ? near : far;
    }
  }
};

}  // namespace jaxconv::cuda
