// Hardware prefetchers follow long streams, but tensors are read here in short, scattered rows.
#pragma once

#include "cpu/kernels/target.h"

namespace jaxconv::cpu::JAXCONV_ISA {

inline constexpr int kCacheLine = 64;

// Memory that a microkernel asks for a few bytes at a time, as it goes. A burst of prefetches would
// stall it for as long as the loads that they replace.
struct Stream {
  uintptr_t address = 0;
  int64_t step = 0;

  // Stays on an address that is in the cache anyway.
  static Stream idle(const void* cached) { return {reinterpret_cast<uintptr_t>(cached)}; }

  [[gnu::always_inline]] void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
    address += step;
  }
};

// Asks for some elements from each of `rows` on. They need not exist, and rows of zeros are
// skipped.
JAXCONV_INLINE void prefetch(const void* tensor, Dtype dtype, std::span<const int64_t> rows,
                             Range elements) {
  const int64_t size = size_of(dtype), bytes = elements.size() * size;
  for (int64_t row : rows) {
    if (row < 0) continue;
    const uintptr_t first = reinterpret_cast<uintptr_t>(tensor) + (row + elements.begin) * size;
    for (int64_t byte = 0; byte < bytes; byte += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(first + byte));
    }
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
