// Backward-weight of a layer with a prologue, which helpers apply to x again as it lands.
#pragma once

#include "cuda/families/hopper/rework.cuh"
#include "cuda/families/hopper/value_steps.cuh"
#include "cuda/families/hopper/weight_gradient.cuh"

namespace jaxconv::cuda::hopper {

template <Layout kTileLayout>
class FusedWeightTile : public WeightGradientTile<kTileLayout> {
  using Base = WeightGradientTile<kTileLayout>;
  using Base::a_;

 public:
  using Base::Base, Base::first_step, Base::kA, Base::kLayout, Base::steps;

  __device__ void rework(RingOf<kLayout>& ring, int warp) const {
#pragma unroll 1
    for (int step = first_step; step < first_step + steps; ++step) {
      SightOf<kLayout> sight(a_.rework, a_.traversal, Base::position_of(step), warp);
      ring.rework_next([&](const Stage& stage) {
#pragma unroll 1
        for (int chunk = 0; chunk < kA.chunks; ++chunk) {
          const auto source = Base::source_of(chunk);
          sight.look(source.offset);
          Reworker<kLayout, PrologueSteps>(a_.rework, source.channel, warp)
              .rewrite(stage.a + chunk * kA.chunk_bytes(), sight, a_.image_steps.divide(step),
                       false);
        }
        ptx::fence_async_proxy();
      });
    }
  }

  __device__ void multiply(RingOf<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    Base::template multiply_as<kFusedDtype>(ring, accumulator);
  }
};

template <Scheme kScheme>
using FusedWeightGradient = Pipeline<FusedWeightTile<Layout{kScheme, kFusedWeights}>>;

template <Scheme kScheme>
using FusedWeightGradientHalo = Pipeline<FusedWeightTile<Layout{kScheme, kFusedWeightsHalo}>>;

}  // namespace jaxconv::cuda::hopper
