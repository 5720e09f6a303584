// The Hopper kernel: a persistent, warp-specialised matrix product.
//
//   global --TMA--> ring --wgmma--> registers --epilogue--> staging buffer --TMA--> global
//         producers       \------------------ two consumer warpgroups ------------------/
//
// `Tile` says which product: it finds its place from an index, loads its operands, and multiplies
// them. The producers run ahead into the next tile while the consumers store this one.
#pragma once

#include "cuda/families/hopper/fragment.cuh"
#include "cuda/families/hopper/store.cuh"

namespace jaxconv::cuda::hopper {

template <class Tile>
struct Pipeline {
  using Arguments = Tile::Arguments;
  static constexpr Layout kLayout = Tile::kLayout;
  static constexpr int kThreads = hopper::kThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;

  __device__ static void run(const Arguments& arguments) {
    const int warp = ptx::warp_index();
    if (warp == 1 && ptx::elect_one()) Tile::prefetch_maps(arguments);
    RingOf<kLayout> ring;
    if (warp < kWarpgroupWarps) {
      ptx::shrink_registers<kProducerRegisters>();
      if (warp < Tile::kProducers && ptx::elect_one()) produce(arguments, ring, warp);
    } else {
      ptx::grow_registers<kConsumerRegisters>();
      consume(arguments, ring, warp - kWarpgroupWarps);
    }
  }

 private:
  // A block starts with 168 registers for each thread, and the counts may not total more.
  static constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;
  static_assert(kProducerRegisters + kConsumers * kConsumerRegisters <= (1 + kConsumers) * 168);

  __device__ static void for_each_tile(const Arguments& arguments, auto visit) {
    constexpr int kCluster = kLayout.scheme.cluster;
#pragma unroll 1
    for (int i = blockIdx.x / kCluster; i < arguments.schedule.total; i += gridDim.x / kCluster) {
      visit(Tile(arguments, i));
    }
  }

  __device__ static void produce(const Arguments& arguments, RingOf<kLayout>& ring, int producer) {
    for_each_tile(arguments, [&](const Tile& tile) { tile.load(ring, producer); });
    ring.drain();
  }

  __device__ static void consume(const Arguments& arguments, RingOf<kLayout>& ring, int warp) {
    const Output& output = arguments.output;
    StagedStore<kLayout> staged(warp);
    int owner = 1;
    for_each_tile(arguments, [&](const Tile& tile) {
      owner ^= 1;
      if (kLayout.ping_pong() && owner != warp / kWarpgroupWarps) return ring.skip(tile.steps);

      Accumulator<kLayout> accumulator{.warp = warp};
      if constexpr (Tile::kFuses) {
        const RowPixels pixels(output, tile, accumulator);
        pixels.prefetch_residual(output, tile.group, tile.column + accumulator.first_column());
        tile.multiply(ring, accumulator);
        accumulator.for_each_subtile(tile.column, output.columns, [&](auto& subtile) {
          subtile.pixels = pixels.of(subtile.fragment);
          finish(output, tile.group, subtile, [&] { staged.store(output, tile, subtile); });
        });
      } else {
        tile.multiply(ring, accumulator);
        accumulator.for_each_subtile(tile.column, output.columns,
                                     [&](auto& subtile) { staged.store(output, tile, subtile); });
      }
    });
    staged.drain();
  }
};

}  // namespace jaxconv::cuda::hopper
