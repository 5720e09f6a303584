// In tf32 and in 8 bits wgmma needs the reduction contiguous, so such a forward pass first turns
// its weights.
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
    if (a.of_bytes) return turn_piece(a);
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

 private:
  // One thread turns one piece, in its registers. A workspace holds fewer than 2^31 bytes.
  __device__ static void turn_piece(const Arguments& a) {
    constexpr int kInputs = Arguments::kPieceInputs, kOutputs = Arguments::kPieceOutputs;
    const int index = blockIdx.x * kThreads + threadIdx.x, words = a.groups * a.outputs / kOutputs;
    const int row = index / words * kInputs, column = index % words * kOutputs;
    const int tap = row / a.inputs, input = row % a.inputs;
    if (tap >= a.taps) return;
    const uint32_t* source =
        reinterpret_cast<const uint32_t*>(a.source) + row * words + index % words;
    uint32_t rows[kInputs];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) rows[i] = source[i * words];

    const int group = column / a.outputs, output = column % a.outputs;
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      const auto pair = [&](int i) { return __byte_perm(rows[i], rows[i + 1], 0x40 + 0x11 * o); };
      const auto word = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
      const int first = ((tap * a.outputs + output + o) * a.groups + group) * a.inputs + input;
      reinterpret_cast<uint4*>(a.destination)[first / kInputs] = {word(0), word(4), word(8),
                                                                  word(12)};
    }
  }
};

}  // namespace jaxconv::cuda
