// Instructions on the four bytes of a word. The first of them is the lowest.
#pragma once

#include "cuda/common/exhaustive.h"

namespace jaxconv::cuda::ptx {

// Rounds to nearest even and saturates. In int8, NaN becomes zero. fp8 needs sm_89.
template <Dtype kDtype>
__device__ inline uint32_t to_8_bits(const float* four) {
  static_assert(kOneOf<kDtype, Dtype::kInt8, Dtype::kFloat8E4M3Fn, Dtype::kFloat8E5M2>);
  uint32_t word;
#define JAXCONV_CONVERT(text) \
  asm("{" text "}" : "=r"(word) : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]))
#define JAXCONV_TO_FP8(type)   \
  JAXCONV_CONVERT(             \
      ".reg .b16 low, high;"   \
      "cvt.rn.satfinite." type \
      ".f32 low, %2, %1;"      \
      "cvt.rn.satfinite." type ".f32 high, %4, %3; mov.b32 %0, {low, high};")
  if constexpr (kDtype == Dtype::kInt8) {
    JAXCONV_CONVERT(
        ".reg .s32 a, b, c, d; .reg .b32 high;"
        "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3;"
        "cvt.rni.s32.f32 d, %4; cvt.pack.sat.s8.s32.b32 high, d, c, 0;"
        "cvt.pack.sat.s8.s32.b32 %0, b, a, high;");
  }
  if constexpr (kDtype == Dtype::kFloat8E4M3Fn) JAXCONV_TO_FP8("e4m3x2");
  if constexpr (kDtype == Dtype::kFloat8E5M2) JAXCONV_TO_FP8("e5m2x2");
#undef JAXCONV_TO_FP8
#undef JAXCONV_CONVERT
  return word;
}

// sum + the four products of int8.
__device__ inline int dot_product(uint32_t a, uint32_t b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// As `mma` in mma.cuh, with four int8 in a word. The floats hold the bits of int32, which wraps.
__device__ inline void mma_int8(float (&bits)[4], const uint32_t (&a)[4], uint32_t b0,
                                uint32_t b1) {
  int sums[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = __float_as_int(bits[i]);
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#pragma unroll
  for (int i = 0; i < 4; ++i) bits[i] = __int_as_float(sums[i]);
}

}  // namespace jaxconv::cuda::ptx
