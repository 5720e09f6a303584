// The portable kernel in int8: any layer, forward or transposed, with exact sums.
#pragma once

#include "cuda/common/quantised_writer.cuh"
#include "cuda/common/tile_int8.cuh"
#include "cuda/families/portable/gemm.cuh"
#include "cuda/families/portable/int8.h"

namespace jaxconv::cuda {

template <Scheme kScheme>
struct PortableInt8 {
  using Arguments = Int8GemmArguments;
  using Forward = PortableGemm<kScheme, Operation::kForward, Dtype::kInt8>;
  using Transposed = PortableGemm<kScheme, Operation::kBackwardData, Dtype::kInt8>;
  static constexpr int kThreads = Forward::kThreads;
  static constexpr int kBlocksPerMultiprocessor = Forward::kBlocksPerMultiprocessor;

  __device__ static void run(const Arguments& a) {
    const auto writer_at = [&](int part, int channel, int count) {
      return Int8Writer<kGemmWriteWidth>{a.destination, a.quantised, {part, channel, count}};
    };
    a.is_transposed ? Transposed::run(a, writer_at) : Forward::run(a, writer_at);
  }
};

}  // namespace jaxconv::cuda
