// The Hopper kernel: a persistent, warp-specialised matrix product.
//
//   global --TMA--> ring --wgmma--> registers --epilogue--> staging buffers --TMA--> global
//         producers       \------------------ two consumer warpgroups -------------------/
//
// `Tile` says which product: it finds its place from an index, loads its operands, and multiplies
// them. The producers run ahead into the next tile while the consumers store this one.
#pragma once

#include "cuda/common/ptx/grid.cuh"
#include "cuda/families/hopper/fragment.cuh"

namespace jaxconv::cuda::hopper {

template <class Tile>
struct Pipeline {
  using Arguments = Tile::Arguments;
  static constexpr Layout kLayout = Tile::kLayout;
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = 1;

  __device__ __forceinline__ static void run(const Arguments& arguments) {
    const int warp = ptx::warp_index();
    if (warp == 1 && ptx::elect_one()) Tile::prefetch_maps(arguments);
    if (Tile::kFuses && warp == 2 && ptx::elect_one()) Staging<Tile>::init_barriers();
    RingOf<kLayout> ring(arguments.buffering.stages);
    ptx::wait_for_previous_kernel();
    if (warp < kWarpgroupWarps) {
      ptx::shrink_registers<kProducerRegisters>();
      if (warp < Tile::kProducers && ptx::elect_one()) produce(arguments, ring, warp);
    } else if (!kLayout.transposes || warp < kWarpgroupWarps + kConsumerWarps) {
      ptx::grow_registers<kConsumerRegisters>();
      consume(arguments, ring, warp - kWarpgroupWarps);
    } else if constexpr (kLayout.transposes) {
      ptx::shrink_registers<kTransposerRegisters>();
      for_each_tile(arguments,
                    [&](const Tile& tile, bool) { tile.transpose(ring, warp % kWarpgroupWarps); });
    }
  }

 private:
  // A block starts with an equal share of 65536 registers, and the counts may not total more.
  static constexpr int kProducerRegisters = 24, kTransposerRegisters = kLayout.transposes ? 56 : 0;
  static constexpr int kConsumerRegisters = kLayout.transposes ? 216 : 240;
  static_assert(kProducerRegisters + kTransposerRegisters + kConsumers * kConsumerRegisters <=
                65536 / kThreads / 8 * 8 * (kThreads / 128));

  // Calls visit(tile, whether it is the block's last).
  __device__ static void for_each_tile(const Arguments& arguments, auto visit) {
    constexpr int kCluster = kLayout.scheme.cluster;
    const int total = arguments.schedule.total, clusters = gridDim.x / kCluster;
#pragma unroll 1
    for (int i = blockIdx.x / kCluster; i < total; i += clusters) {
      visit(Tile(arguments, i), i + clusters >= total);
    }
  }

  __device__ static void produce(const Arguments& arguments, RingOf<kLayout>& ring, int producer) {
    for_each_tile(arguments, [&](const Tile& tile, bool) { tile.load(ring, producer); });
    ptx::let_next_kernel_start();
    // A block may not exit while its peers can still arrive on its barriers.
    if constexpr (kLayout.scheme.cluster > 1) ring.drain();
  }

  __device__ static void consume(const Arguments& arguments, RingOf<kLayout>& ring, int warp) {
    const Output& output = arguments.output;
    Staging<Tile> staging(output, arguments.buffering, warp);
    int owner = 1;
    for_each_tile(arguments, [&](const Tile& tile, bool is_last) {
      owner ^= 1;
      if (kLayout.ping_pong() && owner != warp / kWarpgroupWarps) return ring.skip(tile.steps);

      Accumulator<kLayout> accumulator(warp);
      const auto multiply = [&] {
        tile.multiply(ring, accumulator);
        if (is_last) staging.take_over(ring);
      };
      if constexpr (Tile::kFuses) {
        const int channel = tile.group * output.columns + tile.column + accumulator.first_column();
        const EpilogueSteps<ChannelsInLanes<kLayout>> steps(output.epilogue, output.channel_period,
                                                            channel);
        if (output.epilogue.residual) staging.prefetch_residual(tile);
        multiply();
        steps.finish(TileFragment<Tile>{accumulator.sums, accumulator, tile, staging});
      } else {
        multiply();
        staging.store(tile, accumulator.sums);
      }
    });
    staging.drain();
  }
};

}  // namespace jaxconv::cuda::hopper
