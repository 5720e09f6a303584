// Copies from global to shared memory that run behind the thread that starts them.
#pragma once

#include "cuda/common/ptx/shared_pointer.cuh"

namespace jaxconv::cuda::ptx {

// Writes zeros, and reads nothing, unless `present`.
template <int kBytes>
__device__ inline void cp_async(char* destination, const char* source, bool present) {
#define JAXCONV_CP_ASYNC(cache)                                                               \
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %3, 0; cp.async." cache              \
               ".shared.global [%0], [%1], %2, absent; }" ::"r"(shared_address(destination)), \
               "l"(source), "n"(kBytes), "r"(uint32_t(present)))
  if constexpr (kBytes == 16) {
    JAXCONV_CP_ASYNC("cg");  // The only size that can go around L1.
  } else {
    JAXCONV_CP_ASYNC("ca");
  }
#undef JAXCONV_CP_ASYNC
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the newest kPending.
template <int kPending>
__device__ inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace jaxconv::cuda::ptx
