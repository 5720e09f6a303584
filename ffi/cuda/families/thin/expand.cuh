// Thin to wide: a stem's forward pass, or backward-data from a few channels. Writing the result is
// the cost. A block keeps one slice of the weights, and streams tiles past it.
//
//   thin --cp.async--> region --gather--> registers --mma--> sums --epilogue--> wide
#pragma once

#include "cuda/common/halo/rows.cuh"
#include "cuda/common/writer.cuh"
#include "cuda/families/thin/terms.cuh"

namespace jaxconv::cuda {

template <Scheme kScheme, Dtype kDtype>
struct Expand {
  using Arguments = ThinArguments;
  static constexpr ThinLayout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    int first_tile = blockIdx.x;
    const int first_channel = take_digit(first_tile, a.slices) * kSlice;
    const Group group(a, take_digit(first_tile, a.groups));
    stage_weights(a, group, first_channel);
    stream_tiles<kScheme.stages>(
        a.tiling, first_tile, a.tile_step, ptx::shared_memory() + a.tile_offset,
        a.thin_region.bytes,
        [&](const Tile& tile, char* region) { copy_thin_region<kDtype>(region, a, tile, group); },
        [&](const Tile& tile, const char* region) {
          const TilePhase phase(a.tiling, tile, 0);
#pragma unroll 1
          for (int first = threadIdx.x / 32 * kRows; first < a.tiling.positions;
               first += kScheme.stage.m) {
            const Rows rows(a.tiling, phase, a.pixels, first_pixel<kDtype>(region, a, tile, group),
                            unhoisted(first));
            Sums sums = {};
            multiply(sums, a, rows);
            finish(sums, a, rows, group, unhoisted(first_channel));
          }
        });
  }

 private:
  static constexpr int kRows = kScheme.partition.m, kSlice = kScheme.stage.n, kPairs = kSlice / 16;
  static constexpr int kStep = TermGather<kDtype>::kStep, kInWord = TermGather<kDtype>::kInWord;
  using Rows = LaneRows<kRows / 8>;
  using Sums = float[kRows / 16][2 * kPairs][4];

  // The weights' columns are shuffled so that each lane's sums are runs of 16 bytes of the result.
  static constexpr int kRun = 16 / size_of(kDtype), kFragmentsInRun = kRun / 2;
  __device__ static int channel_of(int fragment, int column) {
    return (fragment / kFragmentsInRun * 4 + column / 2) * kRun + fragment % kFragmentsInRun * 2 +
           column % 2;
  }

  // The terms' offsets follow the weights.
  __device__ static int* offsets(const Arguments& a) {
    return reinterpret_cast<int*>(ptx::shared_memory() + a.k_steps * kLayout.weight_step_bytes());
  }

  __device__ static void stage_weights(const Arguments& a, Group group, int first_channel) {
    int* weights = offsets(a) + a.k_steps * kStep;
    for (int k = threadIdx.x; k < a.k_steps * kStep; k += kThreads) {
      const Term<kDtype> term(a, k);
      offsets(a)[k] = term.exists ? term.offset : ~term.offset;
      weights[k] = term.exists ? group.weight + term.weight : kAbsent;
    }
    __syncthreads();
    stage_fragment_pairs<kDtype, kThreads>(
        ptx::shared_memory(), a.k_steps * kPairs, a.weights, [&](int pair, int word, int element) {
          const int k =
              pair / kPairs * kStep + (word % 2 * 4 + ptx::mma_slot()) * kInWord + element;
          const int channel =
              first_channel + channel_of(pair % kPairs * 2 + word / 2, ptx::mma_row());
          const bool exists = weights[k] != kAbsent && channel < a.wide_channels;
          return exists ? weights[k] + channel * a.wide_stride : kAbsent;
        });
  }

  __device__ static void multiply(Sums& sums, const Arguments& a, const Rows& rows) {
#pragma unroll 1
    for (int step = 0; step < a.k_steps; ++step) {
      const TermGather<kDtype> gather([&](int k) { return offsets(a)[step * kStep + k]; });
      uint32_t fragments[kRows / 16][4];
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) {
        gather.read(fragments[m], rows.windows[2 * m], rows.windows[2 * m + 1]);
      }
      multiply_by_pairs<kDtype, kRows / 16, kPairs>(
          sums, fragments, ptx::shared_memory() + step * kLayout.weight_step_bytes());
    }
  }

  __device__ static void finish(const Sums& sums, const Arguments& a, const Rows& rows, Group group,
                                int first_channel) {
#pragma unroll
    for (int fragment = 0; fragment < 2 * kPairs; fragment += kFragmentsInRun) {
      float runs[kRows / 8][kRun];
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i) {
#pragma unroll
        for (int c = 0; c < kRun; ++c)
          runs[i][c] = sums[i / 2][fragment + c / 2][i % 2 * 2 + c % 2];
      }
      const int channel = first_channel + channel_of(fragment, 2 * ptx::mma_slot());
      Writer<kDtype, kRun>(a.destination, 0, group.wide_channel + channel,
                           a.wide_channels - channel)
          .write(runs, rows);
    }
  }
};

}  // namespace jaxconv::cuda
