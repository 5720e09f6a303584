// Selects the instruction set for the rest of a translation unit.
//
// With -mavx2 on the command line, the compiler would also use AVX2 in its copies of shared inline
// functions such as std::vector's, and the linker might keep those copies for everyone. So every
// header from outside this folder is included here, before a pragma widens what follows, and what
// follows lives in a namespace of the variant's own.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/channel_sums.h"
#include "cpu/halo.h"
#include "cpu/patch.h"
#include "cpu/pixel_blocks.h"
#include "cpu/pixel_list.h"
#include "cpu/plan.h"
#include "cpu/quads.h"
#include "cpu/threads.h"
#include "cpu/tile.h"

#if defined(JAXCONV_VARIANT_AVX512)
#define JAXCONV_ISA avx512
#define JAXCONV_VARIANT avx512_variant
#define JAXCONV_LANES 16
#define JAXCONV_REGISTERS 32
#ifndef JAXCONV_EMULATE_AVX512
#define JAXCONV_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define JAXCONV_INTRINSIC(name) _mm512_##name
#endif

#elif defined(JAXCONV_VARIANT_AVX2)
#define JAXCONV_ISA avx2
#define JAXCONV_VARIANT avx2_variant
#define JAXCONV_LANES 8
#define JAXCONV_REGISTERS 16
#define JAXCONV_FEATURES "avx2,fma,f16c"
#define JAXCONV_INTRINSIC(name) _mm256_##name

#else  // What every processor of the architecture has: SSE2 or NEON.
#define JAXCONV_ISA baseline
#define JAXCONV_VARIANT baseline_variant
#define JAXCONV_LANES 4
#ifdef __aarch64__
#define JAXCONV_REGISTERS 32
#else
#define JAXCONV_REGISTERS 16
#endif
#endif

#define JAXCONV_PRAGMA_TEXT(text) _Pragma(#text)
#define JAXCONV_PRAGMA(text) JAXCONV_PRAGMA_TEXT(text)

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define JAXCONV_UNROLL JAXCONV_PRAGMA(GCC unroll 32)
#define JAXCONV_INLINE [[gnu::always_inline]] inline
#define JAXCONV_INLINED __attribute__((always_inline))  // For a lambda.

#ifdef JAXCONV_FEATURES
// GCC 12 warns of the undefined vectors that its own intrinsics use.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// clang-format off
#if !defined(JAXCONV_FEATURES)
#define JAXCONV_END_TARGET
#elif defined(__clang__)
JAXCONV_PRAGMA(clang attribute push(__attribute__((target(JAXCONV_FEATURES))), apply_to = function))
#define JAXCONV_END_TARGET JAXCONV_PRAGMA(clang attribute pop)
#else
JAXCONV_PRAGMA(GCC push_options)
JAXCONV_PRAGMA(GCC target(JAXCONV_FEATURES))
#define JAXCONV_END_TARGET JAXCONV_PRAGMA(GCC pop_options)
#endif
// clang-format on
