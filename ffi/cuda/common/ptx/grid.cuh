// Programmatic dependent launch: a kernel may start while the one before it still runs.
// After an ordinary launch, these do nothing.
#pragma once

namespace jaxconv::cuda::ptx {

// Returns when that kernel has ended, and all that it wrote can be seen.
__device__ inline void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// It starts once every block has said so, or has ended.
__device__ inline void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace jaxconv::cuda::ptx
