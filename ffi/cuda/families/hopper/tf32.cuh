// Backward-weight in float32. Both operands lie across K, and tf32 wgmma reads only along it. So:
//
//   x  --TMA--> stage ------------------------ld.shared--> registers --+
//                                                                      +--wgmma--> sums
//   dy --TMA--> stage --a fourth warpgroup transposes it in place------+
//
// A chunk of either is a square of 32 pixels by 32 channels. Each k-block takes its even pixels
// first and then its odd ones, because only in that order do the loads of x meet in no bank.
#pragma once

#include "cuda/families/hopper/accumulator.cuh"

namespace jaxconv::cuda::hopper {

inline constexpr int kSquareSide = 32, kSquareSpan = kSquareSide * sizeof(float);

// For one warp. Each lane takes a channel, which becomes a row. `store(address, four values)`
// writes it.
__device__ inline void transpose_square(uint32_t square, auto store) {
  const int lane = ptx::lane_index();
  float values[kSquareSide];
#pragma unroll
  for (int pixel = 0; pixel < kSquareSide; ++pixel) {
    const uint32_t in_period = swizzled(pixel % 8 * kSquareSpan + lane * 4, kSquareSpan);
    values[pixel] = ptx::load_shared(square + in_period + pixel / 8 * kSwizzlePeriod);
  }
  __syncwarp();
  const uint32_t row = swizzled(lane * kSquareSpan, kSquareSpan);
#pragma unroll
  for (int vector = 0; vector < kSquareSide / 4; ++vector) {
    const float* first = values + vector / 2 * 8 + vector % 2;
    store(square + (row ^ vector * 16), float4{first[0], first[2], first[4], first[6]});
  }
}

// Brings a thread's share of A into registers.
template <Layout kLayout>
class SquareReader {
  static constexpr Operand kA = kLayout.a_across_k();
  static_assert(kA.rows == kSquareSide && kA.span == kSquareSpan);

 public:
  __device__ explicit SquareReader(const Partition<kLayout>& partition) {
    const int lane = ptx::lane_index(), row = partition.warp_row(0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pixel = lane % 4 * 2 + i / 2, channel = row % kSquareSide + i % 2 * 8 + lane / 4;
      offsets_[i] = row / kSquareSide * kA.chunk_bytes() +
                    swizzled(pixel * kSquareSpan + channel * 4, kSquareSpan);
    }
  }

  __device__ float value(const Stage& stage, int fragment, int k_block, int i) const {
    return ptx::load_shared(stage.a + offsets_[i] +
                            Operand(kA).offset(fragment * kFragmentRows, k_block));
  }

  __device__ void read(float (&a)[4], const Stage& stage, int fragment, int k_block) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = value(stage, fragment, k_block, i);
  }

 private:
  uint32_t offsets_[4];  // Of the thread's four values of the first wgmma.
};

template <Layout kLayout>
class ProductFromRegisters {
  static constexpr int kFragments = kLayout.fragments(), kHalf = kLayout.k_blocks() / 2;
  static constexpr Operand kB = kLayout.b_along_k();

 public:
  __device__ explicit ProductFromRegisters(Accumulator<kLayout>& accumulator)
      : accumulator_(accumulator), reader_(accumulator) {}

  // A wgmma owns its registers until it ends, so one half of a step loads while the other runs.
  __device__ void add(const Stage& stage) {
    add_half(stage, 0);
    ptx::wgmma_wait<1>();
    add_half(stage, kHalf);
    __syncwarp();  // One lane releases the stage for all.
  }

 private:
  __device__ void add_half(const Stage& stage, int first_k_block) {
    float a[kHalf][kFragments][4];
#pragma unroll
    for (int i = 0; i < kHalf * kFragments * 4; ++i) {
      const int k = i / 4 / kFragments, f = i / 4 % kFragments;
      a[k][f][i % 4] = reader_.value(stage, f, first_k_block + k, i % 4);
    }
    const uint64_t b = descriptor_of<kB>(stage.b, accumulator_.first_column());
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kHalf * kFragments; ++i) {
      const int k = i / kFragments, f = i % kFragments;
      ptx::wgmma_tf32(accumulator_.fragment(f), a[k][f],
                      ptx::advance_descriptor(b, Operand(kB).offset(0, first_k_block + k)));
    }
    ptx::wgmma_commit();
  }

  Accumulator<kLayout>& accumulator_;
  const SquareReader<kLayout> reader_;
};

}  // namespace jaxconv::cuda::hopper
