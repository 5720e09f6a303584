// Depthwise backward-weight. A block has one slice of the channels, and its share of the tiles.
//
//   x, dy --cp.async--> two regions --> a run of taps in each thread, summed over all its strips
//   workers' sums --shared memory--> result, or one part of it
#pragma once

#include "cuda/common/writer.cuh"
#include "cuda/families/depthwise/pixels.cuh"

namespace jaxconv::cuda {

template <Scheme kScheme, Dtype kDtype>
struct DepthwiseWeight {
  using Arguments = DepthwiseWeightArguments;
  static constexpr DepthwiseLayout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    int part = blockIdx.x;
    const Slice slice{take_digit(part, a.slices) * kSlice, a.destination.channels};
    const int first_run = take_digit(part, a.run_blocks) * a.runs_in_block.value;
    const auto [worker, own_run] = a.runs_in_block.divmod(team());
    const bool works = worker < a.workers && first_run + own_run < a.runs;
    const int run_offset = Run(a, first_run + own_run).offset;

    float sums[kMostTaps][kRun] = {};
    stream_tiles<kScheme.stages>(
        a.tiling, part, a.splits, ptx::shared_memory(), a.x_region.bytes + a.dy_region.bytes,
        [&](const Tile& tile, char* stage) {
          copy_region<kDtype>(stage, a.x_region, a.x, tile.source, [&](int i) {
            return slice(i) == kNoChannel ? kNoChannel : a.multiplier.divide(slice(i));
          });
          copy_region<kDtype>(stage + a.x_region.bytes, a.dy_region, a.dy, tile.result, slice);
        },
        [&](const Tile& tile, const char* stage) {
          if (works) add_strips(sums, a, TilePhase(a.tiling, tile, 0), stage, worker, run_offset);
        });

#pragma unroll
    for (int t = 0; t < kMostTaps; ++t) store_vector<Dtype::kFloat32>(sums_of(team(), t), sums[t]);
    __syncthreads();
    finish(a, slice, first_run, part);
  }

 private:
  static constexpr int kMostTaps = kScheme.partition.k, kRun = kScheme.partition.n;
  static constexpr int kSlice = kScheme.stage.n, kPixelBytes = kSlice * size_of(kDtype);
  static_assert(kMostTaps == run_of_taps(100));

  struct Run {
    int offset;  // In x's region.
    int first_tap, taps;

    __device__ Run(const Arguments& a, int index) {
      const auto& [depth, height, width] = a.tiling.axes;
      const int w = take_digit(index, a.runs_in_row) * a.run_taps;
      const auto [d, h] = a.filter_height.divmod(index);
      offset = d * depth.spacing * a.x_region.pitch[kDepth] +
               h * height.spacing * a.x_region.pitch[kHeight] + w * width.spacing * kPixelBytes;
      first_tap = index * width.kernel + w;
      taps = width.kernel - w;  // The last run of a row may sum more, which are dropped.
    }
  };

  __device__ static int team() { return threadIdx.x / kLayout.lanes(); }
  __device__ static int lane_channel() { return threadIdx.x % kLayout.lanes() * kRun; }
  __device__ static char* sums_of(int team, int tap) {  // In the regions' place.
    return ptx::shared_memory() + ((team * kMostTaps + tap) * kSlice + lane_channel()) * 4;
  }

  __device__ static void add_strips(float (&sums)[kMostTaps][kRun], const Arguments& a,
                                    const TilePhase& phase, const char* stage, int worker,
                                    int run_offset) {
    stage += lane_channel() * size_of(kDtype);
#pragma unroll 1
    for (int strip = worker; strip < count_strips(a.tiling, a.strips); strip += a.workers) {
      const Position start = strip_start(a.tiling, a.strips, a.strip_positions, strip);
      if (!phase.holds(start)) continue;
      const auto [d, h, w] = start.along;
      const char* x = stage + offset_in_region(a.x_region, start) + run_offset;
      const char* dy = stage + a.x_region.bytes + d * a.dy_region.pitch[kDepth] +
                       h * a.dy_region.pitch[kHeight] + w * kPixelBytes;
      // Not a position more: a zero of dy would still let a NaN of x through.
      const int count = min(a.strip_positions, phase.positions[kWidth] - w);
      with_run_of(a.run_taps, [&]<int kTaps>() {
        add_strip<kTaps>(sums, a.tiling.axes[kWidth], x, dy, count);
      });
    }
  }

  template <int kTaps>
  __device__ static void add_strip(float (&sums)[kMostTaps][kRun], const TileAxis& width,
                                   const char* x, const char* dy, int count) {
    float window[kTaps][kRun], gradient[kRun];
    if (width.step == 1 && width.spacing == 1) {
      // The window slides: after kTaps positions, its pixels are back in the same registers.
#pragma unroll
      for (int t = 0; t + 1 < kTaps; ++t) load_vector<kDtype>(window[t], x + t * kPixelBytes);
#pragma unroll 1
      for (; count >= kTaps; count -= kTaps) {
#pragma unroll
        for (int i = 0; i < kTaps; ++i, x += kPixelBytes, dy += kPixelBytes) {
          load_vector<kDtype>(window[(i + kTaps - 1) % kTaps], x + (kTaps - 1) * kPixelBytes);
          load_vector<kDtype>(gradient, dy);
#pragma unroll
          for (int t = 0; t < kTaps; ++t) multiply_add(sums[t], window[(i + t) % kTaps], gradient);
        }
      }
    }
#pragma unroll(kTaps <= 3 ? 2 : 1)
    for (; count > 0; --count, x += width.step * kPixelBytes, dy += kPixelBytes) {
      load_vector<kDtype>(gradient, dy);
#pragma unroll
      for (int t = 0; t < kTaps; ++t) {
        load_vector<kDtype>(window[t], x + t * width.spacing * kPixelBytes);
        multiply_add(sums[t], window[t], gradient);
      }
    }
  }

  __device__ static void finish(const Arguments& a, Slice slice, int first_run, int part) {
    const int channel = slice.first + lane_channel();
    const Writer<kDtype, kRun, false> writer(a.destination, part, channel,
                                             slice.channels - channel);
#pragma unroll 1
    for (int i = team(); i < a.runs_in_block.value * a.run_taps; i += kLayout.teams()) {
      const auto [tap, own_run] = a.runs_in_block.divmod(i);
      float total[1][kRun] = {};
#pragma unroll 2
      for (int worker = 0; worker < a.workers; ++worker) {
        float sums[kRun];
        load_vector<Dtype::kFloat32>(sums, sums_of(worker * a.runs_in_block.value + own_run, tap));
#pragma unroll
        for (int c = 0; c < kRun; ++c) total[0][c] += sums[c];
      }
      const Run run(a, first_run + own_run);
      const Row row{run.first_tap + tap, first_run + own_run < a.runs && tap < run.taps};
      writer.write(total, [&](int) { return row; });
    }
  }
};

}  // namespace jaxconv::cuda
