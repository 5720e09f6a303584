// How a thread's sums lie in the staging buffers. A buffer holds some columns of a fragment's rows,
// swizzled as TMA wants them. Each class has:
//
//   Buffers(partition)
//   prepare(sums, dtype)               gets the sums ready, which is worth doing before any wait
//   write(index, address)              puts that buffer's share of them at `address`
//   read<kDtype>(index, address, ...)  calls step(sum, value) with what lies in each sum's place
#pragma once

#include "cuda/common/numeric.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/ptx/warp.cuh"
#include "cuda/families/hopper/partition.cuh"

namespace jaxconv::cuda::hopper {

// 16-bit results move as 16 x 16 squares, by stmatrix and ldmatrix. A thread has 8 sums of each.
template <Layout kLayout>
class HalfBuffers {
  using Sums = Partition<kLayout>::Sums;
  static constexpr int kSpan = kLayout.span_of(2), kSquares = kSpan / 32;

 public:
  static constexpr int kCount = kLayout.buffers_in_partition(2);

  __device__ explicit HalfBuffers(const Partition<kLayout>& partition) {
    const int lane = ptx::lane_index(), warp = partition.warp_in_group();
    const int row = kLayout.swapped ? lane / 16 * 8 + lane % 8 : warp * kWarpRows + lane % 16;
    const int vector = kLayout.swapped ? 2 * warp + lane / 8 % 2 : lane / 16;
    first_ = swizzled(row * kSpan + vector * 16, kSpan);
  }

  __device__ void prepare(const Sums& sums, Dtype dtype) {
    dtype == Dtype::kFloat16 ? round_to<Dtype::kFloat16>(sums) : round_to<Dtype::kBfloat16>(sums);
  }

  __device__ void write(int index, uint32_t address) const {
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      ptx::store_matrices<kLayout.swapped>(address + offset(i), pairs_[index * kSquares + i]);
    }
  }

  template <Dtype kDtype>
  __device__ void read(int index, uint32_t address, Sums& sums, auto step) const {
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      uint32_t pairs[4];
      ptx::load_matrices<kLayout.swapped>(pairs, address + offset(i));
      float* square = sums + 8 * (index * kSquares + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack_pair(kDtype, pairs[j]);
        step(square[2 * j], pair.x), step(square[2 * j + 1], pair.y);
      }
    }
  }

 private:
  // A warp's squares lie side by side, or if swapped one below the other.
  __device__ uint32_t offset(int square) const {
    return kLayout.swapped ? first_ + square * 16 * kSpan : first_ ^ 32 * square;
  }

  template <Dtype kDtype>
  __device__ void round_to(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < 4 * kCount * kSquares; ++i) {
      // Unpinned, the compiler rounds to both types and then selects.
      ptx::pin(pairs_[i / 4][i % 4] = pack_pair(kDtype, sums[2 * i], sums[2 * i + 1]));
    }
  }

  uint32_t first_;
  uint32_t pairs_[kCount * kSquares][4];
};

// float32 results move in pairs. The swizzle gives neighbouring rows the same 32 bytes of banks,
// so odd rows begin with their second half: their sum i trades places with sum i ^ 8.
template <Layout kLayout>
class FloatBuffers {
  using Sums = Partition<kLayout>::Sums;

 public:
  static constexpr int kCount = kLayout.buffers_in_partition(4);

  __device__ explicit FloatBuffers(const Partition<kLayout>& partition) {
    const int lane = ptx::lane_index(), row = partition.warp_in_group() * kWarpRows + lane / 4;
    is_odd_ = lane / 4 % 2;
    first_ = swizzled(row * 128 + is_odd_ * 64 + lane % 4 * 8, 128);
  }

  __device__ void prepare(const Sums& sums, Dtype) {
#pragma unroll
    for (int i = 0; i < 16 * kCount; ++i) values_[i] = is_odd_ ? sums[i ^ 8] : sums[i];
  }

  __device__ void write(int index, uint32_t address) const {
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      const float* pair = values_ + 16 * index + i;
      ptx::store_shared_pair(address + offset(i), pair[0], pair[1]);
    }
  }

  template <Dtype>
  __device__ void read(int index, uint32_t address, Sums& sums, auto step) const {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float2 early = ptx::load_shared_pair(address + offset(i));
      const float2 late = ptx::load_shared_pair(address + offset(i + 8));
      float* pair = sums + 16 * index + i;
      step(pair[0], is_odd_ ? late.x : early.x), step(pair[1], is_odd_ ? late.y : early.y);
      step(pair[8], is_odd_ ? early.x : late.x), step(pair[9], is_odd_ ? early.y : late.y);
    }
  }

 private:
  __device__ uint32_t offset(int sum) const { return (first_ ^ sum / 4 * 32) + sum / 2 % 2 * 1024; }

  bool is_odd_;
  uint32_t first_;
  Sums values_;
};

// With swapped operands, neighbouring sums are in different rows, and move one by one. A fragment
// has two buffers, each of which holds the columns of two warps.
template <Layout kLayout>
  requires(kLayout.swapped)
class FloatBuffers<kLayout> {
  using Sums = Partition<kLayout>::Sums;

 public:
  static constexpr int kCount = kLayout.buffers_in_partition(4);

  __device__ explicit FloatBuffers(const Partition<kLayout>& partition)
      : side_(partition.warp_in_group() / 2) {
    const int lane = ptx::lane_index(), column = partition.warp % 2 * kWarpRows + lane / 4;
    first_ = lane % 4 * 2 * 128 + column * 4;
  }

  __device__ void prepare(const Sums& sums, Dtype) { sums_ = sums; }

  __device__ void write(int index, uint32_t address) const {
    if (index % 2 != side_) return;
#pragma unroll
    for (int i = 0; i < 32; ++i) ptx::store_shared(address + offset(i), sums_[index / 2 * 32 + i]);
  }

  template <Dtype>
  __device__ void read(int index, uint32_t address, Sums& sums, auto step) const {
    if (index % 2 != side_) return;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      step(sums[index / 2 * 32 + i], ptx::load_shared(address + offset(i)));
    }
  }

 private:
  __device__ uint32_t offset(int sum) const {
    return swizzled(first_ + sum % 2 * 128 + sum / 2 % 2 * 32, 128) + sum / 4 * 1024;
  }

  int side_;
  uint32_t first_;
  const float* sums_;
};

}  // namespace jaxconv::cuda::hopper
