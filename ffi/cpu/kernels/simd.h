// Vectors of floats, on the compiler's vector extensions. Intrinsics appear only where compilers
// miss the instruction, and always beside a portable form.
#pragma once

#include "cpu/kernels/target.h"

namespace jaxconv::cpu::JAXCONV_ISA {

inline constexpr int kLanes = JAXCONV_LANES;

// Whether some processors of this variant have multiply_add_pairs as an instruction.
inline constexpr bool kHasPairs = kLanes == 16;

using Vector [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Bits [[gnu::vector_size(4 * kLanes)]] = uint32_t;

template <class V>
JAXCONV_INLINE V load_as(const void* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

JAXCONV_INLINE Vector load(const float* from) { return load_as<Vector>(from); }

JAXCONV_INLINE void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

JAXCONV_INLINE void add_to(float* sums, Vector more) { store(sums, load(sums) + more); }

// Moves the bits unchanged: they may be a pair of bfloat16.
JAXCONV_INLINE Vector broadcast(const float* from) {
#ifdef JAXCONV_INTRINSIC
  return JAXCONV_INTRINSIC(set1_ps)(load_as<float>(from));
#else
  return Vector(Bits{} + load_as<uint32_t>(from));
#endif
}

JAXCONV_INLINE Vector splat(float value) { return broadcast(&value); }

JAXCONV_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
#ifdef JAXCONV_INTRINSIC
  return JAXCONV_INTRINSIC(fmadd_ps)(a, b, sum);
#else
  return a * b + sum;
#endif
}

// sum += a * b. GCC would shuffle the sums of an unrolled loop, and with 16 registers spill some.
JAXCONV_INLINE void accumulate(Vector& sum, Vector a, Vector b) {
#ifdef JAXCONV_INTRINSIC
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = multiply_add(a, b, sum);
#endif
}

// Each lane of a and b holds two bfloat16, and both products go into the sum. The instruction
// always flushes subnormals, as XLA has the processor do for all arithmetic.
JAXCONV_INLINE Vector multiply_add_pairs(Vector a, Vector b, Vector sum) {
#if defined(JAXCONV_INTRINSIC) && JAXCONV_LANES == 16
  // Not the intrinsic, which would let the compiler use the extension anywhere in this variant.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  sum = multiply_add(Vector(Bits(a) & 0xffff0000), Vector(Bits(b) & 0xffff0000), sum);
  return multiply_add(Vector(Bits(a) << 16), Vector(Bits(b) << 16), sum);
#endif
}

// Keeps the compiler from loading a vector again for each of its uses.
JAXCONV_INLINE Vector in_register(Vector vector) {
#ifdef JAXCONV_INTRINSIC
  asm("" : "+v"(vector));
#endif
  return vector;
}

// This way round, the comparison passes NaN on.
template <class T>
JAXCONV_INLINE T at_least(T value, T floor) {
  return value < floor ? floor : value;
}

template <class T>
JAXCONV_INLINE T at_most(T value, T ceiling) {
  return value > ceiling ? ceiling : value;
}

#ifdef JAXCONV_INTRINSIC
JAXCONV_INLINE Vector at_least(Vector value, Vector floor) {
  return JAXCONV_INTRINSIC(max_ps)(floor, value);
}
JAXCONV_INLINE Vector at_most(Vector value, Vector ceiling) {
  return JAXCONV_INTRINSIC(min_ps)(ceiling, value);
}
#endif

JAXCONV_INLINE Vector magnitude(Vector vector) { return Vector(Bits(vector) & 0x7fffffff); }

JAXCONV_INLINE Vector with_sign_of(Vector sign, Vector vector) {
  return Vector(Bits(magnitude(vector)) | (Bits(sign) & 0x80000000));
}

JAXCONV_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(kNumbers);
}

// Zeroes all lanes from `count` on, whatever they hold.
JAXCONV_INLINE Vector keep_first(Vector vector, int count) {
  return Vector(Ints(vector) & (lane_numbers() < count));
}

// Lane i of the result is lane indices[i] of the vector.
JAXCONV_INLINE Vector permute(Vector vector, Ints indices) {
#if defined(JAXCONV_INTRINSIC) && JAXCONV_LANES == 8
  return _mm256_permutevar8x32_ps(vector, __m256i(indices));
#elif !defined(__clang__)
  return __builtin_shuffle(vector, indices);
#else
  return __builtin_shufflevector(vector, indices);
#endif
}

// Fixed shuffles, as the lane of a and then b that goes to lane i.

// In each four lanes, takes turns between a and b, kRun lanes at a time, from their low or high
// half.
template <int kRun, int kHalf>
struct Interleave {
  static constexpr int lane(int i) {
    return i / kRun % 2 * kLanes + i / 4 * 4 + kHalf * 2 + i % 4 / (2 * kRun) + i % kRun;
  }
};

// Takes turns between a and b, with their even or their odd runs of kRun lanes.
template <int kRun, int kOdd>
struct Alternate {
  static constexpr int lane(int i) { return i / kRun % 2 * (kLanes - kRun) + i + kOdd * kRun; }
};

struct SwapNeighbours {
  static constexpr int lane(int i) { return i ^ 1; }
};

template <class Pattern, int... kLane>
JAXCONV_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, Pattern::lane(kLane)...);
}

template <class Pattern>
JAXCONV_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int kRun = kLanes / 2>
JAXCONV_INLINE float sum_of_lanes(Vector vector) {
  vector += shuffle<Alternate<kRun, 1>>(vector, vector);
  if constexpr (kRun > 1) return sum_of_lanes<kRun / 2>(vector);
  return vector[0];
}

// Transposes each square of 4 by 4, then swaps squares of twice the size until one is left.
template <int kRun = 2>
JAXCONV_INLINE void transpose(Vector (&rows)[kLanes]) {
  if constexpr (kRun == 2) {
    JAXCONV_UNROLL
    for (int i = 0; i < kLanes; i += 4) {
      const Vector low01 = shuffle<Interleave<1, 0>>(rows[i], rows[i + 1]);
      const Vector high01 = shuffle<Interleave<1, 1>>(rows[i], rows[i + 1]);
      const Vector low23 = shuffle<Interleave<1, 0>>(rows[i + 2], rows[i + 3]);
      const Vector high23 = shuffle<Interleave<1, 1>>(rows[i + 2], rows[i + 3]);
      rows[i] = shuffle<Interleave<2, 0>>(low01, low23);
      rows[i + 1] = shuffle<Interleave<2, 1>>(low01, low23);
      rows[i + 2] = shuffle<Interleave<2, 0>>(high01, high23);
      rows[i + 3] = shuffle<Interleave<2, 1>>(high01, high23);
    }
  } else {
    JAXCONV_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & kRun) continue;
      const Vector a = rows[i], b = rows[i + kRun];
      rows[i] = shuffle<Alternate<kRun, 0>>(a, b);
      rows[i + kRun] = shuffle<Alternate<kRun, 1>>(a, b);
    }
  }
  if constexpr (2 * kRun < kLanes) transpose<2 * kRun>(rows);
}

// Calls body.template operator()<n>() for a run-time n from 1 to kMost.
template <int kMost>
JAXCONV_INLINE void with_constant(int64_t n, auto&& body) {
  if constexpr (kMost > 1) {
    if (n < kMost) return with_constant<kMost - 1>(n, body);
  }
  body.template operator()<kMost>();
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
