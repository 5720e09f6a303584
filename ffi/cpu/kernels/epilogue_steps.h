// The arithmetic of the epilogue (see core/fusion.h), for the microkernels and for epilogue.h.
#pragma once

#include "cpu/kernels/simd.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Within two units in the last place; infinite above 88, and never zero.
JAXCONV_INLINE Vector exponential(Vector x) {
  const Vector clamped = x < -87.0f ? splat(-87) : x;
  // x = n ln 2 + r. Adding kRounder leaves n in the low bits.
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Vector rounded = clamped * 1.44269504f + kRounder;
  const Vector n = rounded - kRounder;
  const Vector r = clamped - n * kLn2High - n * kLn2Low;
  Vector series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + term;
  }
  return x > 88.0f ? splat(INFINITY) : Vector(Bits(series) + (Bits(rounded) << 23));
}

// The only kind of activation that microkernels apply themselves.
struct AtLeast {
  float floor;

  [[gnu::always_inline]] float operator()(float x) const { return at_least(x, floor); }
  [[gnu::always_inline]] Vector operator()(Vector x) const { return at_least(x, splat(floor)); }
};

// SiLU is x times the logistic function of x. GELU's (1 + tanh u) / 2 is that function of 2u.
struct SigmoidGate {
  bool silu;

  [[gnu::always_inline]] Vector operator()(Vector x) const {
    constexpr float kTwiceRootOfTwoOverPi = 1.59576912f;
    const Vector gate = silu ? x : kTwiceRootOfTwoOverPi * x * (1.0f + 0.044715f * x * x);
    return x / (1.0f + exponential(-gate));
  }
};

struct LaneByLane {
  Nonlinearity activation;

  [[gnu::noinline]] Vector operator()(Vector all) const {
    using enum Activation;
    for (int i = 0; i < kLanes; ++i) {
      const float x = all[i];
      const Activation kind = activation.kind;
      all[i] = kind == kRelu6       ? std::clamp(x, 0.f, 6.f)
               : kind == kLeakyRelu ? x >= 0 ? x : activation.slope * x
               : kind == kHardSwish ? x * (std::clamp(x + 3, 0.f, 6.f) / 6)
               : kind == kElu       ? x > 0 ? x : activation.slope * std::expm1(x)
               : kind == kTanh      ? std::tanh(x)
               : kind == kSigmoid   ? 1 / (1 + std::exp(-x))
                                    : x * (std::erfc(x * -0.70710678f) / 2);
    }
    return all;
  }
};

// Calls body(activate), so that its loops need not ask which activation they have. Activations
// that share a type share one copy of those loops.
JAXCONV_INLINE void with_activation(Nonlinearity nonlinearity, auto&& body) {
  switch (const Activation activation = nonlinearity.kind) {
    case Activation::kRelu6:
    case Activation::kLeakyRelu:
    case Activation::kHardSwish:
    case Activation::kElu:
    case Activation::kTanh:
    case Activation::kSigmoid:
    case Activation::kExactGelu:
      return body(LaneByLane{nonlinearity});
    case Activation::kNone:
    case Activation::kRelu:
      return body(AtLeast{activation == Activation::kRelu ? 0 : -INFINITY});
    case Activation::kSilu:
    case Activation::kGelu:
      return body(SigmoidGate{.silu = activation == Activation::kSilu});
  }
}

// Every step, in order. read_residual() is called only if there is one.
JAXCONV_INLINE auto finish(auto sum, auto bias, bool has_residual, auto read_residual,
                           auto activate) {
  sum += bias;
  if (has_residual) sum += read_residual();
  return activate(sum);
}

// What a microkernel does to its sums while they are in registers.
JAXCONV_INLINE auto finish_in_registers(auto sum, auto bias, AtLeast activate) {
  return finish(sum, bias, false, [] { return 0.0f; }, activate);
}

// The floor with which finish_in_registers does all of a fusion, if it can. What is not named here
// makes the two fusions differ, so a new step takes the long way until it is.
inline std::optional<float> floor_in_registers(const Fusion& fusion) {
  Fusion known;
  known.epilogue.activation = fusion.epilogue.activation;
  known.dtypes[kBias] = fusion.dtypes[kBias];
  std::optional<float> floor;
  with_activation(known.epilogue.activation, [&]<class Activate>(Activate activate) {
    if constexpr (std::is_same_v<Activate, AtLeast>) floor = activate.floor;
  });
  return fusion == known ? floor : std::nullopt;
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
