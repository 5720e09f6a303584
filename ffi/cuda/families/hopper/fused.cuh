// Forward and backward-data with the steps that the plain kernels have no room for:
//
//   state --TMA--+
//   source --TMA--> ring --helpers: rework.cuh--> ring --wgmma--> sums --slabs.cuh--> results
//
// The sum is linear, so a tile takes its steps over the source, and then those over the state. Each
// sees zeros where the other has its pixels, and leaves out the taps that see nothing else.
#pragma once

#include "cuda/families/hopper/convolve.cuh"
#include "cuda/families/hopper/gradient_steps.cuh"
#include "cuda/families/hopper/rework.cuh"
#include "cuda/families/hopper/slabs.cuh"
#include "cuda/families/hopper/value_steps.cuh"

namespace jaxconv::cuda::hopper {

template <class Rows, class OnLoad>
class FusedTile : public ConvolveTile<Rows> {
  using Base = ConvolveTile<Rows>;

 public:
  using Arguments = FusedArguments;
  using Base::column, Base::kLayout, Base::phase, Base::row;

  const int index;
  int steps;  // Over both.

  __device__ static void prefetch_maps(const Arguments& a) {
    ptx::prefetch_map(a.input.map);
    ptx::prefetch_map(a.weights);
  }

  __device__ FusedTile(const Arguments& a, int index)
      : Base(a, index), index(index), steps(Base::steps), a_(a) {
    if (has_state()) steps += over_state().steps;
  }

  // A tile's rows lie in one image, if any step tells images apart.
  __device__ int image() const { return a_.image_tiles.divide(index); }

  __device__ void load(RingOf<kLayout>& ring, int producer) const {
    if (producer == 1) {
      Base::load_weights(ring);
      if (has_state()) over_state().load_weights(ring);
      return;
    }
    Base::load_source(ring, a_.input, a_.gather.traversal, [&](int channel, const Pixel& corner) {
      if (!kLayout.reads_second() || !a_.prefetches_second) return;
      const auto [d, h, w] = corner.position;
      ptx::prefetch_to_l2(a_.second, {channel, w, h, d, corner.image});
    });
    if (has_state()) over_state().load_source(ring, a_.state, a_.state_gather.traversal);
  }

  __device__ void rework(RingOf<kLayout>& ring, int warp) const {
    using Helper = Reworker<kLayout, OnLoad>;
    int untouched = steps;  // The state is already past the prologue.
    if (a_.rework.is_needed) {
      if (OnLoad::kSums && index == blockIdx.x / kLayout.scheme.cluster)
        Helper::clear_sums(a_.rework, warp);
      SightOf<kLayout> sight(a_.rework, a_.gather.traversal, row, warp);
      Base::for_each_load([&](int channel, const int (&offset)[kMaxRank]) {
        sight.look(offset);
        const bool is_kept = keeps(channel, offset);
        Helper helper(a_.rework, channel, warp);
        ring.rework_next([&](const Stage& stage) {
          helper.rewrite(stage.a, sight, image(), is_kept);
          ptx::fence_async_proxy();
        });
        if (is_kept) helper.hand_in_sums();
      });
      untouched -= Base::steps;
    }
#pragma unroll 1
    for (; untouched > 0; --untouched) ring.rework_next([](const Stage&) {});
  }

  __device__ void multiply(RingOf<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    if (Base::weights_lie_along_k()) {
      Base::template multiply_as<kFusedDtype, kLayout.b_along_k()>(ring, accumulator, steps);
    } else {
      Base::template multiply_as<kFusedDtype, kLayout.b_across_k()>(ring, accumulator, steps);
    }
  }

 private:
  __device__ bool has_state() const { return kLayout.fuses == Fuses::kValue && a_.has_state; }

  __device__ Base over_state() const {
    Base part = *this;
    part.take_taps_of(a_.state_gather);
    return part;
  }

  // Whether the load reads the tile's own positions, in the first phase. The column tiles take its
  // blocks of channels in turn.
  __device__ bool keeps(int channel, const int (&offset)[kMaxRank]) const {
    const int turn =
        a_.schedule.column_tiles.divmod(channel / (kLayout.tap_k_bytes() / 2)).remainder;
    bool is_own = phase == 0 && turn * kLayout.scheme.stage.n == column;
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      is_own &= (kLayout.has_halo() && i == 1) || offset[i] + a_.gather.traversal.lower[i] == 0;
    }
    return is_own;
  }

  const Arguments& a_;
};

template <class Rows, template <int> class StepsOf>
struct FusedParts {
  using Steps = StepsOf<Rows::kLayout.slab().row_lanes()>;
  using Tile = FusedTile<Rows, typename Steps::OnLoad>;
  using Kernel = Pipeline<Tile, SlabExit<Tile, Steps>>;
};

template <Scheme kScheme>
using FusedValue = FusedParts<Im2colRows<kScheme, kFusedValue>, ValueSteps>::Kernel;

template <Scheme kScheme>
using FusedValueHalo = FusedParts<HaloRows<kScheme, kFusedValueHalo>, ValueSteps>::Kernel;

template <Scheme kScheme>
using Gated = FusedParts<Im2colRows<kScheme, kGated>, GateSteps>::Kernel;

template <Scheme kScheme>
using GatedHalo = FusedParts<HaloRows<kScheme, kGatedHalo>, GateSteps>::Kernel;

}  // namespace jaxconv::cuda::hopper
