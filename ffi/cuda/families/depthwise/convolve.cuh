// Depthwise forward and backward-data. A block has one tile, in one slice of the channels.
//
//   source --cp.async--> region --> a strip of sums in each thread --epilogue--> result
//
// Along a strip, each pixel is read and widened once, and meets all the taps of a filter row.
#pragma once

#include "cuda/common/writer.cuh"
#include "cuda/families/depthwise/pixels.cuh"

namespace jaxconv::cuda {

template <Scheme kScheme, Dtype kDtype>
struct Depthwise {
  using Arguments = DepthwiseArguments;
  static constexpr DepthwiseLayout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    const auto [tile_index, slice_index] = a.slices.divmod(blockIdx.x);
    const Tile tile(a.tiling, tile_index);
    const Slice slice{slice_index * kSlice, a.destination.channels};
#pragma unroll 1
    for (int plane = 0; plane < a.planes; ++plane) stage(a, tile, slice, plane);
    await_copies();

#pragma unroll 1
    for (int index = 0; index < a.tiling.phases; ++index) {
      const TilePhase phase(a.tiling, tile, index);
#pragma unroll 1
      for (int strip = threadIdx.x / kLayout.lanes(); strip < count_strips(a.tiling, a.strips);
           strip += kLayout.teams()) {
        const Position start = strip_start(a.tiling, a.strips, kStrip, strip);
        if (!phase.holds(start)) continue;
        float sums[kStrip][kRun] = {};
        add_taps(sums, a, phase, start);
        const int first = phase.result_pixel(start);
        const int count = phase.positions[kWidth] - start.along[kWidth];
        const int step = unhoisted(a.tiling.axes[kWidth].result_step.value);
        const int channel = unhoisted(slice.first) + lane_channel();
        Writer<kDtype, kRun>(a.destination, 0, channel, slice.channels - channel)
            .write(sums, [&](int i) { return Row{first + i * step, i < count}; });
      }
    }
  }

 private:
  static constexpr int kStrip = kScheme.partition.m, kRun = kScheme.partition.n;
  static constexpr int kSlice = kScheme.stage.n;
  static constexpr int kPixelBytes = kSlice * size_of(kDtype), kTapBytes = kSlice * sizeof(float);

  __device__ static int lane_channel() { return threadIdx.x % kLayout.lanes() * kRun; }

  // A plane is a region, followed by its weights as floats.
  __device__ static char* region_of(const Arguments& a, int plane) {
    return ptx::shared_memory() + plane * (a.region.bytes + a.taps * kTapBytes);
  }

  __device__ static void stage(const Arguments& a, const Tile& tile, Slice slice, int plane) {
    copy_region<kDtype>(region_of(a, plane), a.region, a.source, tile.source, [&](int i) {
      return slice(i) == kNoChannel ? kNoChannel : a.spread.divide(slice(i)) * a.planes + plane;
    });
    float* weights = reinterpret_cast<float*>(region_of(a, plane) + a.region.bytes);
    const int channel = slice(threadIdx.x % kSlice);
#pragma unroll 4
    for (int i = threadIdx.x; i < a.taps * kSlice; i += kThreads) {
      const int index = (i / kSlice * slice.channels + channel) * a.planes + plane;
      weights[i] = channel == kNoChannel ? 0.f : load_as_float(a.weights, kDtype, index);
    }
  }

  __device__ static void add_taps(float (&sums)[kStrip][kRun], const Arguments& a,
                                  const TilePhase& phase, Position start) {
    const TileAxis& width = a.tiling.axes[kWidth];
    const bool slides = width.step == 1 && width.spacing == 1;
    const int first_pixel = offset_in_region(a.region, start) + lane_channel() * size_of(kDtype);
#pragma unroll 1
    for (int plane = 0; plane < a.planes; ++plane) {
#pragma unroll 1
      for (int done = 0, taps; done < phase.taps[kWidth].taps; done += taps) {
        const char* pixels = region_of(a, plane) + first_pixel + done * width.spacing * kPixelBytes;
        const char* weights = region_of(a, plane) + a.region.bytes +
                              lane_channel() * sizeof(float) + done * width.tap_step * kTapBytes;
        taps = slides ? run_of_taps(phase.taps[kWidth].taps - done) : 1;
        with_run_of(taps, [&]<int kTaps>() {
          const int pixel_step = kTaps == 1 ? unhoisted(width.step * kPixelBytes) : kPixelBytes;
          const int weight_step = unhoisted(width.tap_step * kTapBytes);
          phase.for_each_tap_row(a.region, [&](int offset, int tap) {
            add_run<kTaps>(sums, pixels + offset, pixel_step, weights + tap * kTapBytes,
                           weight_step);
          });
        });
      }
    }
  }

  template <int kTaps>
  __device__ static void add_run(float (&sums)[kStrip][kRun], const char* pixels, int pixel_step,
                                 const char* weights, int weight_step) {
    float taps[kTaps][kRun];
#pragma unroll
    for (int t = 0; t < kTaps; ++t)
      load_vector<Dtype::kFloat32>(taps[t], weights + t * weight_step);
#pragma unroll
    for (int i = 0; i < kStrip + kTaps - 1; ++i) {
      float pixel[kRun];
      load_vector<kDtype>(pixel, pixels + i * pixel_step);
#pragma unroll
      for (int t = 0; t < kTaps; ++t) {
        if (0 <= i - t && i - t < kStrip) multiply_add(sums[i - t], pixel, taps[t]);
      }
    }
  }
};

}  // namespace jaxconv::cuda
