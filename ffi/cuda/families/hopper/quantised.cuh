// Forward and backward-data in int8 and fp8:
//
//   source -----------TMA--+
//   w --transpose.cuh-TMA--> ring --wgmma--> sums --slabs.cuh--> quantised_writer.cuh --> result
//
// In bytes, stages and loads are those of the 16-bit kernels, so a step does twice the work. 8-bit
// wgmma reads only along K, which is how backward-data finds its weights. Forward turns them first.
#pragma once

#include "cuda/common/quantised_writer.cuh"
#include "cuda/families/hopper/convolve.cuh"
#include "cuda/families/hopper/quantised.h"
#include "cuda/families/hopper/quantised_accumulator.cuh"
#include "cuda/families/hopper/slabs.cuh"

namespace jaxconv::cuda::hopper {

template <class Rows, bool kHasFp8>
class QuantisedTile : public ConvolveTile<Rows> {
  using Base = ConvolveTile<Rows>;

 public:
  using Arguments = QuantisedArguments;
  using Base::kLayout, Base::steps;

  __device__ static void prefetch_maps(const Arguments& a) {
    ptx::prefetch_map(a.input.map);
    ptx::prefetch_map(a.weights);
  }

  __device__ QuantisedTile(const Arguments& a, int index) : Base(a, index), a_(a) {}

  __device__ void multiply(RingOf<kLayout>& ring, QuantisedAccumulator<kLayout>& sums) const {
    using enum Dtype;
    int block = this->first_channel_block();
    const auto next_k_blocks = [&] { return this->take_k_blocks(block); };
    if (!kHasFp8 || a_.dtype == kInt8) {
      sums.sum_int8(ring, steps, next_k_blocks);
    } else if constexpr (kHasFp8) {
      a_.dtype == kFloat8E4M3Fn ? sums.template sum_fp8<kFloat8E4M3Fn>(ring, steps, next_k_blocks)
                                : sums.template sum_fp8<kFloat8E5M2>(ring, steps, next_k_blocks);
    }
  }

 private:
  const Arguments& a_;
};

// As SlabExit wants them.
template <bool kHasFp8>
struct QuantisedRunSteps {
  __device__ static void for_each_operand(const QuantisedArguments& a, auto visit) {
    visit(a.destination.epilogue.residual, float_size(a.quantised.output_dtype));
  }

  template <int kRuns>
  __device__ static void finish(const QuantisedArguments& a, const auto& tile,
                                const Runs<kRuns>& runs, float (&sums)[kRuns * kRun]) {
    Row rows[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) rows[i] = {runs.pixels[i], runs.is_inside(i)};
    const int column = tile.group * a.output.columns + runs.channel;
    const RunPlace place{tile.split, column, kRun,
                         a.output.channel_period.divmod(column).remainder};
    QuantisedFragment<kRuns, kRun, true, kHasFp8>{sums, rows, a.destination, a.quantised, place}
        .finish();
  }
};

template <class Rows, bool kHasFp8, class Tile = QuantisedTile<Rows, kHasFp8>>
using QuantisedPipeline =
    Pipeline<Tile, SlabExit<Tile, QuantisedRunSteps<kHasFp8>, QuantisedAccumulator<Rows::kLayout>,
                            kQuantisedRuns>>;

template <Scheme kScheme>
using Convolve8Bits = QuantisedPipeline<Im2colRows<kScheme>, true>;

template <Scheme kScheme>
using ConvolveInt8 = QuantisedPipeline<Im2colRows<kScheme>, false>;

template <Scheme kScheme>
using ConvolveInt8Halo = QuantisedPipeline<HaloRows<kScheme, kImageHalo>, false>;

}  // namespace jaxconv::cuda::hopper
