// mma.cuh's instruction over 16 bytes of K, for the 16-bit types. Lanes hold the words with h = 0.
#pragma once

#include "cuda/common/exhaustive.h"

namespace jaxconv::cuda::ptx {

template <Dtype kDtype>
__device__ inline void half_mma(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
#define JAXCONV_HALF_MMA(type)                                              \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." type "." type        \
               ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"   \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a0), "r"(a1), "r"(b))
  static_assert(kOneOf<kDtype, Dtype::kBfloat16, Dtype::kFloat16>);
  if constexpr (kDtype == Dtype::kBfloat16) JAXCONV_HALF_MMA("bf16");
  if constexpr (kDtype == Dtype::kFloat16) JAXCONV_HALF_MMA("f16");
#undef JAXCONV_HALF_MMA
}

}  // namespace jaxconv::cuda::ptx
