// The activations of core/types.h and their slopes, on a thread's values. Each activation passes
// NaN on. At a kink, the slope is the one that jax.nn takes.
#pragma once

#include "cuda/common/smooth.cuh"

namespace jaxconv::cuda {

// For `activate` and `times_slope`.
static_assert(kEveryActivation<Activation::kNone, Activation::kRelu, Activation::kSilu,
                               Activation::kGelu, Activation::kRelu6, Activation::kLeakyRelu,
                               Activation::kHardSwish, Activation::kElu, Activation::kTanh,
                               Activation::kSigmoid, Activation::kExactGelu>);

__device__ inline float relu(float x) { return max_or_nan(x, 0.f); }

// The size of `rotating`'s batches: at most a quarter of the values, and a divisor of their count.
constexpr int batch_of(int count) {
  int batch = count < 4 ? 1 : count < 64 ? count / 4 : 16;
  while (count % batch) --batch;
  return batch;
}

template <int kBatch, int kCount>
__device__ inline void rotate(float (&values)[kCount]) {
  float rotated[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) rotated[i] = values[(i + kBatch) % kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = rotated[i];
}

// For long and rare formulas, which unrolled would make up most of a kernel's code. Registers
// cannot be indexed, so `body` treats the first kBatch values, and the rest move up to meet it.
template <int kBatch, int kCount>
__device__ inline void rotating(auto body, auto&... arrays) {
#pragma unroll 1
  for (int done = 0; done < kCount; done += kBatch) {
    body();
    (rotate<kBatch>(arrays), ...);
  }
}

// Replaces the first kCount values by function(value, its place in each of the `others`).
template <int kCount>
__device__ inline void transform(float* values, auto function, const auto&... others) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = function(values[i], others[i]...);
}

// The branches stay outside the loops, which unroll.
template <int kCount>
__device__ inline void activate(const Nonlinearity& activation, float (&values)[kCount]) {
  using enum Activation;
  const Activation kind = activation.kind;
  if (kind == kNone) return;
  if (kind == kRelu || kind == kRelu6) {
    transform<kCount>(values, [](float x) { return relu(x); });
    if (kind == kRelu6) transform<kCount>(values, [](float x) { return min_or_nan(x, 6.f); });
  } else if (kind == kSilu || kind == kGelu) {
    transform<kCount>(values, [&](float x) { return silu_or_gelu(kind == kGelu, x); });
  } else if (kind == kHardSwish) {
    transform<kCount>(values, [](float x) { return x * __saturatef(fmaf(x, 1.f / 6, 0.5f)); });
  } else if (kind == kLeakyRelu) {
    transform<kCount>(values, [&](float x) { return x < 0 ? x * activation.slope : x; });
  } else {
    constexpr int kBatch = batch_of(kCount);
    const auto treat = [&] {
      if (kind == kExactGelu) {
        transform<kBatch>(values, [](float x) { return x * normal_distribution(x); });
      } else if (kind == kSigmoid) {
        transform<kBatch>(values, [](float x) { return Logistic(-kLog2E * x).value; });
      } else {
        transform<kBatch>(values,
                          [&](float x) { return tanh_or_elu(kind == kElu, activation.slope, x); });
      }
    };
    rotating<kBatch, kCount>(treat, values);
  }
}

// Takes each cotangent back through the activation, whose argument was its input.
template <int kCount>
__device__ inline void times_slope(const Nonlinearity& activation, float (&cotangents)[kCount],
                                   const float (&inputs)[kCount]) {
  using enum Activation;
  const Activation kind = activation.kind;
  if (kind == kNone) return;
  if (kind == kRelu || kind == kRelu6) {
    transform<kCount>(cotangents, [](float g, float x) { return x > 0 ? g : 0.f; }, inputs);
    if (kind == kRelu6) {
      transform<kCount>(cotangents, [](float g, float x) { return x < 6 ? g : 0.f; }, inputs);
    }
  } else if (kind == kSilu || kind == kGelu) {
    transform<kCount>(
        cotangents, [&](float g, float x) { return g * silu_or_gelu_slope(kind == kGelu, x); },
        inputs);
  } else {
    constexpr int kBatch = batch_of(kCount);
    float moving[kCount] = {};
    transform<kCount>(moving, [](float, float x) { return x; }, inputs);
    const auto times = [&](auto slope_at) {
      transform<kBatch>(cotangents, [&](float g, float x) { return g * slope_at(x); }, moving);
    };
    const auto treat = [&] {
      if (kind == kLeakyRelu) {
        times([&](float x) { return x >= 0 ? 1.f : activation.slope; });
      } else if (kind == kHardSwish) {
        times([](float x) { return x <= -3 ? 0.f : x >= 3 ? 1.f : fmaf(x, 1.f / 3, 0.5f); });
      } else if (kind == kElu) {
        times(
            [&](float x) { return x > 0 ? 1.f : activation.slope * exp2_approximate(kLog2E * x); });
      } else if (kind == kExactGelu) {
        times([](float x) { return exact_gelu_slope(x); });
      } else {
        const float steepness = kind == kTanh ? 2 : 1;  // tanh(x) = 2 * sigmoid(2x) - 1.
        times([&](float x) {
          const Logistic sigmoid(-kLog2E * steepness * x);
          return steepness * steepness * sigmoid.value * sigmoid.complement;
        });
      }
    };
    rotating<kBatch, kCount>(treat, cotangents, moving);
  }
}

}  // namespace jaxconv::cuda
