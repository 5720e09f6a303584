#pragma once

#include "cuda/common/ptx/shared_pointer.cuh"

namespace jaxconv::cuda::ptx {

// Loads four 8x8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and receives
// from each matrix the elements (l / 4, 2 * (l % 4) + {0, 1}), of its transpose if kTransposed.
template <bool kTransposed>
__device__ inline void ldmatrix(uint32_t (&matrices)[4], const char* row) {
  auto& [a, b, c, d] = matrices;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(shared_address(row)));
  }
}

}  // namespace jaxconv::cuda::ptx
