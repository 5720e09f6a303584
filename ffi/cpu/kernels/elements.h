// Tensors of any element type, read and written as vectors of floats.
#pragma once

#include "cpu/kernels/simd.h"

namespace jaxconv::cpu::JAXCONV_ISA {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

using Halves [[gnu::vector_size(2 * kLanes)]] = uint16_t;
// The same, as intrinsics take it.
using RawHalves [[gnu::vector_size(2 * kLanes)]] = long long;

JAXCONV_INLINE Bits load_halves(const void* from) {
#ifdef JAXCONV_INTRINSIC
  return Bits(JAXCONV_INTRINSIC(cvtepu16_epi32)(load_as<RawHalves>(from)));
#else
  return __builtin_convertvector(load_as<Halves>(from), Bits);
#endif
}

JAXCONV_INLINE void store_halves(void* to, Bits bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

// For rows too short to be worth a call of memcpy.
JAXCONV_INLINE void copy_halves(uint16_t* to, const uint16_t* from, int64_t count) {
#if defined(JAXCONV_INTRINSIC) && JAXCONV_LANES == 16
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const __mmask32 some = (uint64_t{1} << std::min<int64_t>(count - i, 2 * kLanes)) - 1;
    _mm512_mask_storeu_epi16(to + i, some, _mm512_maskz_loadu_epi16(some, from + i));
  }
#else
  std::memcpy(to, from, count * sizeof *to);
#endif
}

JAXCONV_INLINE Vector load(const Bfloat16* from) { return Vector(load_halves(from) << 16); }

// Rounds to the nearest, and ties to even.
JAXCONV_INLINE void store(Bfloat16* to, Vector vector) {
  // Rounding could carry a NaN into the sign, so it is replaced first.
  const Bits bits = Bits(vector == vector ? vector : splat(NAN));
  store_halves(to, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// The portable float16 conversions form no float32 subnormal, which XLA would have flushed.
inline constexpr int32_t kExponentGap = (127 - 15) << 23;

JAXCONV_INLINE Vector load(const Float16* from) {
#ifdef JAXCONV_INTRINSIC
  return JAXCONV_INTRINSIC(cvtph_ps)(load_as<RawHalves>(from));
#else
  const Bits bits = load_halves(from);
  const Ints magnitude = Ints(bits & 0x7fff);
  const Ints normal = (magnitude << 13) + kExponentGap + ((magnitude >= 0x7c00) & kExponentGap);
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Vector) * 0x1p-24f);
  return Vector(Bits(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

JAXCONV_INLINE void store(Float16* to, Vector vector) {
#ifdef JAXCONV_INTRINSIC
  const RawHalves halves = JAXCONV_INTRINSIC(cvtps_ph)(vector, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &halves, sizeof halves);
#else
  const Bits bits = Bits(vector) & 0x7fffffff;
  const Vector magnitude = Vector(bits);
  const Bits normal = (bits - kExponentGap + 0xfff + (bits >> 13 & 1)) >> 13;
  // The last place of a float32 near one half is that of a float16 subnormal.
  const Bits subnormal = Bits(magnitude + 0.5f) - Bits(splat(0.5f));
  const Bits beyond = magnitude == magnitude ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits half = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : beyond;
  store_halves(to, half | (Bits(vector) >> 16 & 0x8000));
#endif
}

// Stores the first `count` lanes, `stride` elements apart.
template <class T>
JAXCONV_INLINE void store_some(T* to, Vector vector, int count, int64_t stride = 1) {
  T elements[kLanes];
  store(elements, vector);
  JAXCONV_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i == count) break;
    to[i * stride] = elements[i];
  }
}

// The lanes of a vector that a row has, if it has `count` elements left. It touches no others.
class SomeLanes {
 public:
  [[gnu::always_inline]] explicit SomeLanes(int64_t count) : count_(count) {}

  // The other lanes are zero.
  template <class T>
  [[gnu::always_inline]] Vector load(const T* from) const {
    if (count_ >= kLanes) [[likely]] {
      return JAXCONV_ISA::load(from);
    }
    return load_first(from, count_);
  }

  template <class T>
  [[gnu::always_inline]] void store(T* to, Vector vector) const {
    if (count_ >= kLanes) [[likely]] {
      return JAXCONV_ISA::store(to, vector);
    }
    store_first(to, vector, count_);
  }

  [[gnu::always_inline]] Vector keep(Vector vector) const {
    return count_ >= kLanes ? vector : keep_first(vector, count_);
  }

 private:
#if defined(JAXCONV_INTRINSIC) && JAXCONV_LANES == 16
  template <class T>
  [[gnu::always_inline]] static Vector load_first(const T* from, int count) {
    if constexpr (sizeof(T) == sizeof(float)) return _mm512_maskz_loadu_ps((1 << count) - 1, from);
    const __m256i halves = _mm256_maskz_loadu_epi16((1 << count) - 1, from);
    return JAXCONV_ISA::load(reinterpret_cast<const T*>(&halves));
  }

  template <class T>
  [[gnu::always_inline]] static void store_first(T* to, Vector vector, int count) {
    if constexpr (sizeof(T) == sizeof(float))
      return _mm512_mask_storeu_ps(to, (1 << count) - 1, vector);
    T elements[kLanes];
    JAXCONV_ISA::store(elements, vector);
    _mm256_mask_storeu_epi16(to, (1 << count) - 1, load_as<__m256i>(elements));
  }
#else
  template <class T>
  [[gnu::noinline]] static Vector load_first(const T* from, int count) {
    T elements[kLanes] = {};
    JAXCONV_UNROLL
    for (int i = 0; i < kLanes - 1; ++i) {
      if (i == count) break;
      elements[i] = from[i];
    }
    return JAXCONV_ISA::load(elements);
  }

  template <class T>
  [[gnu::noinline]] static void store_first(T* to, Vector vector, int count) {
    store_some(to, vector, count);
  }
#endif

  int64_t count_;
};

// Calls body.template operator()<T>() with the element type, which must be a float.
JAXCONV_INLINE void with_type(Dtype dtype, auto&& body) {
  switch (dtype) {
    case Dtype::kBfloat16:
      return body.template operator()<Bfloat16>();
    case Dtype::kFloat16:
      return body.template operator()<Float16>();
    case Dtype::kFloat32:
      return body.template operator()<float>();
    case Dtype::kInt8:
    case Dtype::kFloat8E4M3Fn:
    case Dtype::kFloat8E5M2:
    case Dtype::kInt32:
      __builtin_unreachable();
  }
}

// A tensor that is only read.
struct Source {
  const void* data;
  Dtype dtype;
  int64_t size;

  // A whole vector. Lanes past what the caller wants hold other elements or, at the end of the
  // tensor, zeros; the caller must discard or mask them.
  template <class T>
  [[gnu::always_inline]] Vector read(int64_t offset) const {
    if (offset + kLanes <= size) [[likely]] {
      return load(static_cast<const T*>(data) + offset);
    }
    return read_at_end<T>(offset);
  }

  template <class T>
  [[gnu::noinline]] Vector read_at_end(int64_t offset) const {
    return read_some<T>(offset, std::clamp<int64_t>(size - offset, 0, kLanes), 1);
  }

  template <class T>
  [[gnu::noinline]] Vector read_some(int64_t offset, int count, int64_t stride) const {
    T elements[kLanes] = {};
    for (int i = 0; i < std::min(count, kLanes); ++i) {
      elements[i] = load_as<T>(static_cast<const T*>(data) + offset + i * stride);
    }
    return load(elements);
  }

  // Bfloat16 elements, taken two at a time as the bits of one float.
  Source as_pairs() const { return {data, Dtype::kFloat32, size / 2}; }
};

// Some channels of a row of values, which repeats. It may write a vector more.
inline void read_repeating(const Source& values, Range channels, float* to) {
  with_type(values.dtype, [&]<class T>() {
    for (int64_t i = 0; i < channels.size();) {
      const int64_t first = (channels.begin + i) % values.size;
      store(to + i, values.read<T>(first));
      i += std::min<int64_t>(kLanes, values.size - first);
    }
  });
}

// Where a macrokernel finds a patch: channel c of a pixel lies c - first_channel after its offset.
struct Loaded {
  Source source;
  int64_t first_channel = 0;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
