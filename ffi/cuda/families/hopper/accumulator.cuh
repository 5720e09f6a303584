// A consumer's partition of a tile, in registers, and the loop that sums into it.
#pragma once

#include "cuda/common/ptx/wgmma.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/families/hopper/partition.cuh"

namespace jaxconv::cuda::hopper {

template <Layout kLayout>
using RingOf = Ring<kLayout.ring()>;

// Of a plain operand, from its M or N index `first`.
template <Operand kOperand>
__device__ uint64_t descriptor_of(uint32_t address, int first) {
  return ptx::matrix_descriptor(address + kOperand.offset(first, 0), kOperand.span,
                                kOperand.chunk_bytes(), 8 * kOperand.span);
}

template <Layout kLayout>
struct Accumulator : Partition<kLayout> {
  using Own = Partition<kLayout>;
  using Own::consumer, Own::first_column, Own::first_row;

  // With helpers a block starts with 128 registers a thread, too few for the widest wgmma.
  static constexpr int kSideBySide = ceil_div(kLayout.scheme.partition.n, kLayout.scheme.tile.n);

  Own::Sums sums = {};

  // Pinned here, the zeros are written once, two at a time, and not in each copy of the main loop.
  __device__ explicit Accumulator(int warp) : Own{warp} { pin(); }

  // What one wgmma adds to.
  __device__ auto& fragment(int index) {
    return reinterpret_cast<float (&)[kLayout.scheme.tile.n / 2]>(
        sums[index * Own::kFragmentSums / kSideBySide]);
  }

  // Calls `multiply` on each of the ring's next `steps` stages. The wgmmas of
  // one step are issued before those of the last are awaited, so the tensor cores never run dry.
  __device__ void sum_over(RingOf<kLayout>& ring, int steps, auto multiply) {
    ring.await_turn(consumer());
    Stage previous;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage stage = ring.next_full();
      multiply(stage);
      ptx::wgmma_wait<1>();
      if (step > 0) ring.release(previous);
      previous = stage;
    }
    ring.pass_turn(consumer());
    ptx::wgmma_wait<0>();
    pin();
    if (steps > 0) ring.release(previous);
  }

  // Starts sums += A * B, over the first `kKBlocks` k-blocks, as one group of wgmmas.
  template <Dtype kDtype, Operand kA, Operand kB, int kKBlocks = kLayout.k_blocks()>
  __device__ void add_product(const Stage& stage) {
    constexpr int kPitch = kLayout.by_columns() ? 1 : kRegionWidth;  // Rows from line to line.
    constexpr int kLineBytes = kPitch * kA.span;
    // Where a fragment has several taps, its chunks overlap: each starts a line after the last.
    constexpr bool kStacked = kLayout.tap_rows() < kFragmentRows;
    const uint64_t a =
        ptx::matrix_descriptor(stage.a + kA.offset(first_row() / kLayout.m_taps, 0), kA.span,
                               kStacked ? kLineBytes : kA.chunk_bytes(),
                               kLayout.by_columns() ? kLayout.column_bytes() : 8 * kA.span);
    const uint64_t b = descriptor_of<kB>(stage.b, first_column());
    ptx::wgmma_fence();
#pragma unroll
    for (int tap = 0; tap < kLayout.k_taps; ++tap) {
#pragma unroll
      for (int k_block = 0; k_block < kKBlocks; ++k_block) {
#pragma unroll
        for (int f = 0; f < (kLayout.swapped ? 1 : Own::kFragments); ++f) {
          const auto [loaded_row, lines_down] = kLayout.source_of_row(f * kFragmentRows);
          const int a_offset = kA.offset(loaded_row / kRegionWidth * kPitch, k_block) +
                               (tap + lines_down) * kLineBytes;
#pragma unroll
          for (int side = 0; side < kSideBySide; ++side) {
            const int b_offset =
                tap * kB.bytes() + kB.offset(side * kLayout.scheme.tile.n, k_block);
            multiply<kDtype, kA, kB>(f * kSideBySide + side, ptx::advance_descriptor(a, a_offset),
                                     ptx::advance_descriptor(b, b_offset));
          }
        }
      }
    }
    ptx::wgmma_commit();
  }

  // The same, for a count known only at run time.
  template <Dtype kDtype, Operand kA, Operand kB, int kMost = kLayout.k_blocks()>
  __device__ void add_product(const Stage& stage, int k_blocks) {
    if (kMost == 1 || k_blocks == kMost) {
      add_product<kDtype, kA, kB, kMost>(stage);
    } else if constexpr (kMost > 1) {
      add_product<kDtype, kA, kB, kMost - 1>(stage, k_blocks);
    }
  }

 private:
  template <Dtype kDtype, Operand kA, Operand kB>
  __device__ void multiply(int index, uint64_t a, uint64_t b) {
    if constexpr (kLayout.swapped) {
      using Text = ptx::WgmmaText<kDtype, !kB.k_contiguous, !kA.k_contiguous>;
      ptx::wgmma<Text>(fragment(index), b, a);
    } else {
      using Text = ptx::WgmmaText<kDtype, !kA.k_contiguous, !kB.k_contiguous>;
      ptx::wgmma<Text>(fragment(index), a, b);
    }
  }

  __device__ void pin() {
#pragma unroll
    for (float& sum : sums) ptx::pin(sum);
  }
};

}  // namespace jaxconv::cuda::hopper
