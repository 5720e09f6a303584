// Forward and backward-data for groups of 2, 4 or 8 channels. A block keeps one slice of the
// weights, and streams tiles past it.
//
//   source --cp.async--> region --> registers --mma--> sums --transpose, epilogue--> result
#pragma once

#include "cuda/common/halo/rows.cuh"
#include "cuda/common/ptx/warp.cuh"
#include "cuda/common/writer.cuh"
#include "cuda/families/grouped/products.cuh"

namespace jaxconv::cuda {

template <Scheme kScheme, Dtype kDtype>
struct Grouped {
  using Arguments = GroupedArguments;
  static constexpr GroupedLayout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    const auto [first_tile, slice_index] = a.slices.divmod(blockIdx.x);
    const Slice slice{slice_index * kSlice, a.destination.channels};
    stage_taps(a);
    with_product(a, [&]<class Product>() { stage_weights<Product>(a, slice); });
    stream_tiles<kScheme.stages>(
        a.tiling, first_tile, a.tile_step, ptx::shared_memory() + a.tile_offset, a.region.bytes,
        [&](const Tile& tile, char* region) {
          copy_region<kDtype>(region, a.region, a.source, tile.source, slice);
        },
        [&](const Tile& tile, const char* region) { convolve(a, tile, slice, region); });
  }

 private:
  static constexpr int kSlice = kLayout.slice_bytes() / size_of(kDtype);
  static constexpr int kRows = kScheme.partition.m, kColumns = kScheme.partition.n;  // Of one warp.
  static constexpr int kWarpsAcross = kSlice / kColumns;
  static_assert(kColumns == kOctetsInWarp * kOctet && size_of(kDtype) >= 2);

  using Rows = LaneRows<kRows / 8>;

  __device__ static void with_product(const Arguments& a, auto body) {
    if (a.group_channels == 2) {
      body.template operator()<TwoChannelProduct<kDtype, kRows>>();
    } else {
      body.template operator()<HalfOctetProduct<kDtype, kRows>>();
    }
  }

  __device__ static int all_steps(const Arguments& a) { return a.tiling.phases * a.steps.value; }
  __device__ static char* weights() { return ptx::shared_memory(); }
  __device__ static GroupedTap* taps(const Arguments& a) {
    return reinterpret_cast<GroupedTap*>(weights() + a.taps_offset);
  }

  __device__ static void stage_taps(const Arguments& a) {
    for (int i = threadIdx.x; i < 4 * all_steps(a); i += kThreads) {
      const auto [phase, step] = a.steps.divmod(i / 4);
      taps(a)[i] = tap_of_phase(a, phase, 4 * step + i % 4, evenly_spaced(a.region));
    }
    __syncthreads();
  }

  template <class Product>
  __device__ static void stage_weights(const Arguments& a, Slice slice) {
    constexpr int kPairs = kLayout.weight_step_bytes(Product::kWidestGroup) / kFragmentPairBytes;
    stage_fragment_pairs<kDtype, kThreads>(
        weights(), all_steps(a) * kPairs, a.rhs.data, [&](int pair, int word, int element) {
          const int tap = taps(a)[pair / kPairs * 4 + ptx::mma_slot()].number;
          const auto [from, to] =
              Product::weight_in(pair % kPairs, word, element, a.group_channels);
          const int row = (a.transposed ? to : from) & (a.group_channels - 1);
          const int column = slice(a.transposed ? from : to);
          if (tap == kAbsent || column == kNoChannel) return kAbsent;
          return (tap * a.group_channels + row) * slice.channels + column;
        });
  }

  __device__ static void convolve(const Arguments& a, const Tile& tile, Slice slice,
                                  const char* region) {
    const int warp = ptx::warp_index(), across = warp % kWarpsAcross;
    share_positions(a.tiling.positions, a.tiling.phases, kRows, warp / kWarpsAcross,
                    kThreads / 32 / kWarpsAcross, [&](int phase, int first) {
                      const Rows rows(a.tiling, TilePhase(a.tiling, tile, phase), a.region,
                                      region + across * kColumns * size_of(kDtype), first);
                      float runs[kRows / 8][kOctet];
                      with_product(a, [&]<class Product>() {
                        Product::multiply(runs, rows.windows, a.group_channels, [&](auto add_step) {
                          for_each_step<Product>(a, phase, across, add_step);
                        });
                      });
                      const int channel =
                          unhoisted(slice.first) + across * kColumns + ptx::mma_slot() * kOctet;
                      Writer<kDtype, kOctet>(a.destination, 0, channel, slice.channels - channel)
                          .write(runs, rows);
                    });
  }

  // Gives `add_step` the warp's weights, the offset of the lane's tap, and a mask for its pixels.
  template <class Product>
  __device__ static void for_each_step(const Arguments& a, int phase, int across, auto add_step) {
    constexpr int kWarpBytes = kLayout.weight_step_bytes(Product::kWidestGroup) / kWarpsAcross;
#pragma unroll 1
    for (int step = phase * a.steps.value; step < (phase + 1) * a.steps.value; ++step) {
      const GroupedTap* four = taps(a) + 4 * step;
      const int offset = four[ptx::mma_slot()].offset;
      const char* pairs = weights() + (step * kWarpsAcross + across) * kWarpBytes;
      if (four[3].offset != kAbsent) {
        add_step(pairs, offset, ~0u);
      } else if (four[0].offset != kAbsent) {
        // Lanes without a tap join in the first one's reads, which is free, and mask them.
        const bool absent = offset == kAbsent;
        add_step(pairs, absent ? four[0].offset : offset, unhoisted(absent ? 0 : ~0));
      }
    }
  }
};

}  // namespace jaxconv::cuda
