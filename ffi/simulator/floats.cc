#include "simulator/floats.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace jaxconv::simulator {
namespace {

double power_of_two(int exponent) { return std::bit_cast<double>(uint64_t(exponent + 1023) << 52); }

}  // namespace

double FloatFormat::decode(uint64_t value) const {
  if (*this == kF64) return std::bit_cast<double>(value);
  if (exponent_bits == kF32.exponent_bits) {
    return std::bit_cast<float>(uint32_t(value << (32 - bits())));
  }
  const int top = (1 << exponent_bits) - 1, exponent = value >> fraction_bits & top;
  const int64_t one = 1 << fraction_bits, fraction = value & (one - 1);
  double magnitude = fraction ? NAN : INFINITY;
  if (exponent != top || (!has_infinity && fraction != one - 1)) {
    const int scale = std::max(exponent, 1) - 1 + min_exponent() - fraction_bits;
    magnitude = (exponent ? one + fraction : fraction) * power_of_two(scale);
  }
  return value >> (bits() - 1) & 1 ? -magnitude : magnitude;
}

uint64_t FloatFormat::encode(double value, Rounding rounding) const {
  const uint64_t source = std::bit_cast<uint64_t>(value);
  if (*this == kF64) return source;
  const uint64_t sign_bit = 1ull << (bits() - 1), infinity = past_largest();
  if (std::isnan(value)) return sign_bit - 1;  // The GPU's canonical NaN.
  const bool negative = source >> 63;
  const uint64_t sign = negative ? sign_bit : 0;
  if (std::isinf(value)) return sign | infinity;
  if (value == 0) return sign;

  const int exponent = int(source >> 52 & 0x7ff) - 1023;
  const int kept_exponent = std::max(exponent, min_exponent());
  const int dropped = std::min(52 - fraction_bits + kept_exponent - exponent, 62);
  const uint64_t significand = (source & ((1ull << 52) - 1)) | 1ull << 52;
  const uint64_t half = 1ull << (dropped - 1);
  uint64_t bias = 0;
  if (rounding == Rounding::kNearestEven) bias = half - 1 + (significand >> dropped & 1);
  if (rounding == Rounding::kNearestAway) bias = half;
  if (rounding == (negative ? Rounding::kDown : Rounding::kUp)) bias = 2 * half - 1;
  // The leading one, and any carry, add themselves to the exponent field.
  const uint64_t magnitude = (uint64_t(kept_exponent - min_exponent()) << fraction_bits) +
                             ((significand + bias) >> dropped);
  return sign | std::min(magnitude, bias ? infinity : infinity - 1);
}

double FloatFormat::flush(double value) const {
  return std::abs(value) < power_of_two(min_exponent()) ? std::copysign(0.0, value) : value;
}

}  // namespace jaxconv::simulator
