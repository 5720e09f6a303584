// Loads of what no kernel writes, which the compiler may not put off until their use.
#pragma once

#include <cstdint>

namespace jaxconv::cuda::ptx {

__device__ inline uint32_t load_now(const uint32_t* address) {
  uint32_t bits;
  asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(bits) : "l"(address));
  return bits;
}

__device__ inline uint32_t load_now(const uint16_t* address) {
  uint32_t bits;
  asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(bits) : "l"(address));
  return bits;
}

}  // namespace jaxconv::cuda::ptx
