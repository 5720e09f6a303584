// tf32 wgmma needs the reduction contiguous, so a float32 forward pass first turns its weights.
#pragma once

#include "cuda/common/ptx/grid.cuh"
#include "cuda/common/ptx/shared_pointer.cuh"
#include "cuda/common/scheme.h"
#include "cuda/families/hopper/transpose.h"

namespace jaxconv::cuda {

struct Transpose {
  using Arguments = TransposeArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kSide = Arguments::kSide;

  __device__ static void run(const Arguments& a) {
    ptx::let_next_kernel_start();
    transpose(a, [&](int64_t index, float value) { a.destination[index] = value; });
  }

  // One block turns one square.
  __device__ static void transpose(const Arguments& a, auto store) {
    auto& square = *reinterpret_cast<Arguments::Square*>(ptx::shared_memory());
    const int output_squares = ceil_div(a.outputs, kSide),
              input_squares = ceil_div(a.inputs, kSide);
    const int output = blockIdx.x % output_squares * kSide;
    const int input = blockIdx.x / output_squares % input_squares * kSide;
    const int matrix = blockIdx.x / output_squares / input_squares;
    const int64_t tap = matrix / a.groups, group = matrix % a.groups;
    const int lane = threadIdx.x % kSide;

#pragma unroll
    for (int first = 0; first < kSide; first += kThreads / kSide) {
      const int i = first + threadIdx.x / kSide;
      if (input + i >= a.inputs || output + lane >= a.outputs) continue;
      const int64_t row = (tap * a.inputs + input + i) * a.groups + group;
      square[i][lane] = a.source[row * a.outputs + output + lane];
    }
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kSide; first += kThreads / kSide) {
      const int o = first + threadIdx.x / kSide;
      if (output + o >= a.outputs || input + lane >= a.inputs) continue;
      const int64_t row = (tap * a.outputs + output + o) * a.groups + group;
      store(row * a.inputs + input + lane, square[lane][o]);
    }
  }
};

}  // namespace jaxconv::cuda
