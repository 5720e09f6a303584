// Instructions whose condition costs at most one more. From C++, the compiler makes a branch of the
// first, and shifts the mask for the second.
#pragma once

#include "cuda/common/ptx/shared_pointer.cuh"

namespace jaxconv::cuda::ptx {

// sum += a * b, if index < count.
__device__ inline void multiply_add_below(int index, int count, float& sum, float a, float b) {
  asm("{ .reg .pred below; setp.lt.s32 below, %3, %4; @below fma.rn.f32 %0, %1, %2, %0; }"
      : "+f"(sum)
      : "f"(a), "f"(b), "r"(index), "r"(count));
}

// A cp_async of 16 bytes, which are present if any of `bits` is set.
__device__ inline void cp_async_if_any(uint32_t destination, const char* source, uint32_t bits) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      " cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(destination),
      "l"(source), "r"(bits));
}

}  // namespace jaxconv::cuda::ptx
