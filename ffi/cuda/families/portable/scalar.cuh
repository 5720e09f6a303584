// The portable kernel's product without tensor cores, for the border of a depthwise layer. There a
// matrix instruction would have one useful column, and would round float32.
//
// A thread has a run of the result's channels, in one row of the result.
#pragma once

#include "cuda/common/writer.cuh"
#include "cuda/families/portable/loader.cuh"

namespace jaxconv::cuda {

template <Operation kOperation, Dtype kDtype, int kThreads>
class ScalarProduct {
 public:
  __device__ static void run(const GemmArguments& a) {
    const GemmBlock block(a, {kThreads});
    const Im2col<kOperation> im2col(a, block.phase);
    const auto [m, run] = a.scalar.runs.divmod(block.m + threadIdx.x);
    const int row =
        kPixelsInK ? (m < im2col.columns() ? m : kNoRow) : im2col.result_pixel(m, block.phase);
    if (row == kNoRow) return;

    const int channel = run * kRun, count = a.destination.channels - channel;
    float sums[1][kRun] = {};
    if constexpr (kPixelsInK) {
      const Column column = im2col.column(m);
#pragma unroll 1
      for (uint32_t k = block.part; k < a.pixels; k += a.splits) {
        const Pixel pixel = pixel_of_row(a.boundary, k);
        const Location x = im2col.locate(pixel, column), y(a.dense, a.boundary.dense, pixel);
        if (x.exists) add_term(sums[0], a, channel, x.row, column, y.row);
      }
    } else {
      const Pixel pixel = pixel_of_row(a.boundary, m);
#pragma unroll 1
      for (int k = 0; k < im2col.columns(); ++k) {
        const Column column = im2col.column(k);
        const Location source = im2col.locate(pixel, column);
        const char* weights = address_in(a.dense, kToX ? column.tap * a.n : k, 0);
        if (source.exists) add_term(sums[0], a, channel, source.row, column, weights);
      }
    }
    Writer<kDtype, kRun, !kPixelsInK>(a.destination, block.part, channel, count)
        .write(sums, [&](int) { return Row{row, true}; });
  }

 private:
  static constexpr int kRun = kGemmWriteWidth;
  static constexpr bool kPixelsInK = kOperation == Operation::kBackwardWeight;
  static constexpr bool kToX = kOperation == Operation::kBackwardData;

  // Each group has one channel of x, so a row of w or of y has one element for each channel of y.
  __device__ static void add_term(float (&sums)[kRun], const GemmArguments& a, int first,
                                  const char* gathered, const Column& column, const char* dense) {
    __builtin_assume(__isGlobal(gathered));
    __builtin_assume(__isGlobal(dense));
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int channel = min(first + i, a.destination.channels - 1);
      const int of_y = kToX ? channel * a.gathered_channels.value + column.channel : channel;
      const int of_gathered = kToX ? of_y : a.scalar.multiplier.divide(channel);
      sums[i] = fmaf(load_as_float(gathered, kDtype, of_gathered),
                     load_as_float(dense, kDtype, of_y), sums[i]);
    }
  }
};

}  // namespace jaxconv::cuda
