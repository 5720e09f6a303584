// The vocabulary that host code and kernels share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAXCONV_HOST_DEVICE __host__ __device__
#else
#define JAXCONV_HOST_DEVICE
#endif

namespace jaxconv {

// Exported programs store the numbers of these two enumerations.
enum class Operation : int32_t {
  kForward = 0,         // x, w  -> y
  kBackwardData = 1,    // dy, w -> dx
  kBackwardWeight = 2,  // x, dy -> dw
};

// kGelu is the tanh approximation, jax.nn.gelu's default.
enum class Activation : int32_t { kNone = 0, kRelu = 1, kSilu = 2, kGelu = 3 };

enum class Dtype : int32_t { kBfloat16, kFloat16, kFloat32 };

inline constexpr int kMaxRank = 3;

JAXCONV_HOST_DEVICE constexpr int size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

JAXCONV_HOST_DEVICE constexpr auto ceil_div(auto a, auto b) { return (a + b - 1) / b; }

JAXCONV_HOST_DEVICE constexpr auto round_up(auto a, auto b) { return ceil_div(a, b) * b; }

}  // namespace jaxconv
