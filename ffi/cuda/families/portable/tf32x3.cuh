// The portable kernel in full float32, as three products of tf32 limbs (common/limbs.cuh).
#pragma once

#include "cuda/common/limbs.cuh"
#include "cuda/families/portable/gemm.cuh"

namespace jaxconv::cuda {

// Tensor cores before Hopper keep fewer bits, so this promotes after every k-block.
template <Dtype kDtype, int kRowBlocks, int kColumnBlocks>
struct LimbAccumulator {
  static_assert(kDtype == Dtype::kFloat32);

  float sums[kRowBlocks][kColumnBlocks][2][4] = {};
  float recent[kRowBlocks][kColumnBlocks][2][4] = {};

  __device__ void add(const Fragments<kRowBlocks, kColumnBlocks>& operands) {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      const BlockLimbs a(operands.a[m]);
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n) {
        const BlockLimbs b(operands.b[n]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float (&own)[4] = recent[m][n][half];
          ptx::mma<kDtype>(own, a.low, b.high[2 * half], b.high[2 * half + 1]);
          ptx::mma<kDtype>(own, a.high, b.low[2 * half], b.low[2 * half + 1]);
          ptx::mma<kDtype>(own, a.high, b.high[2 * half], b.high[2 * half + 1]);
#pragma unroll
          for (int i = 0; i < 4; ++i) promote(sums[m][n][half][i], own[i]);
        }
      }
    }
  }

 private:
  struct BlockLimbs {
    uint32_t high[4], low[4];

    __device__ explicit BlockLimbs(const uint32_t (&words)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Limbs limbs = limbs_of(__uint_as_float(words[i]));
        high[i] = __float_as_uint(limbs.high), low[i] = __float_as_uint(limbs.low);
      }
    }
  };
};

template <Scheme kScheme, Operation kOperation>
struct PortableTf32x3 : PortableGemm<kScheme, kOperation, Dtype::kFloat32, LimbAccumulator> {
  static constexpr int kBlocksPerMultiprocessor =
      GemmLayout{kScheme}.blocks_per_multiprocessor(/*promotes=*/true);
};

}  // namespace jaxconv::cuda
