// The activations of core/types.h. Each passes NaN on.
#pragma once

#include "cuda/common/numeric.cuh"

namespace jaxconv::cuda {

// Unlike fmaxf, this passes NaN on.
__device__ inline float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// SiLU and GELU are both x * sigmoid(x * (a + b * x^2)), since 1 + tanh(u) = 2 * sigmoid(2u).
__device__ inline float silu_or_gelu(bool gelu, float x) {
  constexpr float kLog2E = 1.4426950409f, kTwoRootTwoOverPi = 1.5957691216f;
  const float a = gelu ? -kLog2E * kTwoRootTwoOverPi : -kLog2E;
  constexpr float kCubic = -kLog2E * kTwoRootTwoOverPi * 0.044715f;
  // Not b = 0 for SiLU: zero times infinity is NaN.
  const float slope = gelu ? fmaf(kCubic * x, x, a) : a;
  return x * reciprocal_approximate(1.f + exp2_approximate(x * slope));
}

// The branches stay outside the loops, which unroll.
template <int kCount>
__device__ inline void activate(const Nonlinearity& activation, float (&values)[kCount]) {
  using enum Activation;
  if (activation.kind == kRelu) {
#pragma unroll
    for (float& value : values) value = relu(value);
  } else if (activation.kind != kNone) {
#pragma unroll
    for (float& value : values) value = silu_or_gelu(activation.kind == kGelu, value);
  }
}

}  // namespace jaxconv::cuda
