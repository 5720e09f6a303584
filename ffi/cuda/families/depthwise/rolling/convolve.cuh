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

#include "cuda/families/depthwise/rolling/row_steps.cuh"
#include "cuda/families/depthwise/rolling/walk.cuh"

namespace jaxconv::cuda::rolling {

// `RowSteps` is a class of row_steps.cuh.
template <Layout kLayout, class RowSteps>
struct ConvolveBand {
  __device__ static void run(const ConvolveArguments& a, const Epilogue& epilogue) {
    const Geometry& g = a.geometry;
    const RowCopies<kLayout, kSources> source(
        a.source, g.source, [&](int thread) { return places_of(a, thread).source; });
    const RowCopies<kLayout, kResults> second(
        RowSteps::second_operand(a), g.result,
        [&](int thread) { return places_of(a, thread).result; });
    const auto load = [&](uint32_t stage, uint32_t step) {
      if (has_source(step)) {
        source.start(stage, source_row(step));
        if (RowSteps::kLoadsSaved && a.steps.saved) {
          source.start(stage + g.saved_row, source_row(step),
                       bytes_between(a.source, a.steps.saved));
        }
      }
      if (RowSteps::second_operand(a) && finishes_a_row(step))
        second.start(stage + g.second_row, finished_row(step));
    };
    const Walk<kLayout, decltype(load)> walk(g, load);

    const Places own = places_of(a, threadIdx.x);
    void* const& data = a.destination.epilogue.result;
    const Strip<kLayout, kResults, char> result(static_cast<char*>(data), g.result, own.result);
    RowSteps steps(a, epilogue, own);
    float weights[kHeight][kWidth][kRun];
    load_weights(weights, a, own.result.channel);

    float sums[kHeight][kResults * kRun] = {};  // By how many rows of the filter they have met.
    walk.template down<1>(own.result.rows.count, [&](uint32_t stage, uint32_t step, BusyRows busy) {
      float pixels[kSources][kRun];
      if (has_source(step)) {
        with_dtype(g.source.dtype,
                   [&]<Dtype kDtype>() { read_row<kLayout, kDtype>(pixels, stage); });
        steps.on_load(pixels, source_row(step), stage);
      }
      const bool finishes = kHeight == 1 || busy[kHeight - 1];
      float finished[kResults * kRun];
      if (finishes) {
        steps.terms().visit([&](Terms terms) {
          add_row(finished, sums[kHeight - 1], g, step, pixels, weights[kHeight - 1], terms);
        });
      }
#pragma unroll
      for (int r = kHeight - 2; r >= 0; --r) {
        if (busy[r]) add_row(sums[r + 1], sums[r], g, step, pixels, weights[r]);
      }
      if (!finishes) return;  // It comes last, to have the registers of the source's row.
      steps.finish(
          {finished, g.result.dtype, result, data, finished_row(step), stage + g.second_row});
    });

    const Places again = places_of(a, unhoisted(threadIdx.x));  // The walk needed their registers.
    const int bands = g.bands.pieces.value;
    if (again.result.image < g.result.count) {
      steps.leave({again.result.image, again.result.channel, again.strip * bands + again.band,
                   g.strips.pieces.value * bands});
    }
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
  __device__ static int source_row(uint32_t step) { return step / kLayout.source_step(); }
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
                                 const float (&weights)[kWidth][kRun], Terms terms = {}) {
#pragma unroll
    for (int i = 0; i < kResults * kRun; ++i) to[i] = from[i];
    if (!has_source(step)) return;
#pragma unroll
    for (int t = 0; t < kWidth; ++t) {
      if (!has_tap(g, t)) break;
#pragma unroll
      for (int i = 0; i < kResults * kRun; ++i) {
        const int place = i / kRun * kLayout.result_step() + t, c = i % kRun;
        if (has_source(place) && (!kLayout.is_series() || terms.has(i / kRun, t)))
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
    using enum Steps::Body;
    const Epilogue& epilogue = a.destination.epilogue;
    if constexpr (kForward.has_steps()) {
      if (a.steps.body == kOfValue)
        return ConvolveBand<kForward, ValueSteps<kForward>>::run(a, epilogue);
      if (a.steps.body == kOfInputGradient) {
        return ConvolveBand<kBackward, GradientSteps<kBackward>>::run(a, epilogue);
      }
    } else {
      if (a.steps.body == kOfValue)
        return ConvolveBand<kForward, CommonSteps<kForward>>::run(a, epilogue);
    }
    if constexpr (kForward.stride() > 1) {  // Otherwise only the order of the weights differs.
      if (a.backward)
        return ConvolveBand<kBackward, CommonSteps<kBackward>>::run(a, as_basic(epilogue));
    }
    ConvolveBand<kForward, CommonSteps<kForward>>::run(a, as_basic(epilogue));
  }
};

}  // namespace jaxconv::cuda::rolling
