// What a consumer of the plain kernels does with a tile: it multiplies, finishes the sums in its
// registers, and sends them through the staging buffers.
#pragma once

#include "cuda/families/hopper/fragment.cuh"

namespace jaxconv::cuda::hopper {

template <class Tile>
class StagedExit {
  static constexpr Layout kLayout = Tile::kLayout;

 public:
  static constexpr bool kHasBarriers = Tile::kFuses;  // For the residual.

  // For one thread, before the block's first barrier.
  __device__ static void init_barriers() { Staging<Tile>::init_barriers(); }

  __device__ StagedExit(const Tile::Arguments& arguments, int warp)
      : output_(arguments.output), staging_(output_, arguments.buffering, warp), warp_(warp) {}

  __device__ __forceinline__ void run(const Tile& tile, RingOf<kLayout>& ring, bool is_last) {
    Accumulator<kLayout> accumulator(warp_);
    const auto multiply = [&] {
      tile.multiply(ring, accumulator);
      if (is_last) staging_.take_over(ring);
    };
    if constexpr (Tile::kFuses) {
      const int channel = tile.group * output_.columns + tile.column + accumulator.first_column();
      const EpilogueSteps<ChannelsInLanes<kLayout>> steps(output_.epilogue, output_.channel_period,
                                                          channel);
      if (output_.epilogue.residual) staging_.prefetch_residual(tile);
      multiply();
      steps.finish(TileFragment<Tile>{accumulator.sums, accumulator, tile, staging_});
    } else {
      multiply();
      staging_.store(tile, accumulator.sums);
    }
  }

  __device__ static void drain() { Staging<Tile>::drain(); }

 private:
  const Output& output_;
  Staging<Tile> staging_;
  const int warp_;
};

}  // namespace jaxconv::cuda::hopper
