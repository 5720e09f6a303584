// The warpgroup matrix instruction: sums[64 x N] += A[64 x K] * B[K x N], asynchronously, with
// B in shared memory and K always 32 bytes.
#pragma once

#include "core/types.h"

namespace jaxconv::cuda::ptx {

// A swizzled operand. `leading` is the distance between blocks that are `swizzle` bytes wide along
// M or N, and counts only if that axis is the contiguous one. `stride` is the distance between
// groups of 8 rows.
__device__ inline uint64_t matrix_descriptor(uint32_t address, int swizzle, uint32_t leading,
                                             uint32_t stride) {
  // The mask also drops the cluster rank from the address.
  auto field = [](uint32_t bytes) { return uint64_t((bytes & 0x3ffff) >> 4); };
  const uint64_t mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
  return field(address) | field(leading) << 16 | field(stride) << 32 | mode << 62;
}

// The descriptor of the operand that starts `bytes` later.
__device__ inline uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & 0xffffffff00000000) | (uint32_t(descriptor) + (bytes >> 4));
}

// Orders earlier uses of the registers before the next wgmma.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The parts of the instruction that depend on the operands. Only 16-bit ones can have M or N
// contiguous.
template <Dtype kDtype, bool kMContiguous, bool kNContiguous>
struct WgmmaText;

template <>
struct WgmmaText<Dtype::kFloat32, false, false> {
  static constexpr char kTypes[] = "k8.f32.tf32.tf32";
  static constexpr char kMajors[] = "";
};

template <bool kMContiguous, bool kNContiguous>
struct WgmmaText<Dtype::kBfloat16, kMContiguous, kNContiguous> {
  static constexpr char kTypes[] = "k16.f32.bf16.bf16";
  static constexpr char kMajors[] = {',', '0' + kMContiguous, ',', '0' + kNContiguous, 0};
};

template <bool kMContiguous, bool kNContiguous>
struct WgmmaText<Dtype::kFloat16, kMContiguous, kNContiguous>
    : WgmmaText<Dtype::kBfloat16, kMContiguous, kNContiguous> {
  static constexpr char kTypes[] = "k16.f32.f16.f16";
};

// An asm statement must name each register. Sums are %0 onwards; the rest follow them.
// clang-format off
#define JAXCONV_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define JAXCONV_NAMES_48 JAXCONV_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define JAXCONV_NAMES_64 JAXCONV_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define JAXCONV_NAMES_96 JAXCONV_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define JAXCONV_NAMES_128 JAXCONV_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define JAXCONV_NAMES_160 JAXCONV_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define JAXCONV_NAMES_192 JAXCONV_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define JAXCONV_NAMES_224 JAXCONV_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define JAXCONV_NAMES_256 JAXCONV_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define JAXCONV_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define JAXCONV_SIXTEEN(i) JAXCONV_FOUR(i), JAXCONV_FOUR(i + 4), JAXCONV_FOUR(i + 8), JAXCONV_FOUR(i + 12)
#define JAXCONV_SUMS_32 JAXCONV_SIXTEEN(0)
#define JAXCONV_SUMS_48 JAXCONV_SUMS_32, JAXCONV_FOUR(16), JAXCONV_FOUR(20)
#define JAXCONV_SUMS_64 JAXCONV_SUMS_32, JAXCONV_SIXTEEN(16)
#define JAXCONV_SUMS_96 JAXCONV_SUMS_64, JAXCONV_SIXTEEN(32)
#define JAXCONV_SUMS_128 JAXCONV_SUMS_96, JAXCONV_SIXTEEN(48)
#define JAXCONV_SUMS_160 JAXCONV_SUMS_128, JAXCONV_SIXTEEN(64)
#define JAXCONV_SUMS_192 JAXCONV_SUMS_160, JAXCONV_SIXTEEN(80)
#define JAXCONV_SUMS_224 JAXCONV_SUMS_192, JAXCONV_SIXTEEN(96)
#define JAXCONV_SUMS_256 JAXCONV_SUMS_224, JAXCONV_SIXTEEN(112)

#define JAXCONV_WGMMA(n, a_name, b_name, types_name, majors_name)                   \
  template <class Text>                                                             \
  __device__ inline void wgmma(float (&sums)[n / 2], uint64_t a, uint64_t b) {      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types_name                  \
                 " {" JAXCONV_NAMES_##n "}, " a_name ", " b_name ", 1, 1, 1" majors_name ";" \
                 : JAXCONV_SUMS_##n                                                 \
                 : "l"(a), "l"(b), "C"(Text::kTypes), "C"(Text::kMajors));          \
  }

// With A in registers: rows lane / 4 and that + 8, at k = lane % 4 and then at that + 4.
#define JAXCONV_WGMMA_TF32(n, a_names, b_name)                                      \
  __device__ inline void wgmma_tf32(float (&sums)[n / 2], const float (&a)[4], uint64_t b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32"          \
                 " {" JAXCONV_NAMES_##n "}, {" a_names "}, " b_name ", 1, 1, 1;"    \
                 : JAXCONV_SUMS_##n                                                 \
                 : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])),          \
                   "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])), "l"(b)); \
  }
// clang-format on

JAXCONV_WGMMA(32, "%16", "%17", "%18", "%19")
JAXCONV_WGMMA(48, "%24", "%25", "%26", "%27")
JAXCONV_WGMMA(64, "%32", "%33", "%34", "%35")
JAXCONV_WGMMA(96, "%48", "%49", "%50", "%51")
JAXCONV_WGMMA(128, "%64", "%65", "%66", "%67")
JAXCONV_WGMMA(160, "%80", "%81", "%82", "%83")
JAXCONV_WGMMA(192, "%96", "%97", "%98", "%99")
JAXCONV_WGMMA(224, "%112", "%113", "%114", "%115")
JAXCONV_WGMMA(256, "%128", "%129", "%130", "%131")

JAXCONV_WGMMA_TF32(64, "%32,%33,%34,%35", "%36")
JAXCONV_WGMMA_TF32(96, "%48,%49,%50,%51", "%52")
JAXCONV_WGMMA_TF32(128, "%64,%65,%66,%67", "%68")

}  // namespace jaxconv::cuda::ptx
