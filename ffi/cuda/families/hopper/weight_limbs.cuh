// Writes the weights' high limbs, and then their low ones, with the reduction contiguous.
#pragma once

#include "cuda/common/limbs.cuh"
#include "cuda/families/hopper/transpose.cuh"

namespace jaxconv::cuda {

struct WeightLimbs : Transpose {
  using Arguments = WeightLimbsArguments;

  __device__ static void run(const Arguments& a) {
    ptx::let_next_kernel_start();
    const auto store = [&](int64_t index, float value) {
      const auto [high, low] = limbs_of(value);
      a.destination[index] = high, a.destination[a.elements + index] = low;
    };
    if (a.transposes) return transpose(a, store);
#pragma unroll 1
    for (int i = blockIdx.x * kThreads + threadIdx.x; i < a.elements; i += gridDim.x * kThreads) {
      store(i, a.source[i]);
    }
  }
};

}  // namespace jaxconv::cuda
