// The Hopper kernel: a persistent, warp-specialised matrix product.
//
//   global --TMA--> ring --wgmma--> registers --epilogue--> staging buffers --TMA--> global
//         producers       \------------------ two consumer warpgroups -------------------/
//
// `Tile` says which product: it finds its place from an index, loads its operands, and multiplies
// them. `Exit` finishes and stores the sums. The producers run ahead into the next tile meanwhile.
// In some kernels a warpgroup of helpers reworks each stage before the consumers read it.
#pragma once

#include "cuda/common/ptx/grid.cuh"
#include "cuda/families/hopper/staged_exit.cuh"

namespace jaxconv::cuda::hopper {

template <class Tile, class Exit = StagedExit<Tile>>
struct Pipeline {
  using Arguments = Tile::Arguments;
  static constexpr Layout kLayout = Tile::kLayout;
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = 1;

  __device__ __forceinline__ static void run(const Arguments& arguments) {
    const int warp = ptx::warp_index();
    if (warp == 1 && ptx::elect_one()) Tile::prefetch_maps(arguments);
    if constexpr (Exit::kHasBarriers) {
      if (warp == 2 && ptx::elect_one()) Exit::init_barriers();
    }
    RingOf<kLayout> ring(arguments.buffering.stages);
    ptx::wait_for_previous_kernel();
    if (warp < kWarpgroupWarps) {
      ptx::shrink_registers<kRegisters.producer>();
      if (warp < Tile::kProducers && ptx::elect_one()) produce(arguments, ring, warp);
    } else if (!kLayout.has_helpers() || warp < kWarpgroupWarps + kConsumerWarps) {
      ptx::grow_registers<kRegisters.consumer>();
      consume(arguments, ring, warp - kWarpgroupWarps);
    } else if constexpr (kLayout.has_helpers()) {
      ptx::shrink_registers<kRegisters.helper>();
      for_each_tile(arguments,
                    [&](const Tile& tile, bool) { tile.rework(ring, warp % kWarpgroupWarps); });
    }
  }

 private:
  static constexpr Registers kRegisters = kLayout.registers();
  static_assert(kRegisters.producer + kRegisters.helper + kConsumers * kRegisters.consumer <=
                65536 / kThreads / 8 * 8 * (kThreads / 128));

  // Calls visit(tile, whether it is the block's last).
  __device__ __forceinline__ static void for_each_tile(const Arguments& arguments, auto visit) {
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

  __device__ __forceinline__ static void consume(const Arguments& arguments, RingOf<kLayout>& ring,
                                                 int warp) {
    Exit exit(arguments, warp);
    int owner = 1;
    // In a function of its own, wgmma would be serialised.
    for_each_tile(arguments, [&](const Tile& tile, bool is_last) __attribute__((always_inline)) {
      owner ^= 1;
      if (kLayout.ping_pong() && owner != warp / kWarpgroupWarps) return ring.skip(tile.steps);
      exit.run(tile, ring, is_last);
    });
    exit.drain();
  }
};

}  // namespace jaxconv::cuda::hopper
