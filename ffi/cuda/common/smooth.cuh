// The smooth activations and their slopes, from the hardware's approximate 2^x and 1/x.
#pragma once

#include "cuda/common/numeric.cuh"

namespace jaxconv::cuda {

inline constexpr float kLog2E = 1.4426950409f;

// The highest power's coefficient comes first.
__device__ inline float polynomial(float x, float sum, auto... coefficients) {
  ((sum = fmaf(sum, x, coefficients)), ...);
  return sum;
}

// 1 / (1 + 2^exponent), and what it lacks of one.
struct Logistic {
  float value, complement;

  __device__ explicit Logistic(float exponent) {
    const float power = exp2_approximate(exponent);
    value = reciprocal_approximate(1.f + power);
    complement = __saturatef(power * value);  // Zero, not NaN, where the power is infinite.
  }
};

// SiLU and GELU are both x * sigmoid(x * (a + b * x^2)), since 1 + tanh(u) = 2 * sigmoid(2u).
inline constexpr float kGeluLinear = 1.5957691216f, kGeluCubic = kGeluLinear * 0.044715f;

__device__ inline Logistic silu_or_gelu_factor(bool gelu, float x) {
  const float a = gelu ? -kLog2E * kGeluLinear : -kLog2E;
  // Not b = 0 for SiLU: zero times infinity is NaN.
  return Logistic(x * (gelu ? fmaf(-kLog2E * kGeluCubic * x, x, a) : a));
}

__device__ inline float silu_or_gelu(bool gelu, float x) {
  return x * silu_or_gelu_factor(gelu, x).value;
}

__device__ inline float silu_or_gelu_slope(bool gelu, float x) {
  constexpr float kFlat = 128;  // From here on, the slope is 0 or 1.
  const Logistic sigmoid = silu_or_gelu_factor(gelu, x);
  x = fminf(fmaxf(x, -kFlat), kFlat);
  const float inner = gelu ? x * fmaf(3 * kGeluCubic * x, x, kGeluLinear) : x;
  return sigmoid.value * fmaf(inner, sigmoid.complement, 1.f);
}

// For x <= 0. Near zero the difference would cancel, so it takes Taylor's series there.
__device__ inline float exp_minus_one(float x) {
  const float series =
      x * polynomial(x, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f);
  return x > -0.5f ? series : exp2_approximate(kLog2E * x) - 1;
}

// With m = exp(-2|x|) - 1, tanh|x| = -m / (2 + m).
__device__ inline float tanh_or_elu(bool elu, float slope, float x) {
  const float m = exp_minus_one(fabsf(x) * (elu ? -1.f : -2.f));
  const float tanh = copysignf(m * reciprocal_approximate(2 + m), x);
  return !elu ? tanh : x > 0 ? x : slope * m;
}

// Past this, the normal distribution's tail and density are zero in float32.
inline constexpr float kNormalRange = 16;

// The probability beyond `distance`, within 2^-22. The polynomial is a minimax fit to its
// logarithm.
__device__ inline float normal_tail(float distance) {
  return exp2_approximate(polynomial(distance, 1.77539478e-5f, -6.47750683e-4f, 7.72402901e-3f,
                                     -5.29267266e-2f, -0.459082752f, -1.15111685f, -1.f));
}

__device__ inline float normal_distribution(float x) {
  const float tail = normal_tail(fminf(fabsf(x), kNormalRange));
  return x > 0 ? 1 - tail : tail;
}

// The slopes at x and -x add up to one.
__device__ inline float exact_gelu_slope(float x) {
  constexpr float kPeakDensity = 0.3989422804f;
  const float distance = min_or_nan(fabsf(x), kNormalRange);
  const float density = kPeakDensity * exp2_approximate(-kLog2E / 2 * distance * distance);
  const float below = fmaf(-distance, density, normal_tail(distance));
  return x > 0 ? 1 - below : below;
}

}  // namespace jaxconv::cuda
