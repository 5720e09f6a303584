// The two forms in which int8 is multiplied, and the way from floats to int8.
#pragma once

#if defined(JAXCONV_VARIANT_BASELINE) && defined(__SSE2__)
#include <emmintrin.h>
#define JAXCONV_WORDS_INTRINSIC(name) _mm_##name
#endif

#include "cpu/int8_layout.h"
#include "cpu/kernels/elements.h"

#ifdef JAXCONV_INTRINSIC
#define JAXCONV_WORDS_INTRINSIC JAXCONV_INTRINSIC
#endif

namespace jaxconv::cpu::JAXCONV_ISA::int8 {

inline constexpr int kVectorBytes = kLanes * kWordBytes;

using Words = Bits;  // Unsigned, so that their sums wrap.
using Bytes [[gnu::vector_size(kVectorBytes)]] = int8_t;
using Shorts [[gnu::vector_size(kVectorBytes)]] = int16_t;
using RawWords [[gnu::vector_size(kVectorBytes)]] = long long;  // As intrinsics take them.

JAXCONV_INLINE void store_words(void* to, Words words) { std::memcpy(to, &words, sizeof words); }

JAXCONV_INLINE Words broadcast_word(const void* from) {
  return Words(broadcast(static_cast<const float*>(from)));
}

JAXCONV_INLINE char* scratch_bytes(Buffer buffer, int64_t bytes) {
  return reinterpret_cast<char*>(scratch(buffer, ceil_div(bytes, kWordBytes)));
}

// Processors zip and narrow within each 16 bytes. This shuffle comes before a zip of kWays vectors,
// so that the results are in order: it deals the kWays parts of a vector to every 16 bytes.
template <int kWays>
struct Deal {
  static constexpr int lane(int i) {
    constexpr int kRun = 4 / kWays;
    return (i % 4 / kRun * (kLanes / 4) + i / 4) * kRun + i % kRun;
  }
};

// The reverse of Deal<4>.
struct Collect {
  static constexpr int lane(int i) { return i % (kLanes / 4) * 4 + i / (kLanes / 4); }
};

template <class Pattern>
JAXCONV_INLINE Words shuffle_words(Words words) {
  return Words(shuffle<Pattern>(Vector(words), Vector(words)));
}

// In each 16 bytes, takes turns between the elements of the low or the high half of a and b.
template <class V, int kHalf, int... kIndex>
JAXCONV_INLINE Words interleave(Words a, Words b, std::integer_sequence<int, kIndex...>) {
  constexpr int kAll = sizeof...(kIndex), kBlock = 16 * kAll / kVectorBytes;
  return Words(__builtin_shufflevector(V(a), V(b),
                                       (kIndex % 2 * kAll + kIndex / kBlock * kBlock +
                                        kHalf * kBlock / 2 + kIndex % kBlock / 2)...));
}

template <class V, int kHalf>
JAXCONV_INLINE Words interleave(Words a, Words b) {
  return interleave<V, kHalf>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(V{}[0])>());
}

// Four terms to a word.
struct InBytes {
  using Element = int8_t;
  static constexpr int kTerms = 4;

#ifdef __aarch64__
  static constexpr uint32_t kOffsets = 0;
#else
  // VNNI and AMX take the input unsigned, so it gets 128 more. So does its padding, whose sums are
  // subtracted anyway.
  static constexpr uint32_t kOffsets = 0x80808080;
#endif

  // Assembly, since an intrinsic would let the compiler use the extension anywhere in this variant.
  [[gnu::always_inline]] static void accumulate(Words& sums, Words input, Words weights) {
#if defined(JAXCONV_INTRINSIC) && JAXCONV_LANES == 16
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(input), "v"(weights));
#elif defined(JAXCONV_INTRINSIC)
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(input), "x"(weights));
#elif defined(__ARM_FEATURE_DOTPROD) && defined(__aarch64__)
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(input), "w"(weights));
#elif defined(__aarch64__)
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums)
        : "w"(input), "w"(weights));
#else
    for (int bit = 0; bit < 32; bit += 8) {
      sums += (input >> bit & 0xff) * Words(Ints(weights << (24 - bit)) >> 24);
    }
#endif
  }

  [[gnu::always_inline]] static Words load_weights(const int8_t* from) {
    return load_as<Words>(from);
  }

  [[gnu::always_inline]] static void store_input(Element* to, Bytes input) {
    store_words(to, Words(input) ^ kOffsets);
  }

  // From a vector of elements for each term, to the words of all those elements.
  [[gnu::always_inline]] static void zip(Words (&rows)[kTerms]) {
    JAXCONV_UNROLL
    for (Words& row : rows) row = shuffle_words<Deal<kTerms>>(row);
    const Words low01 = interleave<Bytes, 0>(rows[0], rows[1]);
    const Words high01 = interleave<Bytes, 1>(rows[0], rows[1]);
    const Words low23 = interleave<Bytes, 0>(rows[2], rows[3]);
    const Words high23 = interleave<Bytes, 1>(rows[2], rows[3]);
    rows[0] = interleave<Shorts, 0>(low01, low23), rows[1] = interleave<Shorts, 1>(low01, low23);
    rows[2] = interleave<Shorts, 0>(high01, high23),
    rows[3] = interleave<Shorts, 1>(high01, high23);
  }
};

// Two terms to a word. AVX2 can multiply bytes too, but that instruction saturates.
struct Widened {
  using Element = int16_t;
  static constexpr int kTerms = 2;

  [[gnu::always_inline]] static void accumulate(Words& sums, Words input, Words weights) {
#ifdef JAXCONV_INTRINSIC
    // GCC would form all the products of an unrolled loop first, and spill them.
    Words products;
    asm volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0"
                 : "+v"(sums), "=&v"(products)
                 : "v"(input), "v"(weights));
#elif defined(JAXCONV_WORDS_INTRINSIC)
    sums += Words(_mm_madd_epi16(RawWords(input), RawWords(weights)));
#else
    sums += Words((Ints(input) >> 16) * (Ints(weights) >> 16));
    sums += Words((Ints(input << 16) >> 16) * (Ints(weights << 16) >> 16));
#endif
  }

  [[gnu::always_inline]] static Words load_weights(const int8_t* from) {
#ifdef JAXCONV_INTRINSIC
    return Words(JAXCONV_INTRINSIC(cvtepi8_epi16)(load_as<RawHalves>(from)));
#else
    using HalfBytes [[gnu::vector_size(kVectorBytes / 2)]] = int8_t;
    return Words(__builtin_convertvector(load_as<HalfBytes>(from), Shorts));
#endif
  }

  [[gnu::always_inline]] static void store_input(Element* to, Bytes input) {
    const Words dealt = shuffle_words<Deal<kTerms>>(Words(input));
    store_words(to, Words(Shorts(interleave<Bytes, 0>(dealt, dealt)) >> 8));
    store_words(to + 2 * kLanes, Words(Shorts(interleave<Bytes, 1>(dealt, dealt)) >> 8));
  }

  [[gnu::always_inline]] static void zip(Words (&rows)[kTerms]) {
    const Words a = shuffle_words<Deal<kTerms>>(rows[0]), b = shuffle_words<Deal<kTerms>>(rows[1]);
    rows[0] = interleave<Shorts, 0>(a, b), rows[1] = interleave<Shorts, 1>(a, b);
  }
};

// Rounds to the nearest and ties to even, saturates, and makes zero of NaN. With fewer than four
// vectors, the bytes after theirs are not defined.
template <int kVectors>
JAXCONV_INLINE Bytes to_int8(const Vector (&values)[kVectors]) {
#ifdef JAXCONV_WORDS_INTRINSIC
  // What is too low for an int32 becomes the lowest, and narrowing saturates.
  RawWords ints[4];
  JAXCONV_UNROLL
  for (int v = 0; v < 4; ++v) {
    const Vector value = values[v % kVectors];
    ints[v] = JAXCONV_WORDS_INTRINSIC(cvtps_epi32)(value == value ? at_most(value, splat(127))
                                                                  : Vector{});
  }
  const RawWords bytes =
      JAXCONV_WORDS_INTRINSIC(packs_epi16)(JAXCONV_WORDS_INTRINSIC(packs_epi32)(ints[0], ints[1]),
                                           JAXCONV_WORDS_INTRINSIC(packs_epi32)(ints[2], ints[3]));
  return Bytes(shuffle_words<Collect>(Words(bytes)));
#else
  using QuarterBytes [[gnu::vector_size(kLanes)]] = uint8_t;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the integer in the low bits.
  QuarterBytes quarters[4] = {};
  JAXCONV_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Vector number = values[v] == values[v] ? values[v] : Vector{};
    const Vector rounded = at_most(at_least(number, splat(-128)), splat(127)) + kRounder;
    quarters[v] = __builtin_convertvector(Bits(rounded), QuarterBytes);
  }
  return load_as<Bytes>(quarters);
#endif
}

JAXCONV_INLINE void store_first_bytes(int8_t* to, Bytes bytes, int64_t count) {
  if (count == kVectorBytes) return store_words(to, Words(bytes));
#if defined(JAXCONV_INTRINSIC) && JAXCONV_LANES == 16
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << count) - 1, RawWords(bytes));
#else
  count == kLanes ? std::memcpy(to, &bytes, kLanes) : std::memcpy(to, &bytes, count);
#endif
}

// A vector of bytes from `offset` on, with zeros past the end of the tensor.
[[gnu::noinline]] inline void copy_at_end(const Source& tensor, int64_t offset,
                                          int8_t (&to)[kVectorBytes]) {
  std::memset(to, 0, kVectorBytes);
  std::memcpy(to, static_cast<const int8_t*>(tensor.data) + offset,
              std::min<int64_t>(tensor.size - offset, kVectorBytes));
}

// Where a whole vector of an int8 tensor may be read from `offset` on: in place, or in `spare`.
JAXCONV_INLINE const int8_t* readable(const Source& tensor, int64_t offset,
                                      int8_t (&spare)[kVectorBytes]) {
  if (offset + kVectorBytes <= tensor.size) [[likely]] {
    return static_cast<const int8_t*>(tensor.data) + offset;
  }
  copy_at_end(tensor, offset, spare);
  return spare;
}

}  // namespace jaxconv::cpu::JAXCONV_ISA::int8
