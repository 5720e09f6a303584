// The tensor memory accelerator. Loads count their bytes on an mbarrier; stores finish in
// per-thread groups. Coordinates go from the innermost axis outwards. What lies outside the tensor
// loads as zero and is not stored.
#pragma once

#include <cuda.h>

#include "cuda/common/pixel.h"

namespace jaxconv::cuda::ptx {

// Where a load goes, and the barrier that hears of it.
struct LoadDestination {
  uint32_t address, barrier;
};

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void prefetch_to_l2(const CUtensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global.tile [%0, {%1, %2, %3, %4, %5}];"
               :
               : "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

#define JAXCONV_TMA_LOAD(dimensions, mode)                           \
  "cp.async.bulk.tensor." dimensions ".shared::cluster.global." mode \
  ".mbarrier::complete_tx::"                                         \
  "bytes"

// With several blocks, the box lands at the same place in each of them.
template <int kBlocks>
__device__ inline void load_box(LoadDestination to, const CUtensorMap& map, int4 at) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        JAXCONV_TMA_LOAD("4d", "tile") " [%0], [%2, {%3, %4, %5, %6}], [%1];" ::"r"(to.address),
        "r"(to.barrier), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
        : "memory");
  } else {
    asm volatile(
        JAXCONV_TMA_LOAD("4d", "tile") ".multicast::cluster [%0], [%2, {%3, %4, %5, %6}], [%1], %7;"
        :
        : "r"(to.address), "r"(to.barrier), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
          "h"(uint16_t((1 << kBlocks) - 1))
        : "memory");
  }
}

__device__ inline void load_box(LoadDestination to, const CUtensorMap& map, const int (&at)[5]) {
  asm volatile(JAXCONV_TMA_LOAD("5d", "tile") " [%0], [%2, {%3, %4, %5, %6, %7}], [%1];"
               :
               : "r"(to.address), "r"(to.barrier), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]),
                 "r"(at[3]), "r"(at[4])
               : "memory");
}

// A box of pixels, from a map of (channel, width, height, depth, image).
__device__ inline void load_region(LoadDestination to, const CUtensorMap& map, int channel,
                                   const Pixel& corner) {
  const auto [d, h, w] = corner.position;
  load_box(to, map, {channel, w, h, d, corner.image});
}

// One row for each of the pixels that follow `first` in the map's traversal, each displaced by
// `offset`. `rank` counts the spatial axes.
__device__ inline void load_im2col(LoadDestination to, const CUtensorMap& map, int rank,
                                   int channel, const Pixel& first, const int (&offset)[3]) {
  const auto [d, h, w] = first.position;
  const uint16_t offset_d = offset[0], offset_h = offset[1], offset_w = offset[2];
  if (rank == 2) {
    asm volatile(JAXCONV_TMA_LOAD("4d", "im2col") " [%0], [%2, {%3, %4, %5, %6}], [%1], {%7, %8};"
                 :
                 : "r"(to.address), "r"(to.barrier), "l"(&map), "r"(channel), "r"(w), "r"(h),
                   "r"(first.image), "h"(offset_w), "h"(offset_h)
                 : "memory");
  } else if (rank == 1) {
    asm volatile(JAXCONV_TMA_LOAD("3d", "im2col") " [%0], [%2, {%3, %4, %5}], [%1], {%6};"
                 :
                 : "r"(to.address), "r"(to.barrier), "l"(&map), "r"(channel), "r"(w),
                   "r"(first.image), "h"(offset_w)
                 : "memory");
  } else {
    asm volatile(
        JAXCONV_TMA_LOAD("5d", "im2col") " [%0], [%2, {%3, %4, %5, %6, %7}], [%1], {%8, %9, %10};"
        :
        : "r"(to.address), "r"(to.barrier), "l"(&map), "r"(channel), "r"(w), "r"(h), "r"(d),
          "r"(first.image), "h"(offset_w), "h"(offset_h), "h"(offset_d)
        : "memory");
  }
}

#undef JAXCONV_TMA_LOAD

// Lets TMA and wgmma see what this thread wrote to shared memory.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void store_box(const CUtensorMap& map, const int (&at)[5], uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
      :
      : "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(source)
      : "memory");
}

// One row to each of the pixels that follow `first`, in a map with three spatial axes.
__device__ inline void store_im2col(const CUtensorMap& map, int channel, const Pixel& first,
                                    uint32_t source) {
  const auto [d, h, w] = first.position;
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.im2col_no_offs.bulk_group"
      " [%0, {%1, %2, %3, %4, %5}], [%6];"
      :
      : "l"(&map), "r"(channel), "r"(w), "r"(h), "r"(d), "r"(first.image), "r"(source)
      : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns when all but the newest `kPending` groups have read their shared memory.
template <int kPending>
__device__ inline void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace jaxconv::cuda::ptx
