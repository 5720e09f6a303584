// A few neighbouring channels, moved by one instruction.
#pragma once

#include "cuda/common/numeric.cuh"
#include "cuda/common/ptx/cp_async.cuh"
#include "cuda/common/tensors.h"

namespace jaxconv::cuda {

// One instruction, where the compiler would reorder the sum into three.
template <class Byte>
__device__ inline Byte* row_address(Byte* first_row, uint32_t row, uint32_t row_bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first_row) : "r"(row), "r"(row_bytes));
  __builtin_assume(__isGlobal(first_row));
  return first_row;
}

__device__ inline const char* address_in(const Source& source, uint32_t row, uint32_t byte) {
  return row_address(source.data + byte, row, source.row_bytes);
}

template <int kWords>
struct alignas(kWords < 4 ? 4 * kWords : 16) Words {
  uint32_t word[kWords];
};

template <int kWords>
__device__ inline Words<kWords> load_words(const char* address) {
  return *reinterpret_cast<const Words<kWords>*>(address);
}

template <Dtype kDtype, int kRun>
__device__ inline void load_vector(float (&values)[kRun], const char* address) {
  const auto words = load_words<kRun * size_of(kDtype) / 4>(address);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if constexpr (kDtype == Dtype::kFloat32) {
      values[i] = __uint_as_float(words.word[i]);
    } else if constexpr (kDtype == Dtype::kBfloat16) {  // One instruction for either half.
      const uint32_t pair = words.word[i / 2];
      values[i] = __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      static_assert(kDtype == Dtype::kFloat16);
      values[i] = widen(kDtype, words.word[i / 2] >> i % 2 * 16);
    }
  }
}

template <Dtype kDtype, int kRun>
__device__ inline void store_vector(char* address, const float (&values)[kRun]) {
  constexpr int kWords = kRun * size_of(kDtype) / 4;
  Words<kWords> words;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (kDtype == Dtype::kFloat32) {
      words.word[i] = __float_as_uint(values[i]);
    } else {
      static_assert(kOneOf<kDtype, Dtype::kBfloat16, Dtype::kFloat16>);
      words.word[i] = pack_pair(kDtype, values[2 * i], values[2 * i + 1]);
    }
  }
  *reinterpret_cast<Words<kWords>*>(address) = words;
}

// One copy from global to shared memory, or zeros in its place.
struct Copy {
  char* destination;
  const char* source;
  bool present;
  bool wanted = true;  // Or nothing is written.
};

// Starts kCount copies. cp.async moves no less than 4 bytes, so narrower copies go through
// registers, with all the loads ahead of the first store.
template <int kBytes, int kCount>
__device__ inline void start_copies(auto copy_at) {
  Copy copies[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) copies[i] = copy_at(i);
  if constexpr (kBytes >= 4) {
#pragma unroll
    for (const Copy& copy : copies) {
      if (copy.wanted) ptx::cp_async<kBytes>(copy.destination, copy.source, copy.present);
    }
  } else {
    static_assert(kBytes == 2);
    uint16_t values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] =
          copies[i].present ? __ldg(reinterpret_cast<const uint16_t*>(copies[i].source)) : 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (copies[i].wanted) *reinterpret_cast<uint16_t*>(copies[i].destination) = values[i];
    }
  }
}

// Calls `body.operator()<copy_bytes>()`.
template <Dtype kDtype>
__device__ inline void with_copy_bytes(int copy_bytes, auto body) {
  if (copy_bytes == 16) {
    body.template operator()<16>();
  } else if (size_of(kDtype) == 4 || copy_bytes == 4) {
    body.template operator()<4>();
  } else {
    body.template operator()<size_of(kDtype)>();
  }
}

}  // namespace jaxconv::cuda
