// The second launch of a split reduction: adds the parts in a fixed order, then runs the epilogue.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/ptx/grid.cuh"
#include "cuda/common/split_sum.h"

namespace jaxconv::cuda {

struct Reduce {
  using Arguments = ReduceArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kCount = Arguments::kElementsPerThread;

  __device__ static void run(const Arguments& a) {
    // A warp is `lanes` rows of threads; neighbours in a row read neighbouring elements.
    const int row_threads = 32 / a.lanes;
    const int first_part = threadIdx.x % 32 / row_threads;
    const int64_t warp = int64_t(blockIdx.x) * (kThreads / 32) + threadIdx.x / 32;
    const int64_t first = (warp * row_threads + threadIdx.x % row_threads) * kCount;

    float sums[kCount] = {};
    if (first < a.elements) add_parts(a, first, first_part, sums);
    for (int distance = row_threads; distance < 32; distance *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, distance);
    }
    if (first < a.elements && first_part == 0) finish(a, first, sums);
  }

 private:
  __device__ static void add_parts(const Arguments& a, int64_t first, int first_part,
                                   float (&sums)[kCount]) {
#pragma unroll 4
    for (int part = first_part; part < a.splits; part += a.lanes) {
      const float4 values =
          *reinterpret_cast<const float4*>(a.parts + part * a.part_stride + first);
      sums[0] += values.x, sums[1] += values.y, sums[2] += values.z, sums[3] += values.w;
    }
  }

  __device__ static void finish(const Arguments& a, int64_t first, float (&sums)[kCount]) {
    const Epilogue& e = a.epilogue;
    const int count = min(a.elements - first, int64_t{kCount});
    // A workspace holds fewer than 2^31 elements.
    const auto channel_of = [&](int i) { return (int(first) + i) % a.channels; };
    const EpilogueSteps<ChannelRun<kCount, decltype(channel_of)>> steps(e, count, channel_of);
    steps.finish_keeping_sums(ElementFragment<kCount>{sums, e, e.result_dtype, first, count});
  }
};

// From sm_90 on, it is launched while the kernel that writes the parts still runs.
struct DependentReduce : Reduce {
  __device__ static void run(const Arguments& a) {
    ptx::wait_for_previous_kernel();
    Reduce::run(a);
  }
};

}  // namespace jaxconv::cuda
