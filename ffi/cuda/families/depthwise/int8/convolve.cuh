// int8 layers whose groups are too small for tensor cores, forward and transposed:
//
//   source, weights --L1--> registers --dp4a--> sums --epilogue--> result
//
// Coordinates wrap around in 32 bits. None that is outside the tensor wraps into it.
#pragma once

#include "cuda/common/quantised_writer.cuh"
#include "cuda/families/depthwise/int8/products.cuh"

namespace jaxconv::cuda::depthwise_int8 {

// Where a thread's strip lies, and the taps that it meets.
struct Strip {
  int channel, image;
  uint32_t source[kMaxRank];  // Where its first window starts.
  int taps[kMaxRank];
  uint32_t first_tap = 0;
  uint32_t pixel;  // Of the result, for its first position.
  int room;        // Pixels from there to the end of the line. None, if it lies outside.

  __device__ Strip(const Arguments& a, const Layout& layout) {
    int block = blockIdx.x, phases[kMaxRank], positions[kMaxRank];
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) phases[i] = take_digit(block, a.axes[i].phases);
    image = block * layout.threads() + threadIdx.x;
    channel = take_digit(image, a.runs) * layout.run();
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) positions[i] = take_digit(image, a.axes[i].positions);
    positions[kMaxRank - 1] *= layout.strip();

    pixel = image, room = a.images - image;
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      const PhasedAxis& phased = a.axes[i].phased;
      const Phase phase = phases[i] ? phased.phase(phases[i]) : a.axes[i].first_phase;
      source[i] = uint32_t(phase.origin) + positions[i] * uint32_t(phased.step);
      taps[i] = phase.taps;
      first_tap = first_tap * a.axes[i].kernel + uint32_t(phase.first_tap);
      const uint32_t at = phases[i] + positions[i] * uint32_t(phased.phases);
      pixel = pixel * uint32_t(phased.result_size) + at;
      room = room > 0 ? uint32_t(phased.result_size) - at : 0;
    }
  }
};

template <Scheme kScheme>
struct Convolve {
  using Arguments = depthwise_int8::Arguments;
  static constexpr Layout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    const Strip strip(a, Layout(kLayout));
    if (strip.room <= 0) return;
    Sums sums = {};
    if (!a.has_whole_runs) {
      multiply<Bytewise>(a, strip, sums);
    } else {
      multiply_packed<1>(a, strip, sums);
    }
    finish(a, strip, sums);
  }

 private:
  static constexpr int kStrip = kLayout.strip(), kRun = kLayout.run();
  using Sums = int[kStrip][kRun];

  template <int kGroup>
  __device__ static void multiply_packed(const Arguments& a, const Strip& strip, Sums& sums) {
    if constexpr (kGroup < kRun) {
      if (a.depth > kGroup) return multiply_packed<2 * kGroup>(a, strip, sums);
    }
    kGroup > 1 && a.is_transposed ? multiply<Packed<kGroup, true>>(a, strip, sums)
                                  : multiply<Packed<kGroup, false>>(a, strip, sums);
  }

  template <class Products>
  __device__ static void multiply(const Arguments& a, const Strip& strip, Sums& sums) {
    // Calls visit(coordinate in the source, taps from the first) along one axis.
    const auto for_each_tap = [&](int axis, auto visit) {
      const PhasedAxis& phased = a.axes[axis].phased;
#pragma unroll 1
      for (int t = 0; t < strip.taps[axis]; ++t) {
        visit(strip.source[axis] + t * uint32_t(phased.spacing), t * uint32_t(phased.tap_step));
      }
    };
    const auto size = [&](int axis) { return uint32_t(a.axes[axis].phased.source_size); };
    for_each_tap(0, [&](uint32_t d, uint32_t plane) {
      for_each_tap(1, [&](uint32_t h, uint32_t line) {
        if (d >= size(0) || h >= size(1)) return;
        const uint32_t first_pixel = ((strip.image * size(0) + d) * size(1) + h) * size(2);
        const uint32_t first_tap =
            strip.first_tap + (plane * a.axes[1].kernel + line) * a.axes[2].kernel;
        for_each_tap(2, [&](uint32_t w, uint32_t tap) {
          const auto pixel_at = [&](int i) {
            const uint32_t at = w + i * uint32_t(a.axes[2].phased.step);
            return Row{int(first_pixel + at), at < size(2)};
          };
          Products::add(a, first_tap + tap, strip.channel, pixel_at, sums);
        });
      });
    });
  }

  // Half of the strip at a time, so that the epilogue's code is half as long.
  __device__ static void finish(const Arguments& a, const Strip& strip, const Sums& sums) {
    constexpr int kRows = kStrip / 2;
    const Int8Writer<kRun> writer{
        a.destination, a.quantised, {0, strip.channel, a.destination.channels - strip.channel}};

    float bits[kStrip * kRun];
#pragma unroll
    for (int i = 0; i < kStrip * kRun; ++i) bits[i] = __int_as_float(sums[i / kRun][i % kRun]);
    int done = 0;
    const auto write_first_half = [&] {
      writer.write(reinterpret_cast<float (&)[kRows][kRun]>(bits), [&](int i) {
        const int64_t distance = (done + i) * a.axes[2].phased.phases;
        return Row{int(strip.pixel + distance), distance < strip.room};
      });
      done += kRows;
    };
    rotating<kRows * kRun, kStrip * kRun>(write_first_half, bits);
  }
};

}  // namespace jaxconv::cuda::depthwise_int8
