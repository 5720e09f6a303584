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
// Of fp8's terms and sums on Hopper, as Microsoft's MMA-Sim has it. No probe has confirmed it yet.
constexpr int kFp8FractionBits = 13;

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
    } else if (format.bits() == 8) {
      for (uint32_t& one : panel.values[k])
        one = std::bit_cast<uint32_t>(float(format.decode(one)));
    } else {
      bits = format == kBf16 ? bits << 16 : bits >> kTf32Shift << kTf32Shift;
    }
    bits ^= sign;
    exponents_of(bits, format.min_exponent(), *(Integers*)panel.exponents[k]);
  }
}

JAXCONV_VECTORISED void add_integers(const Panel& a, const Panel& b, int depth,
                                     Floats (&sums)[kPanelWidth]) {
  for (int row = 0; row < kPanelWidth; ++row) {
    Words total = Words(sums[row]);
    for (int k = 0; k < depth; ++k) total += a.values[k][row] * *(const Words*)b.values[k];
    sums[row] = Floats(total);
  }
}

void shorten(Floats (&sums)[kPanelWidth], int fraction_bits) {
  const int dropped = kF32.fraction_bits - fraction_bits;
  for (Floats& row : sums) row = row == row ? Floats(Words(row) >> dropped << dropped) : row;
}

}  // namespace

TensorCore::TensorCore(int architecture, Type type, int depth)
    : type(type),
      depth(depth),
      block_(std::min(depth, chip_of(architecture).summed_bytes / type.bytes())),
      fraction_bits_(type.bits == 8 ? kFp8FractionBits : chip_of(architecture).fraction_bits) {}

bool TensorCore::takes(Type a, Type b, Type sums) {
  if (a.kind != b.kind || a.bits != b.bits || a.format != b.format || a.count > 1) return false;
  if (a.kind == Type::kSigned) return a.bits == 8 && sums.kind == a.kind && sums.bits == 32;
  return a.kind == Type::kFloat && a.format.bits() < 32 && sums.format == kF32;
}

void TensorCore::prepare(Panel& panel, bool negate) const {
  if (type.kind == Type::kFloat) return widen(panel, depth, type.format, uint32_t(negate) << 31);
  for (auto& values : std::span(panel.values, depth)) {
    for (uint32_t& value : values) value = int8_t(value);
  }
}

void TensorCore::unpack(const Row& fragment, int half, Panel& panel) const {
  const int in_word = 32 / type.bits;
  const uint32_t mask = ~0u >> (32 - type.bits);
  for (int quad = 0; quad < 4; ++quad) {
    for (int i = 0; i < in_word; ++i) {
      auto& values = panel.values[(4 * half + quad) * in_word + i];
      for (int row = 0; row < kPanelWidth; ++row) {
        values[row] = fragment[4 * row + quad] >> i * type.bits & mask;
      }
    }
  }
}

void TensorCore::multiply_add(const Panel& a, const Panel& b, Row& even, Row& odd) const {
  alignas(32) Floats sums[kPanelWidth];
  uint32_t pairs[kLanes][2];
  for (int lane = 0; lane < kLanes; ++lane) pairs[lane][0] = even[lane], pairs[lane][1] = odd[lane];
  std::memcpy(sums, pairs, sizeof sums);
  if (type.kind == Type::kFloat) {
    for (int k = 0; k < depth; k += block_) add_block(a, b, k, k + block_, fraction_bits_, sums);
    if (fraction_bits_ < kF32.fraction_bits) shorten(sums, fraction_bits_);
  } else {
    add_integers(a, b, depth, sums);
  }
  std::memcpy(pairs, sums, sizeof sums);
  for (int lane = 0; lane < kLanes; ++lane) even[lane] = pairs[lane][0];
  for (int lane = 0; lane < kLanes; ++lane) odd[lane] = pairs[lane][1];
}

}  // namespace jaxconv::simulator
