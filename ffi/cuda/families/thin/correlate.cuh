// The weight gradient of a layer with a thin side. Reading the wide tensor is the cost. A block
// has one slice of its channels, and its share of the tiles.
//
//   thin --cp.async--> region --gather----> registers --mma--> sums of each warp
//   wide --cp.async--> region --ldmatrix--> registers          --shared memory--> result, or a part
#pragma once

#include "cuda/common/tile.cuh"
#include "cuda/families/thin/terms.cuh"

namespace jaxconv::cuda {

template <Scheme kScheme, Dtype kDtype>
struct Correlate {
  using Arguments = ThinArguments;
  static constexpr ThinLayout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    int part = blockIdx.x;
    const Slice slice{take_digit(part, a.slices) * kSlice, a.wide_channels};
    const Group group(a, take_digit(part, a.groups));
    const int first_place = take_digit(part, a.term_blocks) * a.term_warps.value * kRows;
    const auto [worker, term_warp] = a.term_warps.divmod(threadIdx.x / 32);

    // The sums of rows without a term are dropped.
    int offsets[kRows / 8];
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const int place = first_place + term_warp * kRows + 8 * i + ptx::mma_row();
      offsets[i] = Term<kDtype>(a, place).offset;
    }

    Sums sums;
    stream_tiles<kScheme.stages>(
        a.tiling, part, a.tile_step, ptx::shared_memory(),
        a.wide_region.bytes + a.thin_region.bytes,
        [&](const Tile& tile, char* stage) {
          copy_region<kDtype>(
              stage, a.wide_region, a.wide, tile.result,
              Slice{group.wide_channel + slice.first, group.wide_channel + slice.channels});
          copy_thin_region<kDtype>(stage + a.wide_region.bytes, a, tile, group);
        },
        [&](const Tile& tile, const char* stage) {
          multiply(sums, a, tile, group, stage, offsets, worker);
        });
    spread(sums);
    __syncthreads();
    finish(a, group, slice, first_place, part);
  }

 private:
  static constexpr int kRows = kScheme.partition.m, kSlice = kScheme.stage.n, kRun = 4;
  static constexpr int kStep = TermGather<kDtype>::kStep, kWidePitch = kLayout.wide_pitch(kDtype);
  using Sums = Accumulator<kDtype, kRows / 16, kSlice / 16>;

  __device__ static int workers(const Arguments& a) { return a.term_warps.divide(kLayout.warps()); }

  // A tile's rows are made of whole steps.
  __device__ static void multiply(Sums& sums, const Arguments& a, const Tile& tile, Group group,
                                  const char* stage, const int (&offsets)[kRows / 8], int worker) {
    const TilePhase phase(a.tiling, tile, 0);
    const char* thin = first_pixel<kDtype>(stage + a.wide_region.bytes, a, tile, group);
    const int window_step = a.tiling.axes[kWidth].step * a.pixels.pitch[kWidth];
#pragma unroll 1
    for (int first = worker * kStep; first < a.tiling.positions; first += workers(a) * kStep) {
      const Position start = position_in_tile(a.tiling, first);
      const int count = phase.holds(start) ? phase.positions[kWidth] - start.along[kWidth] : 0;
      const TermGather<kDtype> gather(
          [&](int k) { return k < count ? k * window_step : ~(k * window_step); });
      const char* window = thin + offset_in_region(a.pixels, start);
      Fragments<kRows / 16, kSlice / 16> operands;
#pragma unroll
      for (int n = 0; n < kSlice / 16; ++n) {
        read_wide(operands.b[n], stage + first * kWidePitch + 16 * n * size_of(kDtype));
      }
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) {
        gather.read(operands.a[m], window + offsets[2 * m], window + offsets[2 * m + 1]);
      }
      sums.add(operands);
    }
  }

  __device__ static void read_wide(uint32_t (&words)[4], const char* block) {
    if constexpr (size_of(kDtype) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* row = block + (i % 2 * 4 + ptx::mma_slot()) * kWidePitch;
        words[i] = reinterpret_cast<const uint32_t*>(row)[i / 2 * 8 + ptx::mma_row()];
      }
    } else {
      static_assert(size_of(kDtype) == 2);
      ptx::ldmatrix<true>(words,
                          block + threadIdx.x % 16 * kWidePitch + threadIdx.x % 32 / 16 * 16);
    }
  }

  __device__ static char* sum_at(int warp, int row, int column) {  // In the regions' place.
    return ptx::shared_memory() + (warp * kRows + row) * kLayout.sum_pitch() + 4 * column;
  }

  __device__ static void spread(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
#pragma unroll
      for (int n = 0; n < kSlice / 8; ++n) {
        const float* pair = sums.sums[i / 2][n / 2][n % 2] + i % 2 * 2;
        char* place = sum_at(threadIdx.x / 32, 8 * i + ptx::mma_row(), 8 * n + 2 * ptx::mma_slot());
        store_vector<Dtype::kFloat32>(place, {pair[0], pair[1]});
      }
    }
  }

  __device__ static void finish(const Arguments& a, Group group, Slice slice, int first_place,
                                int part) {
    const Epilogue& to = a.destination.epilogue;
    const int column = threadIdx.x * kRun % kSlice;
    const int rows = a.term_warps.value * kRows;
#pragma unroll 1
    for (int row = threadIdx.x * kRun / kSlice; row < rows; row += kThreads * kRun / kSlice) {
      const Term<kDtype> term(a, first_place + row);
      if (!term.exists) continue;
      float totals[kRun] = {};
#pragma unroll 1
      for (int warp = 0; warp < kLayout.warps(); warp += a.term_warps.value) {
        float sums[kRun];
        load_vector<Dtype::kFloat32>(sums, sum_at(warp, row, column));
#pragma unroll
        for (int i = 0; i < kRun; ++i) totals[i] += sums[i];
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int channel = slice(column + i);
        if (channel == kNoChannel) continue;
        if (!a.x_is_thin && isnan(totals[i]))
          totals[i] = sum_without_padding(a, group, term, channel, part);
        const int weight = group.weight + term.weight + channel * a.wide_stride;
        store_rounded(to.result, to.result_dtype, part * a.destination.part_stride + weight,
                      totals[i]);
      }
    }
  }

  // Where y is the thin one, a pixel at the edge of x also meets the zeros around dy, for the taps
  // whose windows never hold it. If it is not finite, that makes a NaN which does not belong.
  // So a sum that came out as NaN is made again from the products that exist.
  __device__ static float sum_without_padding(const Arguments& a, Group group,
                                              const Term<kDtype>& term, int channel, int part) {
    float sum = 0;
#pragma unroll 1
    for (uint32_t index = part; index < a.tiling.tiles && !isnan(sum); index += a.tile_step) {
      const Tile tile(a.tiling, index);
#pragma unroll 1
      for (int i = 0; i < a.tiling.positions && !isnan(sum); ++i) {
        Position position = position_in_tile(a.tiling, i);
        const Row x = row_in_tensor(a.wide_region, tile.result, position);
#pragma unroll
        for (int axis = 0; axis < kMaxRank; ++axis) {
          position.along[axis] += term.tap[axis] * a.tiling.axes[axis].spacing;
        }
        const Row dy = row_in_tensor(a.pixels, tile.source, position);
        if (!x.exists || !dy.exists) continue;
        const int64_t wide = int64_t(x.index) * (a.wide.row_bytes / size_of(kDtype));
        const int64_t thin = int64_t(dy.index) * a.all_thin_channels;
        sum += load_as_float(a.wide.data, kDtype, wide + group.wide_channel + channel) *
               load_as_float(a.thin.data, kDtype, thin + group.thin_channel + term.channel);
      }
    }
    return sum;
  }
};

}  // namespace jaxconv::cuda
