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

// Of what nobody reads again, which would only push other data out of L1.
__device__ inline uint4 load_once(const char* address) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

// Brings the line of the cache that holds this address as far as L2.
__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace jaxconv::cuda::ptx
