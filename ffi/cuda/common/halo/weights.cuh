// Small filters stay in shared memory for a block's whole life, as fragments of B.
#pragma once

#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/vector.cuh"

namespace jaxconv::cuda {

inline constexpr int kAbsent = -1;

// A pair of fragments takes four words in each lane, which one conflict-free load fetches.
inline constexpr int kFragmentPairBytes = 32 * 16;

// The block's warps share the pairs. index_of(pair, word, element) says where in `weights` this
// lane's element of a word is, or kAbsent for zero.
template <Dtype kDtype, int kThreads>
__device__ inline void stage_fragment_pairs(char* pairs, int count, const char* weights,
                                            auto index_of) {
#pragma unroll 2
  for (int pair = threadIdx.x / 32; pair < count; pair += kThreads / 32) {
    Words<4> words{};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
#pragma unroll
      for (int element = 0; element < 4 / size_of(kDtype); ++element) {
        const int index = index_of(pair, word, element);
        if (index == kAbsent) continue;
        if constexpr (size_of(kDtype) == 4) {
          words.word[word] = __ldg(reinterpret_cast<const uint32_t*>(weights) + index);
        } else {
          static_assert(size_of(kDtype) == 2);
          words.word[word] |= __ldg(reinterpret_cast<const uint16_t*>(weights) + index)
                              << 16 * element;
        }
      }
      words.word[word] = ptx::mma_operand<kDtype>(words.word[word]);
    }
    reinterpret_cast<Words<4>*>(pairs + pair * kFragmentPairBytes)[threadIdx.x % 32] = words;
  }
}

__device__ inline Words<4> read_fragment_pair(const char* pairs, int pair) {
  return load_words<4>(pairs + pair * kFragmentPairBytes + threadIdx.x % 32 * 16);
}

// Adds the product of `a`, which it rounds, and consecutive pairs.
template <Dtype kDtype, int kRowBlocks, int kPairs>
__device__ inline void multiply_by_pairs(float (&sums)[kRowBlocks][2 * kPairs][4],
                                         uint32_t (&a)[kRowBlocks][4], const char* pairs) {
#pragma unroll
  for (auto& fragment : a) ptx::round_operands<kDtype>(fragment);
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    const Words<4> b = read_fragment_pair(pairs, pair);
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      ptx::mma<kDtype>(sums[m][2 * pair], a[m], b.word[0], b.word[1]);
      ptx::mma<kDtype>(sums[m][2 * pair + 1], a[m], b.word[2], b.word[3]);
    }
  }
}

}  // namespace jaxconv::cuda
