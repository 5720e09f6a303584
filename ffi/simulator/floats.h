// Binary floating-point formats, by way of double, which holds all their values exactly.
#pragma once

#include <cstdint>

namespace jaxconv::simulator {

enum class Rounding { kNearestEven, kTowardZero, kDown, kUp, kNearestAway };

struct FloatFormat {
  int exponent_bits = 0, fraction_bits = 0;
  bool has_infinity = true;  // Or the top exponent has numbers too, and one NaN.

  constexpr int bits() const { return 1 + exponent_bits + fraction_bits; }
  constexpr int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  bool operator==(const FloatFormat&) const = default;

  // Bits above the format's are ignored.
  double decode(uint64_t bits) const;
  uint64_t encode(double value, Rounding rounding = Rounding::kNearestEven) const;
  // Subnormal values become zero.
  double flush(double value) const;
  double largest() const { return decode(past_largest() - 1); }

 private:
  constexpr uint64_t past_largest() const {
    return (1ull << (bits() - 1)) - (has_infinity ? 1ull << fraction_bits : 1);
  }
};

inline constexpr FloatFormat kF16{5, 10}, kBf16{8, 7}, kTf32{8, 10}, kF32{8, 23}, kF64{11, 52};
inline constexpr FloatFormat kE4m3{4, 3, false}, kE5m2{5, 2};

// tf32 occupies the top of a word.
inline constexpr int kTf32Shift = kF32.fraction_bits - kTf32.fraction_bits;

}  // namespace jaxconv::simulator

// The hot loops get a second build, for processors with AVX2 and FMA.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define JAXCONV_VECTORISED [[gnu::target_clones("arch=x86-64-v3", "default")]]
#else
#define JAXCONV_VECTORISED
#endif
