// Depthwise forward and backward-data, with the whole filter in registers. A thread walks down one
// band of one strip, with one run of channels.
//
//   source --cp.async--> stages --> one row, widened once
//                                  │ filter row 0    │ filter row 1    │ filter row 2
//                            0 ──► + ──► sums ─────► + ──► sums ─────► + ──epilogue──► result
//
// At each step, every unfinished row of results moves one place to the right. That is free, because
// a multiply-add need not write the register that it adds.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/families/depthwise/rolling/strip.cuh"
#include "cuda/families/depthwise/rolling/walk.cuh"

namespace jaxconv::cuda::rolling {

// For EpilogueSteps: a thread's sums in one row of the result.
template <Layout kLayout, int kPixels = kLayout.row_results(), int kRun = kLayout.run()>
struct RowFragment {
  float (&sums)[kPixels * kRun];
  const Dtype& dtype;
  const Strip<kLayout, kPixels, char>& result;
  int row;
  uint32_t residual;  // This row of it, in shared memory.

  __device__ void for_each_channel(const ChannelRun<kRun>& channels, auto step) const {
#pragma unroll
    for (int i = 0; i < kPixels * kRun; ++i) step(sums[i], channels.values[i % kRun]);
  }

  __device__ void for_each_element(const auto&, auto step) const {
    with_dtype(dtype, [&]<Dtype kDtype>() {
      float values[kPixels][kRun];
      read_row<kLayout, kDtype>(values, residual);
#pragma unroll
      for (int i = 0; i < kPixels * kRun; ++i) step(sums[i], values[i / kRun][i % kRun]);
    });
  }

  __device__ void in_batches(auto body) const { body(*this); }

  __device__ void store() const {
    with_dtype(dtype, [&]<Dtype kDtype>() {
      result.template for_each_pixel<1>(row, [&](int i, char* address, uint32_t exists) {
        if (exists)
          store_vector<kDtype>(address, reinterpret_cast<float (&)[kRun]>(sums[i * kRun]));
      });
    });
  }
};

template <Layout kLayout>
struct ConvolveBand {
  __device__ static void run(const ConvolveArguments& a) {
    const Geometry& g = a.geometry;
    const Epilogue& epilogue = a.destination.epilogue;
    const RowCopies<kLayout, kSources> source(
        a.source, g.source, [&](int thread) { return places_of(a, thread).source; });
    const RowCopies<kLayout, kResults> residual(
        epilogue.residual, g.result, [&](int thread) { return places_of(a, thread).result; });
    const auto load = [&](uint32_t stage, uint32_t step) {
      if (has_source(step)) source.start(stage, step / kLayout.source_step());
      if (epilogue.residual && finishes_a_row(step))
        residual.start(stage + g.second_row, finished_row(step));
    };
    const Walk<kLayout, decltype(load)> walk(g, load);

    const Place own = places_of(a, threadIdx.x).result;
    const Strip<kLayout, kResults, char> result(static_cast<char*>(epilogue.result), g.result, own);
    const EpilogueSteps<ChannelRun<kRun>> steps(epilogue, kRun, ChannelsFrom{own.channel});
    float weights[kHeight][kWidth][kRun];
    load_weights(weights, a, own.channel);

    float sums[kHeight][kResults * kRun] = {};  // By how many rows of the filter they have met.
    walk.template down<1>(own.rows.count, [&](uint32_t stage, uint32_t step, BusyRows busy) {
      float pixels[kSources][kRun];
      if (has_source(step)) {
        with_dtype(g.source.dtype,
                   [&]<Dtype kDtype>() { read_row<kLayout, kDtype>(pixels, stage); });
      }
      if (kHeight == 1 || busy[kHeight - 1]) {
        float finished[kResults * kRun];
        add_row(finished, sums[kHeight - 1], g, step, pixels, weights[kHeight - 1]);
        const RowFragment<kLayout> row{finished, g.result.dtype, result, finished_row(step),
                                       stage + g.second_row};
        epilogue.has_steps ? steps.finish(row) : row.store();
      }
#pragma unroll
      for (int r = kHeight - 2; r >= 0; --r) {
        if (busy[r]) add_row(sums[r + 1], sums[r], g, step, pixels, weights[r]);
      }
    });
  }

 private:
  static constexpr int kHeight = kLayout.filter_height(), kWidth = kLayout.filter_width();
  static constexpr int kResults = kLayout.row_results(), kSources = kLayout.row_sources();
  static constexpr int kRun = kLayout.run();

  // A block has one band. Its threads take run after run, strip after strip, image after image.
  __device__ static Places places_of(const ConvolveArguments& a, int thread) {
    const auto [block, band] = a.geometry.bands.pieces.divmod(blockIdx.x);
    int index = block * kLayout.threads() + thread;
    const int run = take_digit(index, a.runs);
    const int strip = take_digit(index, a.geometry.strips.pieces);
    return {kLayout, a.geometry, index, band, strip, run * kRun};
  }

  __device__ static bool has_source(uint32_t place) { return place % kLayout.source_step() == 0; }
  __device__ static bool finishes_a_row(uint32_t step) {
    return step + 1 >= kHeight && (step + 1 - kHeight) % kLayout.result_step() == 0;
  }
  __device__ static int finished_row(uint32_t step) {
    return (step + 1 - kHeight) / kLayout.result_step();
  }
  __device__ static bool has_tap(const Geometry& g, int tap) {
    return !kLayout.is_series() || tap == 0 || tap < g.taps;
  }

  __device__ static void load_weights(float (&weights)[kHeight][kWidth][kRun],
                                      const ConvolveArguments& a, int channel) {
    const Geometry& g = a.geometry;
    const int64_t tap_bytes = g.source.pixel_bytes, step = a.backward ? -tap_bytes : tap_bytes;
    with_dtype(g.source.dtype, [&]<Dtype kDtype>() {
      const char* tap =
          a.weights + int64_t(channel) * size_of(kDtype) + a.backward * (g.taps - 1) * tap_bytes;
#pragma unroll
      for (int t = 0; t < kLayout.taps(); ++t) {
        if (t > 0 && has_tap(g, t)) tap += step;
        load_vector<kDtype>(weights[t / kWidth][t % kWidth], tap);
      }
    });
  }

  __device__ static void add_row(float (&to)[kResults * kRun], const float (&from)[kResults * kRun],
                                 const Geometry& g, uint32_t step,
                                 const float (&pixels)[kSources][kRun],
                                 const float (&weights)[kWidth][kRun]) {
#pragma unroll
    for (int i = 0; i < kResults * kRun; ++i) to[i] = from[i];
    if (!has_source(step)) return;
#pragma unroll
    for (int t = 0; t < kWidth; ++t) {
      if (!has_tap(g, t)) break;
#pragma unroll
      for (int i = 0; i < kResults * kRun; ++i) {
        const int place = i / kRun * kLayout.result_step() + t, c = i % kRun;
        if (has_source(place))
          to[i] = fmaf(pixels[place / kLayout.source_step()][c], weights[t][c], to[i]);
      }
    }
  }
};

template <Scheme kScheme>
struct Convolve {
  using Arguments = ConvolveArguments;
  static constexpr Layout kForward{kScheme, Operation::kForward};
  static constexpr Layout kBackward{kScheme, Operation::kBackwardData};
  static constexpr int kThreads = kForward.threads();
  static constexpr int kBlocksPerMultiprocessor = kForward.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    if constexpr (kForward.stride() > 1) {  // Otherwise only the order of the weights differs.
      if (a.backward) return ConvolveBand<kBackward>::run(a);
    }
    ConvolveBand<kForward>::run(a);
  }
};

}  // namespace jaxconv::cuda::rolling
