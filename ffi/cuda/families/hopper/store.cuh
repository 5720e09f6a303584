// The way out: registers --stmatrix--> staging buffer --TMA--> result.
// Each warp has staging buffers of its own, so no warp waits for another.
#pragma once

#include "cuda/common/numeric.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/ptx/tma.cuh"
#include "cuda/common/ptx/warp.cuh"
#include "cuda/families/hopper/arguments.h"
#include "cuda/families/hopper/subtile.cuh"

namespace jaxconv::cuda::hopper {

template <Layout kLayout>
class StagedStore {
  static constexpr int kBuffers = kLayout.staging_buffers();
  static_assert(kBuffers >= 1, "the stages leave no shared memory for the epilogue");

 public:
  __device__ explicit StagedStore(int warp)
      : first_(ptx::shared_base() + kLayout.staging_start() + warp * kBuffers * kStagingBytes) {}

  // `tile.map_coordinates(row)` gives a subtile's place in the output's map.
  template <class Tile, int kColumns>
  __device__ void store(const Output& output, const Tile& tile, const Subtile<kColumns>& subtile) {
    static_assert(kEveryDtype<Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat32>);
    if (output.epilogue.result_dtype != Dtype::kFloat32) {
      const uint32_t buffer = next_buffer();
      fill_rounded<2 * kColumns>(buffer, subtile.sums, output.epilogue.result_dtype);
      return send_out<2>(output, tile, subtile, buffer, subtile.column);
    }
#pragma unroll
    for (int first = 0; first < kColumns; first += 32) {
      const uint32_t buffer = next_buffer();
      fill(buffer, subtile.sums + first / 2);
      send_out<4>(output, tile, subtile, buffer, subtile.column + first);
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ static void drain() { ptx::wait_until_stores_have_read<0>(); }

 private:
  template <int kSize, class Tile>
  __device__ static void send_out(const Output& output, const Tile& tile, const auto& subtile,
                                  uint32_t buffer, int column) {
    if (Tile::kMayScatter && output.scattered) {
      scatter<kLayout.staging_span(kSize), kSize>(output, tile, buffer, subtile.pixels, column);
    } else {
      const auto [x, y, z] = tile.map_coordinates(subtile.row);
      send(output.map, {column, tile.group, x, y, z}, buffer);
    }
  }

  __device__ uint32_t next_buffer() {
    ptx::wait_until_stores_have_read<kBuffers - 1>();
    __syncwarp();
    if (++index_ == kBuffers) index_ = 0;
    return first_ + index_ * kStagingBytes;
  }

  template <int kSpan>
  __device__ static void fill_rounded(uint32_t buffer, const float* sums, Dtype dtype) {
    const int lane = ptx::lane_index();
    const uint32_t start = buffer + swizzled(lane % 16 * kSpan + lane / 16 * 16, kSpan);
#pragma unroll
    for (int j = 0; j < kSpan / 32; ++j) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = pack_pair(dtype, sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]);
      }
      ptx::store_matrices(start ^ (32 * j), pairs);
    }
  }

  __device__ static void fill(uint32_t buffer, const float* sums) {
    const int lane = ptx::lane_index(), row = lane / 4;
    // The swizzle gives neighbouring rows the same 32 bytes of banks, so odd rows begin with
    // their second half.
    const bool odd = row % 2;
    const uint32_t start = buffer + swizzled(row * 128 + odd * 64 + lane % 4 * 8, 128);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = 4 * j + 2 * half, other = own ^ 8;
        ptx::store_shared_pair((start ^ (32 * j)) + half * 8 * 128, odd ? sums[other] : sums[own],
                               odd ? sums[other + 1] : sums[own + 1]);
      }
    }
  }

  __device__ static void send(const CUtensorMap& map, const int (&at)[5], uint32_t buffer) {
    ptx::fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) {
      ptx::store_box(map, at, buffer);
      ptx::commit_stores();
    }
  }

  // Ordinary stores of 16 bytes. Lane r knows where row r goes.
  template <int kSpan, int kSize>
  __device__ static void scatter(const Output& output, const auto& tile, uint32_t buffer,
                                 int pixels, int column) {
    constexpr int kRowLanes = kSpan / 16;
    const int lane = ptx::lane_index(), vector = lane % kRowLanes;
    column += vector * 16 / kSize;
    char* part =
        static_cast<char*>(output.epilogue.result) + tile.split * output.part_stride * kSize;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kWarpRows; first += 32 / kRowLanes) {
      const int row = first + lane / kRowLanes;
      const int pixel = __shfl_sync(~0u, pixels, row);
      const uint4 values = ptx::load_shared_16(buffer + swizzled(row * kSpan + vector * 16, kSpan));
      if (pixel >= 0 && column < output.columns) {
        *reinterpret_cast<uint4*>(part + output.element(pixel, tile.group, column) * kSize) =
            values;
      }
    }
  }

  const uint32_t first_;
  int index_ = 0;
};

}  // namespace jaxconv::cuda::hopper
