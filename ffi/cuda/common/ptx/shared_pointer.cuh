// Shared memory, by pointer.
#pragma once

#include "core/types.h"

namespace jaxconv::cuda::ptx {

// The block's shared memory, all of which is dynamic.
__device__ inline char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared_memory[];
  return dynamic_shared_memory;
}

// What instructions take in place of a pointer to shared memory.
__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

}  // namespace jaxconv::cuda::ptx
