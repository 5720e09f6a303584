// The activations. Each type has the function, and `back`, which multiplies a cotangent by its
// slope. At a kink that is the slope that jax.nn takes.
#pragma once

#include "cpu/kernels/simd.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// (exp(r) - 1) / r, for r within half of ln 2 from zero: the fit with the least error in exp(r).
JAXCONV_INLINE Vector exponential_series(Vector r) {
  Vector series = splat(0.00829027221f);
  for (float term : {0.0418981612f, 0.166676387f, 0.499991477f, 0.999999702f}) {
    series = series * r + term;
  }
  return series;
}

// Within three units in the last place. It is tiny or zero below -87, and infinite above
// 89. What it makes of NaN is not defined.
JAXCONV_INLINE Vector exponential(Vector x) {
  // x = n ln 2 + r. Adding kRounder leaves n in the low bits.
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
#if defined(JAXCONV_INTRINSIC) && JAXCONV_LANES == 16
  x = at_most(at_least(x, splat(-110)), splat(110));
  const Vector n = x * 1.44269504f + kRounder - kRounder;
  const Vector r = multiply_add(n, splat(-kLn2High - kLn2Low), x);
  return _mm512_scalef_ps(exponential_series(r) * r + 1.0f, n);
#else
  const Vector clamped = at_least(x, splat(-87));
  const Vector rounded = clamped * 1.44269504f + kRounder;
  const Vector n = rounded - kRounder;
  const Vector r = clamped - n * kLn2High - n * kLn2Low;
  const Vector power = exponential_series(r) * r + 1.0f;
  return x > 88.0f ? splat(INFINITY) : Vector(Bits(power) + (Bits(rounded) << 23));
#endif
}

// exp(-|x|). Unlike `exponential`, it always reaches zero, and passes NaN on.
JAXCONV_INLINE Vector decay(Vector x) {
  const Vector size = magnitude(x);
  return size <= 87.0f ? exponential(-size) : size > 87.0f ? Vector{} : x;
}

// exp(-|x|) - 1, without cancelling near zero.
JAXCONV_INLINE Vector decay_minus_one(Vector x) {
  const Vector r = -magnitude(x);
  return r > -0.34f ? exponential_series(r) * r : decay(x) - 1.0f;
}

struct Logistic {
  Vector value, slope;
};

JAXCONV_INLINE Logistic logistic(Vector x) {
  const Vector small = decay(x), large = 1.0f / (1.0f + small);
  return {x < 0.0f ? small * large : large, small * large * large};
}

// The standard normal distribution, within 2^-22, by formula 7.1.26 of Abramowitz and Stegun.
JAXCONV_INLINE Vector normal_distribution(Vector x) {
  const Vector t = 1.0f / (1.0f + 0.3275911f * 0.70710678f * magnitude(x));
  Vector series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = series * t + term;
  }
  const Vector tail = 0.5f * series * t * decay(0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}

// Past this, the smooth slopes are flat. Holding x there keeps infinity from meeting a zero.
JAXCONV_INLINE Vector within_the_bend(Vector x) {
  return at_most(at_least(x, splat(-100)), splat(100));
}

// None, ReLU and ReLU6.
struct Clamp {
  float floor = NAN, ceiling = NAN;  // No value passes a NaN.

  [[gnu::always_inline]] Vector operator()(Vector x) const {
    return at_most(at_least(x, splat(floor)), splat(ceiling));
  }
  [[gnu::always_inline]] Vector back(Vector cotangent, Vector x) const {
    if (floor != floor) return cotangent;
    return x >= ceiling ? Vector{} : x > floor ? cotangent : Vector{};
  }
};

// Leaky ReLU and hard swish, which need no exponential.
struct Ramp {
  bool leaky;
  float slope;

  [[gnu::always_inline]] Vector operator()(Vector x) const {
    if (leaky) return x < 0.0f ? x * slope : x;
    return x * (at_most(at_least(x + 3.0f, Vector{}), splat(6)) * (1.0f / 6));
  }
  [[gnu::always_inline]] Vector back(Vector cotangent, Vector x) const {
    if (leaky) return x >= 0.0f ? cotangent : cotangent * slope;
    return cotangent * (x <= -3.0f ? Vector{} : x >= 3.0f ? splat(1) : x * (1.0f / 3) + 0.5f);
  }
};

// SiLU is x times the logistic function of x. GELU's (1 + tanh u) / 2 is that function of 2u.
struct SigmoidGate {
  static constexpr float kTwiceRootOfTwoOverPi = 1.59576912f, kCubic = 0.044715f;
  bool silu;

  [[gnu::always_inline]] Vector gate(Vector x) const {
    return silu ? x : kTwiceRootOfTwoOverPi * x * (1.0f + kCubic * x * x);
  }
  [[gnu::always_inline]] Vector operator()(Vector x) const {
    return x / (1.0f + exponential(-gate(x)));
  }
  [[gnu::always_inline]] Vector back(Vector cotangent, Vector x) const {
    x = within_the_bend(x);
    const Vector odds = exponential(-gate(x)), open = 1.0f / (1.0f + odds);
    // 1 - open, without cancelling. Infinite odds make the product NaN, and the answer one.
    const Vector product = odds * open, shut = product < 1.0f ? product : splat(1);
    const Vector rise = silu ? x : kTwiceRootOfTwoOverPi * x * (1.0f + 3 * kCubic * x * x);
    return cotangent * (open * (1.0f + rise * shut));
  }
};

// The others are a call for each vector, which costs little beside their arithmetic.
struct Curve {
  enum class Kind { kElu, kTanh, kSigmoid, kExactGelu };
  Kind kind;
  float slope;

  [[gnu::noinline]] Vector operator()(Vector x) const {
    switch (kind) {
      case Kind::kElu:
        return x > 0.0f ? x : slope * decay_minus_one(x);
      case Kind::kTanh: {
        const Vector fall = decay_minus_one(2.0f * x);
        return with_sign_of(x, fall / (fall + 2.0f));
      }
      case Kind::kSigmoid:
        return logistic(x).value;
      case Kind::kExactGelu:
        break;
    }
    return x * normal_distribution(x);
  }

  [[gnu::noinline]] Vector back(Vector cotangent, Vector x) const {
    switch (kind) {
      case Kind::kElu:
        return x > 0.0f ? cotangent : cotangent * (slope * decay(x));
      case Kind::kTanh:
        return cotangent * (4.0f * logistic(2.0f * x).slope);
      case Kind::kSigmoid:
        return cotangent * logistic(x).slope;
      case Kind::kExactGelu:
        break;
    }
    constexpr float kOneOverRootOfTwoPi = 0.39894228f;
    x = within_the_bend(x);
    return cotangent * (normal_distribution(x) + kOneOverRootOfTwoPi * x * decay(0.5f * x * x));
  }
};

// Whether an activation has arithmetic enough to hide the wait for memory behind.
template <class Activate>
inline constexpr bool kIsLong =
    std::is_same_v<Activate, SigmoidGate> || std::is_same_v<Activate, Curve>;

// Calls body(activate), so that its loops need not ask which activation they have. Activations
// that share a type share one copy of those loops.
JAXCONV_INLINE void with_activation(Nonlinearity activation, auto&& body) {
  Curve curve{Curve::Kind::kElu, activation.slope};
  switch (const Activation kind = activation.kind) {
    case Activation::kNone:
    case Activation::kRelu:
    case Activation::kRelu6:
      return body(Clamp{kind == Activation::kNone ? NAN : 0, kind == Activation::kRelu6 ? 6 : NAN});
    case Activation::kLeakyRelu:
    case Activation::kHardSwish:
      return body(Ramp{.leaky = kind == Activation::kLeakyRelu, .slope = activation.slope});
    case Activation::kSilu:
    case Activation::kGelu:
      return body(SigmoidGate{.silu = kind == Activation::kSilu});
    case Activation::kElu:
      break;
    case Activation::kTanh:
      curve.kind = Curve::Kind::kTanh;
      break;
    case Activation::kSigmoid:
      curve.kind = Curve::Kind::kSigmoid;
      break;
    case Activation::kExactGelu:
      curve.kind = Curve::Kind::kExactGelu;
      break;
  }
  body(curve);
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
