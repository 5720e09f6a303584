// Depthwise backward-weight, with the sums of the whole filter in registers. A block has one slice
// of the channels, and its share of the tiles. A tile is one band of a strip for each team.
//
//   x  --cp.async--> stages --> one row ────┬────────────────┬────────────────┐
//   dy --cp.async--> stages --> this row ─► × ─► the last ─► × ─► the one ... ×   by filter row
//   teams' sums --shared memory--> result, or one part of it
#pragma once

#include "cuda/families/depthwise/rolling/on_load.cuh"
#include "cuda/families/depthwise/rolling/walk.cuh"

namespace jaxconv::cuda::rolling {

template <Scheme kScheme, Layout kLayout = Layout{kScheme, Operation::kBackwardWeight}>
struct WeightGradient {
  using Arguments = WeightGradientArguments;
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    const auto [part, slice] = a.slices.divmod(blockIdx.x);
    float sums[kHeight][kWidth][kRun] = {};
    if (kLayout.has_steps() && a.steps.body == Steps::Body::kOfWeightGradient) {
      add_tiles<kLayout.has_steps()>(sums, a, part, slice);
    } else {
      add_tiles<false>(sums, a, part, slice);
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLayout.taps() * kRun; ++i) {
      const int t = i / kRun, c = i % kRun;
      shared_sum(t, c, threadIdx.x) = sums[t / kWidth][t % kWidth][c];
    }
    __syncthreads();
    add_teams(a, part, slice);
  }

 private:
  static constexpr int kHeight = kLayout.filter_height(), kWidth = kLayout.filter_width();
  static constexpr int kPositions = kLayout.positions(), kSources = kLayout.row_sources();
  static constexpr int kRun = kLayout.run(), kSlice = kLayout.slice(), kStride = kLayout.stride();

  static constexpr bool kHasCotangent = kLayout.weights_take_cotangent();

  struct StepsOnLoad {
    InputRows<kLayout> input;
    CotangentRows<kLayout, kPositions> cotangent;
    Segments<kLayout> segments;
  };

  __device__ static Places places_of(const Arguments& a, int tile, int slice, uint32_t thread) {
    const Geometry& g = a.geometry;
    const int band = take_digit(tile, g.bands.pieces);
    const auto [image, strip] =
        g.strips.pieces.divmod(tile * kLayout.teams() + thread / kLayout.lanes());
    const int channel = slice * kSlice + thread % kLayout.lanes() * kRun;
    return {kLayout, g,     channel < a.destination.channels ? image : g.source.count,
            band,    strip, channel};
  }

  template <bool kFuses>
  __device__ static void add_tiles(float (&sums)[kHeight][kWidth][kRun], const Arguments& a,
                                   int part, int slice) {
    float bias_sums[kRun] = {};
#pragma unroll 1
    for (int tile = part; tile < a.tiles; tile += a.splits) {
      add_tile<kFuses>(sums, bias_sums, a, tile, slice);
    }
    const Partials& partials = a.steps.bias_gradient;
    const int channel = slice * kSlice + threadIdx.x % kLayout.lanes() * kRun;
    if (kFuses && kHasCotangent && partials.data && channel < partials.channels) {
      float* own = partials.at(0, part * kLayout.teams() + threadIdx.x / kLayout.lanes(), 0);
      store_vector<Dtype::kFloat32>(reinterpret_cast<char*>(own + channel), bias_sums);
    }
  }

  template <bool kFuses>
  __device__ static void add_tile(float (&sums)[kHeight][kWidth][kRun], float (&bias_sums)[kRun],
                                  const Arguments& a, int tile, int slice) {
    // The rows of dy move down the filter once for a pair of steps, which halves those moves.
    constexpr int kUnroll = kLayout.is_series() || kFuses ? 1 : 2;
    const Geometry& g = a.geometry;
    const auto places = [&](int thread) { return places_of(a, tile, slice, thread); };
    const RowCopies<kLayout, kSources> x(a.x, g.source, [&](int t) { return places(t).source; });
    const RowCopies<kLayout, kPositions> dy(a.dy, g.result,
                                            [&](int t) { return places(t).result; });
    const auto load = [&](uint32_t stage, uint32_t step) {
      x.start(stage, step);
      if (step % kStride != 0) return;
      dy.start(stage + g.second_row, step / kStride);
      if (kFuses && kHasCotangent && a.steps.saved) {
        dy.start(stage + g.saved_row, step / kStride, bytes_between(a.dy, a.steps.saved));
      }
    };
    const Walk<kLayout, decltype(load)> walk(g, load);

    const Places both = places(threadIdx.x);
    const Place& own = both.result;
    auto on_load = [&] {
      if constexpr (kFuses) {
        return StepsOnLoad{
            {a.steps, g.source, both.source}, {a.steps, g.result, own}, {a.steps, g, both}};
      } else {
        return nullptr;
      }
    }();
    float gradients[kHeight][kPositions][kRun] = {};  // By the row of the filter that they meet.
    walk.template down<kUnroll>(own.rows.count, [&](uint32_t stage, uint32_t step, BusyRows busy) {
      move_down(gradients);
      float pixels[kSources][kRun];
      const auto read = [&](bool of_x, bool of_dy) {
        with_dtype(g.source.dtype, [&]<Dtype kDtype>() {
          if (of_x) read_row<kLayout, kDtype>(pixels, stage);
          if (of_dy && step % kStride == 0)
            read_row<kLayout, kDtype>(gradients[0],
                                      stage + kLayout.row_bytes(kSources, size_of(kDtype)));
        });
      };
      Terms terms;
      if constexpr (kFuses && kLayout.is_series()) {  // Its steps need the registers of x's row.
        terms = on_load.segments.next_row();
        read(false, true);
        on_load.cotangent.apply(gradients[0], step, stage + g.saved_row, ~0u, bias_sums);
        read(true, false);
      } else {
        read(true, true);
      }
      if constexpr (kFuses) on_load.input.apply(pixels, step);
      const int positions = kLayout.is_series()
                                ? g.result.width - own.columns.first - int(step) * kPositions
                                : own.columns.count;
#pragma unroll
      for (int r = kHeight - 1; r >= 0; --r) {
        if (kHeight > 1 && !busy[r]) continue;
        terms.visit([&](Terms own) { add_row(sums[r], pixels, gradients[r], positions, own); });
      }
    });
  }

  __device__ static void move_down(float (&gradients)[kHeight][kPositions][kRun]) {
#pragma unroll
    for (int r = kHeight - 1; r > 0; --r) {
#pragma unroll
      for (int i = 0; i < kPositions * kRun; ++i)
        gradients[r][i / kRun][i % kRun] = gradients[r - 1][i / kRun][i % kRun];
    }
  }

  // Not a position more than there are: a zero of dy would still let a NaN of x through.
  __device__ static void add_row(float (&sums)[kWidth][kRun], const float (&pixels)[kSources][kRun],
                                 const float (&gradients)[kPositions][kRun], int positions,
                                 Terms terms) {
#pragma unroll
    for (int i = 0; i < kPositions; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth * kRun; ++j) {
        const int t = j % kWidth, c = j / kWidth;
        const float pixel = pixels[i * kStride + t][c];
        if (i < kLayout.least_positions()) {
          sums[t][c] = fmaf(pixel, gradients[i][c], sums[t][c]);
        } else {
          const bool counts = !kLayout.is_series() || terms.has(i, t);
          ptx::multiply_add_below(i, counts ? positions : 0, sums[t][c], pixel, gradients[i][c]);
        }
      }
    }
  }

  // In the stages' place. Stores of whole runs would tie the sums to neighbouring registers, which
  // costs the main loop a move for each.
  __device__ static float& shared_sum(int tap, int channel, int thread) {
    return reinterpret_cast<float*>(
        ptx::shared_memory())[(tap * kRun + channel) * kLayout.sum_pitch() + thread];
  }

  __device__ static void add_teams(const Arguments& a, int part, int slice) {
    const Destination& to = a.destination;
    const int in_slice = threadIdx.x % kSlice, channel = slice * kSlice + in_slice;
    if (channel >= to.channels) return;
#pragma unroll 1
    for (int tap = threadIdx.x / kSlice; tap < a.geometry.taps; tap += kThreads / kSlice) {
      float total = 0;
#pragma unroll
      for (int team = 0; team < kLayout.teams(); ++team)
        total += shared_sum(tap, in_slice % kRun, team * kLayout.lanes() + in_slice / kRun);
      store_rounded(to.epilogue.result, to.epilogue.result_dtype,
                    part * to.part_stride + int64_t(tap) * to.channels + channel, total);
    }
  }
};

}  // namespace jaxconv::cuda::rolling
