// Intel's matrix instructions. A register holds up to 16 rows of 64 bytes, and one instruction adds
// the product of two of them, in pairs of bfloat16 or in bytes, to a third. They are written as
// assembly, so that the compiler needs no option for them.
#pragma once

#include "cpu/kernels/simd.h"

namespace jaxconv::cpu::JAXCONV_ISA::amx {

#if defined(JAXCONV_INTRINSIC) && JAXCONV_LANES == 16
inline constexpr bool kIsBuilt = true;
#define JAXCONV_AMX(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool kIsBuilt = false;
#define JAXCONV_AMX(...) __builtin_unreachable()
#endif

struct alignas(64) Shapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

JAXCONV_INLINE void configure([[maybe_unused]] const Shapes& shapes) {
  JAXCONV_AMX("ldtilecfg %0" ::"m"(shapes));
}

// Or the system would save 8 KiB of registers at every switch of this thread.
JAXCONV_INLINE void release() { JAXCONV_AMX("tilerelease"); }

template <int kTo>
JAXCONV_INLINE void zero() {
  JAXCONV_AMX("tilezero %%tmm%c0" ::"i"(kTo));
}

// A pitch counts elements.
template <int kTo, class T>
JAXCONV_INLINE void load([[maybe_unused]] const T* from, [[maybe_unused]] int64_t pitch) {
  JAXCONV_AMX("tileloadd (%0,%1,%c3), %%tmm%c2" ::"r"(from), "r"(pitch), "i"(kTo),
              "i"(sizeof(T)) : "memory");
}

// Of what will not be read again soon, and so should not displace the first cache's lines.
template <int kTo, class T>
JAXCONV_INLINE void stream([[maybe_unused]] const T* from, [[maybe_unused]] int64_t pitch) {
  JAXCONV_AMX("tileloaddt1 (%0,%1,%c3), %%tmm%c2" ::"r"(from), "r"(pitch), "i"(kTo),
              "i"(sizeof(T)) : "memory");
}

template <int kFrom, class T>
JAXCONV_INLINE void store([[maybe_unused]] T* to, [[maybe_unused]] int64_t pitch) {
  JAXCONV_AMX("tilestored %%tmm%c2, (%0,%1,%c3)" ::"r"(to), "r"(pitch), "i"(kFrom),
              "i"(sizeof(T)) : "memory");
}

template <int kSums, int kLeft, int kRight>
JAXCONV_INLINE void multiply_add() {
  JAXCONV_AMX("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

// The left bytes are unsigned, and the right ones signed. The int32 sums wrap.
template <int kSums, int kLeft, int kRight>
JAXCONV_INLINE void multiply_add_bytes() {
  JAXCONV_AMX("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

// Two by two blocks of sums lie in the first four registers, and their operands in these.
enum Register { kTop = 4, kBottom, kLeft, kRight };

// Calls body.template operator()<register, half, vector>() for each block of sums.
template <int kHalves, int kVectors>
JAXCONV_INLINE void for_each_sums(auto body) {
  body.template operator()<0, 0, 0>();
  if constexpr (kVectors > 1) body.template operator()<1, 0, 1>();
  if constexpr (kHalves > 1) body.template operator()<2, 1, 0>();
  if constexpr (kHalves > 1 && kVectors > 1) body.template operator()<3, 1, 1>();
}

#undef JAXCONV_AMX

}  // namespace jaxconv::cpu::JAXCONV_ISA::amx
