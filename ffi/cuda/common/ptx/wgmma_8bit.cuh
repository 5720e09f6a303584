// wgmma on 8-bit operands. K is 32 elements, and is the contiguous axis of both.
#pragma once

#include "cuda/common/ptx/wgmma.cuh"

namespace jaxconv::cuda::ptx {

template <Dtype kDtype>
struct Fp8Text;

template <>
struct Fp8Text<Dtype::kFloat8E4M3Fn> {
  static constexpr char kTypes[] = "e4m3.e4m3";
};

template <>
struct Fp8Text<Dtype::kFloat8E5M2> {
  static constexpr char kTypes[] = "e5m2.e5m2";
};

// sums = A * B + (kAdds ? sums : 0). Terms and sums keep just 13 bits of fraction.
template <Dtype kDtype, bool kAdds>
__device__ inline void wgmma_fp8(float (&sums)[64], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.%66 {" JAXCONV_NAMES_128
               "}, %64, %65, %67, 1, 1;"
               : JAXCONV_SUMS_128
               : "l"(a), "l"(b), "C"(Fp8Text<kDtype>::kTypes), "n"(int(kAdds)));
}

// The int32 sums wrap. They need the same lists of registers, with another constraint.
// clang-format off
#pragma push_macro("JAXCONV_FOUR")
#undef JAXCONV_FOUR
#define JAXCONV_FOUR(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define JAXCONV_WGMMA_INT8(n, a_name, b_name)                                           \
  __device__ inline void wgmma_int8(uint32_t (&sums)[n / 2], uint64_t a, uint64_t b) {  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8"                 \
                 " {" JAXCONV_NAMES_##n "}, " a_name ", " b_name ", 1;"                 \
                 : JAXCONV_SUMS_##n : "l"(a), "l"(b));                                  \
  }

JAXCONV_WGMMA_INT8(64, "%32", "%33")
JAXCONV_WGMMA_INT8(128, "%64", "%65")
JAXCONV_WGMMA_INT8(256, "%128", "%129")
#pragma pop_macro("JAXCONV_FOUR")
// clang-format on

}  // namespace jaxconv::cuda::ptx
