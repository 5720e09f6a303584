#include "simulator/tensor_core.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace jaxconv::simulator {
namespace {

using Floats = float __attribute__((vector_size(32), may_alias));
using Integers = int32_t __attribute__((vector_size(32), may_alias));
using Words = uint32_t __attribute__((vector_size(32), may_alias));

// Zeros take no part in the alignment, and an infinity or NaN outweighs any zero.
constexpr int kZeroExponent = -1000, kSpecialExponent = 10000;
// Between these, every term that counts is a normal float32 all the way.
constexpr int kLowestPlain = -90, kHighestPlain = 100;

// Vectors go by reference, because the two builds would pass them in different registers.
[[gnu::always_inline]] inline void exponents_of(const Words& bits, int lowest, Integers& result) {
  const Integers field = Integers(bits >> 23 & 255);
  result = field - 127 > lowest ? field - 127 : lowest;
  result = field == 255 ? kSpecialExponent : result;
  result = bits << 1 == 0 ? kZeroExponent : result;
}

// One element, for any values at all.
float add_block_slowly(const Panel& a, int row, const Panel& b, int column, int begin, int end,
                       float sum, int exponent, int fraction_bits) {
  const bool special = exponent > kSpecialExponent / 2;
  const double scale = special ? 1 : std::ldexp(1.0, fraction_bits - exponent);
  auto aligned = [&](double term) { return special ? term : std::trunc(term * scale); };
  double total = aligned(sum);
  for (int k = begin; k < end; ++k) {
    total += aligned(double(std::bit_cast<float>(a.values[k][row])) *
                     std::bit_cast<float>(b.values[k][column]));
  }
  total /= scale;
  if (std::abs(total) >= 0x1p128) return std::copysign(INFINITY, total);
  if (std::abs(total) < 0x1p-149) return 0;  // Never -0, even if a negative sum underflows.
  return std::bit_cast<float>(uint32_t(kF32.encode(total, Rounding::kTowardZero)));
}

JAXCONV_VECTORISED void add_block(const Panel& a, const Panel& b, int begin, int end,
                                  int fraction_bits, Floats (&sums)[kPanelWidth]) {
  for (int row = 0; row < kPanelWidth; ++row) {
    const Floats before = sums[row];
    Integers top;
    exponents_of(Words(before), kF32.min_exponent(), top);
#pragma GCC unroll 4
    for (int k = begin; k < end; ++k) {
      const Integers exponent = a.exponents[k][row] + *(const Integers*)b.exponents[k];
      top = exponent > top ? exponent : top;
    }
    const Integers plain = (top >= kLowestPlain) & (top <= kHighestPlain);
    const Integers shift = plain ? fraction_bits - top : 0;
    const Floats scale = Floats((127 + shift) << 23), inverse = Floats((127 - shift) << 23);

    // The products alone just fit in 32 bits.
    Words products{};
#pragma GCC unroll 4
    for (int k = begin; k < end; ++k) {
      const Floats product = std::bit_cast<float>(a.values[k][row]) * *(const Floats*)b.values[k];
      products += Words(__builtin_convertvector(product * scale, Integers));
    }
    const Integers first = Integers(products);
    const Integers second = __builtin_convertvector(before * scale, Integers);
    const Integers total = Integers(products + Words(second));
    const Integers overflows = ((first ^ total) & (second ^ total)) < 0;

    // Rounds to nearest, then steps back wherever that went away from zero.
    const Integers magnitude = total < 0 ? Integers(-Words(total)) : total;
    const Floats nearest = __builtin_convertvector(magnitude, Floats);
    const Integers went_up = Words(__builtin_convertvector(nearest, Integers)) > Words(magnitude);
    const Floats truncated = Floats((Integers(nearest) + went_up) | (total & INT32_MIN));
    sums[row] = truncated * inverse;

    const Integers all_zero = top < kZeroExponent / 2;
    const Integers hard = ~all_zero & (~plain | overflows | (Words(magnitude) >= 0x7fffff80u));
    uint64_t any[4];
    std::memcpy(any, &hard, sizeof any);
    if (!(any[0] | any[1] | any[2] | any[3])) continue;
    for (int column = 0; column < kPanelWidth; ++column) {
      if (!hard[column]) continue;
      sums[row][column] = add_block_slowly(a, row, b, column, begin, end, before[column],
                                           top[column], fraction_bits);
    }
  }
}

JAXCONV_VECTORISED void widen(Panel& panel, int depth, FloatFormat format, uint32_t sign) {
  for (int k = 0; k < depth; ++k) {
    Words& bits = *(Words*)panel.values[k];
    if (format == kF16) {
      // Exact for subnormals too, and no float32 subnormal arises, which would be slow.
      const Words field = bits >> 10 & 31, fraction = bits & 1023;
      const Words subnormal = Words(__builtin_convertvector(Integers(fraction), Floats) * 0x1p-24f);
      const Words normal = (field == 31 ? 255 : field + 112) << 23 | fraction << 13;
      bits = (field == 0 ? subnormal : normal) | (bits >> 15) << 31;
    } else {
      bits = format == kBf16 ? bits << 16 : bits >> kTf32Shift << kTf32Shift;
    }
    bits ^= sign;
    exponents_of(bits, format.min_exponent(), *(Integers*)panel.exponents[k]);
  }
}

}  // namespace

TensorCore::TensorCore(int architecture, FloatFormat format, int depth)
    : format(format),
      depth(depth),
      block_(std::min(depth, chip_of(architecture).summed_bytes / (format == kTf32 ? 4 : 2))),
      fraction_bits_(chip_of(architecture).fraction_bits) {}

void TensorCore::prepare(Panel& panel, bool negate) const {
  widen(panel, depth, format, uint32_t(negate) << 31);
}

void TensorCore::unpack(const Row& fragment, int half, Panel& panel) const {
  for (int quad = 0; quad < 4; ++quad) {
    const int word = 4 * half + quad;
    for (int row = 0; row < kPanelWidth; ++row) {
      const uint32_t bits = fragment[4 * row + quad];
      if (format == kTf32) {
        panel.values[word][row] = bits;
      } else {
        panel.values[2 * word][row] = bits & 0xffff;
        panel.values[2 * word + 1][row] = bits >> 16;
      }
    }
  }
}

void TensorCore::multiply_add(const Panel& a, const Panel& b, Row& even, Row& odd) const {
  alignas(32) Floats sums[kPanelWidth];
  uint32_t pairs[kLanes][2];
  for (int lane = 0; lane < kLanes; ++lane) pairs[lane][0] = even[lane], pairs[lane][1] = odd[lane];
  std::memcpy(sums, pairs, sizeof sums);
  for (int k = 0; k < depth; k += block_) add_block(a, b, k, k + block_, fraction_bits_, sums);
  std::memcpy(pairs, sums, sizeof sums);
  for (int lane = 0; lane < kLanes; ++lane) even[lane] = pairs[lane][0];
  for (int lane = 0; lane < kLanes; ++lane) odd[lane] = pairs[lane][1];
}

}  // namespace jaxconv::simulator
