// Conversions between float32 and the types in memory, and fast approximate functions.
#pragma once

#include "cuda/common/exhaustive.h"

namespace jaxconv::cuda {

// For all the conversions here. Those of pairs, and `widen`, take the 16-bit types only.
static_assert(kEveryFloat<Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat32>);

// Hides a value from the compiler, which then cannot work out its multiples ahead of a loop, in a
// register each, or copy a loop's body for each value that it takes.
__device__ inline int unhoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Two values, rounded to nearest even, in one word: `low` comes first in memory.
__device__ inline uint32_t pack_pair(Dtype dtype, float low, float high) {
  uint32_t pair;
  if (dtype == Dtype::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ inline float widen(Dtype dtype, uint16_t bits) {
  if (dtype == Dtype::kBfloat16) return __uint_as_float(uint32_t(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline float2 unpack_pair(Dtype dtype, uint32_t pair) {
  return {widen(dtype, pair & 0xffff), widen(dtype, pair >> 16)};
}

__device__ inline float load_as_float(const void* array, Dtype dtype, int64_t index) {
  if (dtype == Dtype::kFloat32) return __ldg(static_cast<const float*>(array) + index);
  return widen(dtype, __ldg(static_cast<const uint16_t*>(array) + index));
}

__device__ inline void store_rounded(void* array, Dtype dtype, int64_t index, float value) {
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] = pack_pair(dtype, value, 0.f);
  }
}

// Unlike fmaxf and fminf, these pass NaN on.
__device__ inline float max_or_nan(float x, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}

__device__ inline float min_or_nan(float x, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}

__device__ inline float exp2_approximate(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float reciprocal_approximate(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace jaxconv::cuda
