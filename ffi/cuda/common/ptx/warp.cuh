// Where a thread is, and what its warpgroup may hold.
#pragma once

#include <cstdint>

namespace jaxconv::cuda::ptx {

// Read anew each time, so that what follows from it takes no registers from the main loop.
__device__ inline int lane_index() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 32;
}

// The shuffle tells the compiler that all lanes agree, so what follows from the index can live
// in uniform registers, where TMA and wgmma need their operands.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one lane of a converged warp, and always the same one.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Each index has a barrier of its own, and none has that of __syncthreads.
__device__ inline void sync_warpgroup(int index) {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + index) : "memory");
}

// Keeps the compiler from moving a use of `value` across a fence, a wait or a branch.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Blocks until other warpgroups have given up enough.
template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace jaxconv::cuda::ptx
