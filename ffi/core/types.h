// The vocabulary that host code and kernels share. Changing it recompiles every kernel.
//
// Code that depends on a Dtype or an Activation asks with a switch that has no `default`, so that
// a new row here fails to compile until it is handled everywhere.
#pragma once

#include <compare>
#include <cstdint>

#ifdef __CUDACC__
#define JAXCONV_HOST_DEVICE __host__ __device__
#else
#define JAXCONV_HOST_DEVICE
#endif

// ROW(enumerator, NumPy's name, bytes). Only quantised layers have the types after the floats.
#define JAXCONV_FLOATS(ROW)     \
  ROW(kBfloat16, "bfloat16", 2) \
  ROW(kFloat16, "float16", 2)   \
  ROW(kFloat32, "float32", 4)

#define JAXCONV_DTYPES(ROW)              \
  JAXCONV_FLOATS(ROW)                    \
  ROW(kInt8, "int8", 1)                  \
  ROW(kFloat8E4M3Fn, "float8_e4m3fn", 1) \
  ROW(kFloat8E5M2, "float8_e5m2", 1)     \
  ROW(kInt32, "int32", 4)

// ROW(enumerator, name, the number that exported programs store)
#define JAXCONV_ACTIVATIONS(ROW)                                             \
  ROW(kNone, "none", 0)                                                      \
  ROW(kRelu, "relu", 1)                                                      \
  ROW(kSilu, "silu", 2)                                                      \
  ROW(kGelu, "gelu", 3) /* The tanh approximation, jax.nn.gelu's default. */ \
  ROW(kRelu6, "relu6", 4)                                                    \
  ROW(kLeakyRelu, "leaky_relu", 5)                                           \
  ROW(kHardSwish, "hard_swish", 6)                                           \
  ROW(kElu, "elu", 7)                                                        \
  ROW(kTanh, "tanh", 8)                                                      \
  ROW(kSigmoid, "sigmoid", 9)                                                \
  ROW(kExactGelu, "exact_gelu", 10)

namespace jaxconv {

// Exported programs store these numbers.
enum class Operation : int32_t {
  kForward = 0,         // x, w  -> y
  kBackwardData = 1,    // dy, w -> dx
  kBackwardWeight = 2,  // x, dy -> dw
};

#define JAXCONV_ROW(enumerator, name, bytes) enumerator,
enum class Dtype : int32_t { JAXCONV_DTYPES(JAXCONV_ROW) };
#undef JAXCONV_ROW

#define JAXCONV_ROW(enumerator, name, number) enumerator = number,
enum class Activation : int32_t { JAXCONV_ACTIVATIONS(JAXCONV_ROW) };
#undef JAXCONV_ROW

// An activation with its parameter.
struct Nonlinearity {
  Activation kind = Activation::kNone;
  float slope = 0;  // Just below zero, of leaky ReLU and ELU.

  auto operator<=>(const Nonlinearity&) const = default;
};

// Only the rows that differ from the commonest size cost a comparison.
#define JAXCONV_ROW(enumerator, name, bytes) bytes != 2 && dtype == Dtype::enumerator ? bytes:
JAXCONV_HOST_DEVICE constexpr int size_of(Dtype dtype) { return JAXCONV_DTYPES(JAXCONV_ROW) 2; }
JAXCONV_HOST_DEVICE constexpr int float_size(Dtype dtype) { return JAXCONV_FLOATS(JAXCONV_ROW) 2; }
#undef JAXCONV_ROW

// Whether it has 16 bits or more, so that it needs no scale.
JAXCONV_HOST_DEVICE constexpr bool is_float(Dtype dtype) {
#define JAXCONV_ROW(enumerator, name, bytes) dtype == Dtype::enumerator ||
  return JAXCONV_FLOATS(JAXCONV_ROW) false;
#undef JAXCONV_ROW
}

JAXCONV_HOST_DEVICE constexpr bool is_quantised(Dtype dtype) { return size_of(dtype) == 1; }

inline constexpr int kMaxRank = 3;

JAXCONV_HOST_DEVICE constexpr auto ceil_div(auto a, auto b) { return (a + b - 1) / b; }

JAXCONV_HOST_DEVICE constexpr auto round_up(auto a, auto b) { return ceil_div(a, b) * b; }

}  // namespace jaxconv
