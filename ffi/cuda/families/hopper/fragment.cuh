// How a warp hands its sums to the epilogue, while they are still in registers.
#pragma once

#include "cuda/common/epilogue.cuh"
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

// No registers are free to keep a per-channel operand in.
struct ChannelsInMemory {
  const void* const& data;
  const Dtype& dtype;
};

// A thread's share of a subtile, as EpilogueSteps wants it.
template <int kColumns, class Store>
struct SubtileFragment {
  float (&sums)[kColumns / 2];
  const Subtile<kColumns>& subtile;
  const Output& output;
  int group;
  Store store;

  __device__ void for_each_channel(const ChannelsInMemory& channels, auto step) const {
    const int lane = ptx::lane_index();
    // Each lane loads every 32nd value, and shuffles hand them out. Columns past the edge wrap.
    float loaded[kColumns / 32];
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i) {
      const int channel = group * output.columns + subtile.column + 32 * i + lane;
      loaded[i] = load_as_float(channels.data, channels.dtype,
                                output.channel_period.divmod(channel).remainder);
    }
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int owner = j % 4 * 8 + lane % 4 * 2 + e;
        const float value = __shfl_sync(~0u, loaded[j / 4], owner);
        step(sums[4 * j + e], value), step(sums[4 * j + 2 + e], value);
      }
    }
  }

  __device__ void for_each_element(const auto& data, auto step) const {
    using enum Dtype;
    static_assert(kEveryDtype<kBfloat16, kFloat16, kFloat32>);
    switch (output.epilogue.result_dtype) {
      case kBfloat16:
        return for_each_pair<kBfloat16, uint32_t>(data, step);
      case kFloat16:
        return for_each_pair<kFloat16, uint32_t>(data, step);
      default:
        return for_each_pair<kFloat32, float2>(data, step);
    }
  }

  __device__ void in_batches(auto body) const { body(*this); }

  template <Dtype kDtype, class Pair>
  __device__ void for_each_pair(const auto& data, auto step) const {
    const int lane = ptx::lane_index(), column = subtile.column + lane % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pixel = __shfl_sync(~0u, subtile.pixels, 8 * half + lane / 4);
      const int columns = pixel < 0 ? 0 : output.columns - column;
      const Pair* row = static_cast<const Pair*>(data) + output.element(pixel, group, column) / 2;
      Pair pairs[kColumns / 8];
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j)
        pairs[j] = 8 * j < columns ? __ldg(row + 4 * j) : Pair{};
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        float2 pair;
        if constexpr (kDtype == Dtype::kFloat32) {
          pair = pairs[j];
        } else {
          pair = unpack_pair(kDtype, pairs[j]);
        }
        // Unpinned, the compiler merges the three types' steps, and runs out of registers.
        float &first = sums[4 * j + 2 * half], &second = sums[4 * j + 2 * half + 1];
        step(first, pair.x), ptx::pin(first);
        step(second, pair.y), ptx::pin(second);
      }
    }
  }
};

template <int kColumns, class Store>
__device__ void finish(const Output& output, int group, Subtile<kColumns>& subtile, Store store) {
  const EpilogueSteps<ChannelsInMemory> steps(output.epilogue);
  steps.finish(SubtileFragment<kColumns, Store>{subtile.sums, subtile, output, group, store});
}

}  // namespace jaxconv::cuda::hopper
