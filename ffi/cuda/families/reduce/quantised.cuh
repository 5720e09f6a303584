// The second launch of an 8-bit layer's split sum. Parts of int8 are int32, so it stays exact.
#pragma once

#include "cuda/common/ptx/grid.cuh"
#include "cuda/common/quantised_writer.cuh"

namespace jaxconv::cuda {

// From sm_90 on, it is launched while the kernel that writes the parts still runs. Those kernels
// have whole runs, and only they have fp8.
template <bool kIsDependent>
struct QuantisedReduce {
  using Arguments = QuantisedReduceArguments;
  static constexpr int kThreads = Arguments::kThreads, kRun = Arguments::kRun;
  static constexpr int kBlocksPerMultiprocessor = 4;

  __device__ static void run(const Arguments& a) {
    if constexpr (kIsDependent) ptx::wait_for_previous_kernel();
    const auto [pixel, run] = a.runs.divmod(blockIdx.x * kThreads + threadIdx.x);
    if (pixel >= a.pixels) return;
    const RunPlace place{0, run * kRun, a.destination.channels - run * kRun};
    // A workspace holds fewer than 2^31 elements.
    const uint32_t* part = a.parts + (pixel * a.destination.channels + place.column);

    float sums[kRun] = {};
#pragma unroll 4
    for (int left = a.splits; left > 0; --left, part += a.destination.part_stride) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const uint32_t bits = kIsDependent || i < place.count ? part[i] : 0;
        sums[i] = a.quantised.sums_are_int32 ? __uint_as_float(__float_as_uint(sums[i]) + bits)
                                             : sums[i] + __uint_as_float(bits);
      }
    }
    const Row row{pixel, true};
    using Fragment = QuantisedFragment<1, kRun, kIsDependent, kIsDependent>;
    Fragment{sums, &row, a.destination, a.quantised, place}.finish();
  }
};

}  // namespace jaxconv::cuda
