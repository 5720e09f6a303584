#pragma once

#include <cstdint>

namespace jaxconv::cuda::ptx {

// Every thread of every block in the cluster takes part.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
__device__ inline uint32_t address_in_block(uint32_t address, int rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

}  // namespace jaxconv::cuda::ptx
