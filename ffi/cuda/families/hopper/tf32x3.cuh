// Full float32 in all three operations, as three products of tf32 limbs (common/limbs.cuh).
//
//   A --TMA--> stage --> registers --> limbs --+
//                                              +--wgmma--> recent sums --promote--> sums
//   B ---------> a stage's two limbs ----------+
//
// The weights' limbs come from the workspace (weight_limbs.cuh). In backward-weight B is dy, whose
// limbs the helpers make while they transpose it (tf32.cuh).
#pragma once

#include "cuda/common/limbs.cuh"
#include "cuda/families/hopper/convolve.cuh"
#include "cuda/families/hopper/weight_gradient.cuh"

namespace jaxconv::cuda::hopper {

// As SquareReader, for an A that lies along K. ldmatrix takes each float32 for two halves.
template <Layout kLayout>
class RowReader {
  static constexpr int kSpan = kLayout.a_along_k().span;

 public:
  __device__ explicit RowReader(const Partition<kLayout>& partition) {
    const int lane = ptx::lane_index();
    offset_ = swizzled((partition.warp_row(0) + lane % kWarpRows) * kSpan + lane / 16 * 16, kSpan);
  }

  __device__ void read(float (&a)[4], const Stage& stage, int fragment, int k_block) const {
    uint32_t words[4];
    ptx::load_matrices<false>(
        words, stage.a + (offset_ ^ k_block * kKBlockBytes) + fragment * kFragmentRows * kSpan);
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = __uint_as_float(words[i]);
  }

 private:
  uint32_t offset_;
};

// A consumer's main loop. It must wait for a step's wgmmas before it can promote their sums, so
// the two consumers take turns: one multiplies while the other promotes, and reads its next A.
template <Layout kLayout, class Reader>
class ProductOfLimbs {
  static constexpr int kFragments = kLayout.fragments(), kKBlocks = kLayout.k_blocks();
  static constexpr Operand kB = kLayout.b_along_k();

 public:
  __device__ explicit ProductOfLimbs(Accumulator<kLayout>& total)
      : total_(total), recent_(total.warp), reader_(total) {}

  // `next_k_blocks()` says how many of a step's k-blocks count. The loop begins with the turn:
  // anywhere else, ptxas moves the wait for it up, and the arithmetic into the turn.
  __device__ void sum_over(RingOf<kLayout>& ring, int steps, auto next_k_blocks) {
    if (steps == 0) return;
    Stage stage = ring.next_full();
    read_limbs(stage);
#pragma unroll 1
    while (true) {
      const int k_blocks = next_k_blocks();
      ring.await_turn(total_.consumer());
      multiply(ring, stage, k_blocks);
      ring.release(stage);
      promote_recent();
      if (--steps == 0) return;
      read_limbs(stage = ring.next_full());
    }
  }

 private:
  using Fragments = float[kKBlocks][kFragments][4];

  __device__ void read_limbs(const Stage& stage) {
#pragma unroll
    for (int i = 0; i < kKBlocks * kFragments; ++i) {
      const int k = i / kFragments, f = i % kFragments;
      float values[4];
      reader_.read(values, stage, f, k);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto [high, low] = limbs_of(values[j]);
        high_[k][f][j] = high, low_[k][f][j] = low;
        ptx::pin(high_[k][f][j]), ptx::pin(low_[k][f][j]);
      }
    }
  }

  __device__ void promote_recent() {
#pragma unroll
    for (int i = 0; i < kFragments * Partition<kLayout>::kFragmentSums; ++i) {
      ptx::pin(recent_.sums[i]);
      promote(total_.sums[i], recent_.sums[i]);
      ptx::pin(recent_.sums[i]);
    }
  }

  template <int kCount = kKBlocks>
  __device__ void multiply(RingOf<kLayout>& ring, const Stage& stage, int k_blocks) {
    if constexpr (kCount > 1) {
      if (k_blocks < kCount) return multiply<kCount - 1>(ring, stage, k_blocks);
    }
    const uint64_t b_high = descriptor_of<kB>(stage.b, total_.first_column());
    const uint64_t b_low = ptx::advance_descriptor(b_high, Operand(kB).bytes());
    ptx::wgmma_fence();
    add<kCount>(low_, b_high);
    add<kCount>(high_, b_low);
    add<kCount>(high_, b_high);
    ptx::wgmma_commit();
    ring.pass_turn(total_.consumer());  // It also joins the lanes, so one can release the stage.
    ptx::wgmma_wait<0>();
  }

  template <int kCount>
  __device__ void add(const Fragments& a, uint64_t b) {
#pragma unroll
    for (int i = 0; i < kCount * kFragments; ++i) {
      const int k = i / kFragments, f = i % kFragments;
      ptx::wgmma_tf32(recent_.fragment(f), a[k][f],
                      ptx::advance_descriptor(b, Operand(kB).offset(0, k)));
    }
  }

  Accumulator<kLayout>& total_;
  Accumulator<kLayout> recent_;
  const Reader reader_;
  Fragments high_, low_;
};

template <Scheme kScheme>
struct ConvolveLimbsTile : ConvolveTile<Im2colRows<kScheme, kTf32x3>> {
  using Base = ConvolveTile<Im2colRows<kScheme, kTf32x3>>;
  using Base::Base, Base::kLayout;

  __device__ void multiply(RingOf<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    int block = this->first_channel_block();
    ProductOfLimbs<kLayout, RowReader<kLayout>>(accumulator).sum_over(ring, this->steps, [&] {
      return this->take_k_blocks(block);
    });
  }
};

template <Scheme kScheme>
struct WeightGradientLimbsTile : WeightGradientTile<Layout{kScheme, kTf32x3Weights}> {
  using Base = WeightGradientTile<Layout{kScheme, kTf32x3Weights}>;
  using Base::Base, Base::kLayout;

  __device__ void rework(RingOf<kLayout>& ring, int warp) const {
    constexpr int kLowLimb = Base::kB.bytes();
    this->transpose_b(ring, warp, [](uint32_t address, float4 values) {
      const Limbs x = limbs_of(values.x), y = limbs_of(values.y);
      const Limbs z = limbs_of(values.z), w = limbs_of(values.w);
      ptx::store_shared_16(address, {x.high, y.high, z.high, w.high});
      ptx::store_shared_16(address + kLowLimb, {x.low, y.low, z.low, w.low});
    });
  }

  __device__ void multiply(RingOf<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    constexpr int kAll = kLayout.k_blocks();
    ProductOfLimbs<kLayout, SquareReader<kLayout>>(accumulator).sum_over(ring, this->steps, [] {
      return kAll;
    });
  }
};

template <Scheme kScheme>
using ConvolveTf32x3 = Pipeline<ConvolveLimbsTile<kScheme>>;

template <Scheme kScheme>
using WeightGradientTf32x3 = Pipeline<WeightGradientLimbsTile<kScheme>>;

}  // namespace jaxconv::cuda::hopper
