// Bias, residual and activation, applied to the sums while they are still in registers.
#pragma once

#include "cuda/common/numeric.cuh"
#include "cuda/common/ptx/tma.cuh"
#include "cuda/families/hopper/accumulator.cuh"
#include "cuda/families/hopper/arguments.h"

namespace jaxconv::cuda::hopper {

// Which rows of the result a warp's rows are, or -1. Finding one takes a chain of divisions, so
// the lanes find them all at once: each half of the warp takes a fragment.
template <Layout kLayout>
class RowPixels {
  static constexpr int kPairs = ceil_div(kLayout.fragments(), 2);

 public:
  __device__ RowPixels(const Output& output, const auto& tile,
                       const Accumulator<kLayout>& accumulator) {
    if (!output.scattered && !output.epilogue.residual) return;
    const int lane = ptx::lane_index();
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int fragment = min(2 * i + lane / kWarpRows, kLayout.fragments() - 1);
      pixels_[i] = tile.pixel(accumulator.warp_row(fragment) + lane % kWarpRows);
    }
  }

  // Lane r gets row r's.
  __device__ int of(int fragment) const {
    static_assert(kPairs <= 2);
    return __shfl_sync(~0u, fragment < 2 ? pixels_[0] : pixels_[kPairs - 1],
                       fragment % 2 * kWarpRows + ptx::lane_index() % kWarpRows);
  }

  // Registers are too few to hide the latency of memory, so the residual comes to L2 while the
  // tile is multiplied.
  __device__ void prefetch_residual(const Output& output, int group, int column) const {
    const Epilogue& epilogue = output.epilogue;
    if (!epilogue.residual) return;
    const int size = size_of(epilogue.result_dtype);
    const int bytes = min(output.columns - column, kLayout.scheme.partition.n) * size;
#pragma unroll
    for (int pixel : pixels_) {
      if (pixel < 0) continue;
      const char* row =
          static_cast<const char*>(epilogue.residual) + output.element(pixel, group, column) * size;
#pragma unroll 1
      for (int byte = 0; byte < bytes; byte += 128) ptx::prefetch_to_l2(row + byte);
    }
  }

 private:
  int pixels_[kPairs] = {};
};

template <int kColumns>
__device__ void add_bias(const Output& output, int group, Subtile<kColumns>& subtile) {
  const int lane = ptx::lane_index();
  // Each lane loads every 32nd value, and shuffles hand them out. Columns past the edge wrap.
  float loaded[kColumns / 32];
#pragma unroll
  for (int i = 0; i < kColumns / 32; ++i) {
    const int channel = group * output.columns + subtile.column + 32 * i + lane;
    loaded[i] = load_as_float(output.epilogue.bias, output.epilogue.bias_dtype,
                              output.bias_period.divmod(channel).remainder);
  }
#pragma unroll
  for (int j = 0; j < kColumns / 8; ++j) {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const float bias = __shfl_sync(~0u, loaded[j / 4], j % 4 * 8 + lane % 4 * 2 + e);
      subtile.sums[4 * j + e] += bias, subtile.sums[4 * j + 2 + e] += bias;
    }
  }
}

template <Dtype kDtype, int kColumns>
__device__ void add_residual(const Output& output, int group, Subtile<kColumns>& subtile) {
  using Pair = std::conditional_t<kDtype == Dtype::kFloat32, float2, uint32_t>;
  const int lane = ptx::lane_index(), column = subtile.column + lane % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int pixel = __shfl_sync(~0u, subtile.pixels, 8 * half + lane / 4);
    const int columns = pixel < 0 ? 0 : output.columns - column;
    const Pair* row = static_cast<const Pair*>(output.epilogue.residual) +
                      output.element(pixel, group, column) / 2;
    Pair pairs[kColumns / 8];
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) pairs[j] = 8 * j < columns ? __ldg(row + 4 * j) : Pair{};
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      float2 pair;
      if constexpr (kDtype == Dtype::kFloat32) {
        pair = pairs[j];
      } else {
        pair = unpack_pair(kDtype, pairs[j]);
      }
      // Unpinned, the compiler merges the three types' additions, and runs out of registers.
      ptx::pin(subtile.sums[4 * j + 2 * half] += pair.x);
      ptx::pin(subtile.sums[4 * j + 2 * half + 1] += pair.y);
    }
  }
}

template <int kColumns>
__device__ void fuse(const Output& output, int group, Subtile<kColumns>& subtile) {
  const Epilogue& epilogue = output.epilogue;
  if (epilogue.bias) add_bias(output, group, subtile);
  if (epilogue.residual) {
    switch (epilogue.result_dtype) {
      case Dtype::kBfloat16:
        add_residual<Dtype::kBfloat16>(output, group, subtile);
        break;
      case Dtype::kFloat16:
        add_residual<Dtype::kFloat16>(output, group, subtile);
        break;
      default:
        add_residual<Dtype::kFloat32>(output, group, subtile);
    }
  }
  activate(epilogue.activation, subtile.sums);
}

}  // namespace jaxconv::cuda::hopper
