// What both depthwise kernels do with the pixels in a region.
#pragma once

#include "cuda/common/halo/region.cuh"
#include "cuda/families/depthwise/arguments.h"

namespace jaxconv::cuda {

template <int kRun>
__device__ inline void multiply_add(float (&sums)[kRun], const float (&a)[kRun],
                                    const float (&b)[kRun]) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) sums[i] = fmaf(a[i], b[i], sums[i]);
}

// Calls `body.operator()<taps>()`, for a value of run_of_taps.
__device__ inline void with_run_of(int taps, auto body) {
  if (taps == 3) return body.template operator()<3>();
  if (taps == 7) return body.template operator()<7>();
  if (taps == 4) return body.template operator()<4>();
  if (taps == 5) return body.template operator()<5>();
  if (taps == 2) return body.template operator()<2>();
  body.template operator()<1>();
}

// The first position of a strip, which is part of one row of a tile. Neighbouring teams get
// neighbouring rows, which the region's pitch puts in different banks.
__device__ inline Position strip_start(const Tiling& tiling, const FastDivisor& strips, int length,
                                       int index) {
  const int h = take_digit(index, tiling.axes[kHeight].positions);
  const int w = take_digit(index, strips) * length;
  return {index, h, w};
}

__device__ inline int count_strips(const Tiling& tiling, const FastDivisor& strips) {
  return tiling.axes[kDepth].positions.value * tiling.axes[kHeight].positions.value * strips.value;
}

}  // namespace jaxconv::cuda
