// Conversions and activations, for every kernel's epilogue.
#pragma once

#include "core/types.h"

namespace jaxconv::cuda {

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

// Unlike fmaxf, this passes NaN on.
__device__ inline float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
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

// SiLU and GELU are both x * sigmoid(x * (a + b * x^2)), since 1 + tanh(u) = 2 * sigmoid(2u).
__device__ inline float sigmoid_gate(Activation activation, float x) {
  constexpr float kLog2E = 1.4426950409f, kTwoRootTwoOverPi = 1.5957691216f;
  const bool gelu = activation == Activation::kGelu;
  const float a = gelu ? -kLog2E * kTwoRootTwoOverPi : -kLog2E;
  constexpr float kCubic = -kLog2E * kTwoRootTwoOverPi * 0.044715f;
  // Not b = 0 for SiLU: zero times infinity is NaN.
  const float slope = gelu ? fmaf(kCubic * x, x, a) : a;
  return x * reciprocal_approximate(1.f + exp2_approximate(x * slope));
}

// The branches stay outside the loops, which unroll.
template <int kCount>
__device__ inline void activate(Activation activation, float (&values)[kCount]) {
  if (activation == Activation::kRelu) {
#pragma unroll
    for (float& value : values) value = relu(value);
  } else if (activation != Activation::kNone) {
#pragma unroll
    for (float& value : values) value = sigmoid_gate(activation, value);
  }
}

}  // namespace jaxconv::cuda
