// A consumer's partition of a tile of an 8-bit layer, and the two loops that sum into it.
#pragma once

#include "cuda/common/ptx/wgmma_8bit.cuh"
#include "cuda/families/hopper/accumulator.cuh"

namespace jaxconv::cuda::hopper {

// Each loop takes the ring's next `steps` stages, and calls `next_k_blocks()` for the length of
// each.
template <Layout kLayout>
struct QuantisedAccumulator : Partition<kLayout> {
  using Own = Partition<kLayout>;

  uint32_t sums[Own::kFragments * Own::kFragmentSums] = {};  // The bits of int32 or float32.

  __device__ explicit QuantisedAccumulator(int warp) : Own{warp} { pin(sums); }

  // As Accumulator::sum_over: a step's wgmmas are issued before those of the last are awaited.
  __device__ void sum_int8(RingOf<kLayout>& ring, int steps, auto next_k_blocks) {
    ring.await_turn(Own::consumer());
    Stage previous;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage stage = ring.next_full();
      as_one_group(stage, next_k_blocks(), [&](const Operands& operands, int k_block) {
#pragma unroll
        for (int f = 0; f < Own::kFragments; ++f) {
          auto& fragment =
              reinterpret_cast<uint32_t (&)[Own::kFragmentSums]>(sums[f * Own::kFragmentSums]);
          ptx::wgmma_int8(fragment, operands.a(f, k_block), operands.b(0, k_block));
        }
      });
      ptx::wgmma_wait<1>();
      if (step > 0) ring.release(previous);
      previous = stage;
    }
    ring.pass_turn(Own::consumer());
    ptx::wgmma_wait<0>();
    pin(sums);
    if (steps > 0) ring.release(previous);
  }

  // The tensor cores keep 13 bits of a sum of fp8, so theirs starts anew with every step, and is
  // then added in float32. That takes registers, so it goes piece by piece. While one consumer
  // waits and adds, the other has the tensor cores.
  template <Dtype kDtype>
  __device__ void sum_fp8(RingOf<kLayout>& ring, int steps, auto next_k_blocks) {
    constexpr int kColumns = 128, kSideBySide = Own::kColumns / kColumns;
    constexpr int kPieces = Own::kFragments * kSideBySide;
    static_assert(!kLayout.ping_pong() && kLayout.scheme.stage_k_bytes() <= 128);
    float piece[kColumns / 2] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage stage = ring.next_full();
      const int k_blocks = next_k_blocks();
#pragma unroll
      for (int p = 0; p < kPieces; ++p) {
        as_one_group(stage, k_blocks, [&](const Operands& operands, int k_block) {
          const uint64_t a = operands.a(p / kSideBySide, k_block);
          const uint64_t b = operands.b(p % kSideBySide * kColumns, k_block);
          k_block ? ptx::wgmma_fp8<kDtype, true>(piece, a, b)
                  : ptx::wgmma_fp8<kDtype, false>(piece, a, b);
        });
        ptx::wgmma_wait<0>();
        pin(piece);
        if (p == kPieces - 1) ring.release(stage);
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) {
          uint32_t& sum = sums[p * kColumns / 2 + i];
          ptx::pin(sum = __float_as_uint(__uint_as_float(sum) + piece[i]));
        }
      }
    }
  }

 private:
  static constexpr Operand kA = kLayout.a_along_k(), kB = kLayout.b_along_k();

  // The descriptors of one tap. With a halo, its rows start a line below those of the last.
  struct Operands {
    uint64_t first_a, first_b;
    int tap;

    __device__ uint64_t a(int fragment, int k_block) const {
      const int row = fragment * kFragmentRows + tap * kRegionWidth;
      return ptx::advance_descriptor(first_a, Operand(kA).offset(row, k_block));
    }
    __device__ uint64_t b(int column, int k_block) const {
      return ptx::advance_descriptor(first_b, Operand(kB).offset(tap * kB.rows + column, k_block));
    }
  };

  // Calls issue(operands, k_block) for each tap's first `k_blocks`. ptxas would serialise a group
  // that had a branch in it, so each count has its own.
  template <int kKBlocks = kLayout.k_blocks()>
  __device__ void as_one_group(const Stage& stage, int k_blocks, auto issue) const {
    if constexpr (kKBlocks > 1) {
      if (k_blocks != kKBlocks) return as_one_group<kKBlocks - 1>(stage, k_blocks, issue);
    }
    const uint64_t a = descriptor_of<kA>(stage.a, Own::first_row());
    const uint64_t b = descriptor_of<kB>(stage.b, Own::first_column());
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kLayout.k_taps * kKBlocks; ++i)
      issue(Operands{a, b, i / kKBlocks}, i % kKBlocks);
    ptx::wgmma_commit();
  }

  __device__ static void pin(auto& values) {
#pragma unroll
    for (auto& value : values) ptx::pin(value);
  }
};

}  // namespace jaxconv::cuda::hopper
