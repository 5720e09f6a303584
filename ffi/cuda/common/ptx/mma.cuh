// The warp-wide matrix instruction of sm_80 and later: 16 x 8 sums, over 32 bytes of K.
//
// Lane l has row g = l / 4 and slot q = l % 4. A word is two 16-bit elements or one tf32.
//   a[2 * h + i]     row g + 8 * i, word q + 4 * h of K
//   b[h]             column g, word q + 4 * h of K
//   sums[2 * i + e]  row g + 8 * i, column 2 * q + e
#pragma once

#include "cuda/common/exhaustive.h"

namespace jaxconv::cuda::ptx {

__device__ inline int mma_row() { return threadIdx.x % 32 / 4; }
__device__ inline int mma_slot() { return threadIdx.x % 4; }

// The instruction drops the low 13 bits of a float32, so adding half of the last place that it
// keeps rounds to nearest. Unlike an integer addition, this leaves NaN and infinity as they are.
template <Dtype kDtype>
__device__ inline uint32_t mma_operand(uint32_t word) {
  if constexpr (kDtype != Dtype::kFloat32) return word;
  const float power_of_two = __uint_as_float(word & 0xff800000);
  return __float_as_uint(fmaf(power_of_two, 0x1p-11f, __uint_as_float(word)));
}

template <Dtype kDtype>
__device__ inline void round_operands(uint32_t (&words)[4]) {
#pragma unroll
  for (uint32_t& word : words) word = mma_operand<kDtype>(word);
}

template <Dtype kDtype>
__device__ inline void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define JAXCONV_MMA(shape, type)                                                 \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type           \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  static_assert(kOneOf<kDtype, Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat32>);
  if constexpr (kDtype == Dtype::kBfloat16) JAXCONV_MMA("m16n8k16", "bf16");
  if constexpr (kDtype == Dtype::kFloat16) JAXCONV_MMA("m16n8k16", "f16");
  if constexpr (kDtype == Dtype::kFloat32) JAXCONV_MMA("m16n8k8", "tf32");
#undef JAXCONV_MMA
}

}  // namespace jaxconv::cuda::ptx
