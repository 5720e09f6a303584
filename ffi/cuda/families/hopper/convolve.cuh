// Forward and backward-data as a matrix product:
//
//   result[pixel, channel] = sum over (tap, c) of  source[pixel + tap, c] * w[tap, c, channel]
//                                                  A: see rows.cuh          B: a tiled load
#pragma once

#include "cuda/families/hopper/pipeline.cuh"
#include "cuda/families/hopper/rows.cuh"
#include "cuda/families/hopper/tile.cuh"

namespace jaxconv::cuda::hopper {

template <class Rows>
class ConvolveTile : public WorkTile<Rows::kLayout> {
  using Base = WorkTile<Rows::kLayout>;

 public:
  using Arguments = ConvolveArguments;
  using Base::column, Base::group, Base::phase, Base::row, Base::split;
  using Base::first_step, Base::steps, Base::kLayout;
  static constexpr int kProducers = 2;  // One for each operand.
  static constexpr bool kFuses = true, kMayScatter = Rows::kMayScatter;

  __device__ static void prefetch_maps(const Arguments& a) {
    ptx::prefetch_map(a.input.map);
    ptx::prefetch_map(a.weights);
  }

  __device__ ConvolveTile(const Arguments& a, int index) : Base(a.schedule, index), a_(a) {
    if (a.schedule.phases.value > 1) {
      // Phases differ in length. Rotating them from wave to wave gives every block a fair mix.
      const int run = a.schedule.column_tiles.value * a.schedule.groups.value;
      phase = a.schedule.phases.divmod(phase + a.wave.divide(index - phase * run)).remainder;
    }
    constexpr int kPositions = kLayout.positions_per_tile();
    taps_ = a.gather.taps_for(phase, row - Base::rank() * kPositions,
                              kLayout.scheme.cluster * kPositions);
    this->take_share_of(taps_.total() * a.channel_blocks.value, a.schedule.splits);
  }

  __device__ void load(RingOf<kLayout>& ring, int producer) const {
    producer == 0 ? load_source(ring) : load_weights(ring);
  }

  // Types and orders are part of the instruction, so each has its own copy of the loop.
  __device__ void multiply(RingOf<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    constexpr Operand kAlong = kLayout.b_along_k(), kAcross = kLayout.b_across_k();
    static_assert(kEveryDtype<Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat32>);
    const bool half = a_.dtype == Dtype::kFloat16;
    if (!a_.weights_k_contiguous) {
      half ? multiply_as<Dtype::kFloat16, kAcross>(ring, accumulator)
           : multiply_as<Dtype::kBfloat16, kAcross>(ring, accumulator);
    } else if (a_.dtype != Dtype::kFloat32) {
      half ? multiply_as<Dtype::kFloat16, kAlong>(ring, accumulator)
           : multiply_as<Dtype::kBfloat16, kAlong>(ring, accumulator);
    } else {
      multiply_as<Dtype::kFloat32, kAlong>(ring, accumulator);
    }
  }

  __device__ MapCoordinates map_coordinates(int tile_row) const {
    return Rows::map_coordinates(a_.gather, row, tile_row, split);
  }
  __device__ int pixel(int tile_row) const { return Rows::pixel(a_.gather, phase, row, tile_row); }

 private:
  // Calls `visit(tap, channel)` for each of the tile's steps.
  __device__ void for_each_step(auto visit) const {
    auto [taps_before, block] = a_.channel_blocks.divmod(first_step);
    int tap[kMaxRank] = {};
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) {
      if (taps_before) tap[i] = taps_before % taps_.count[i], taps_before /= taps_.count[i];
    }
#pragma unroll 1
    for (int left = steps; left > 0; block = 0) {
      const int end = min(a_.channel_blocks.value, block + left);
      left -= end - block;
#pragma unroll 1
      for (; block < end; ++block) visit(tap, block * a_.block_channels);
      if (++tap[2] == taps_.count[2]) tap[2] = 0, ++tap[1];
      if (tap[1] == taps_.count[1]) tap[1] = 0, ++tap[0];
    }
  }

  __device__ void load_source(RingOf<kLayout>& ring) const {
    const Pixel cursor = a_.gather.traversal.cursor_at(row);
    for_each_step([&](const int (&tap)[kMaxRank], int channel) {
      int offset[kMaxRank];
#pragma unroll
      for (int i = 0; i < kMaxRank; ++i) {
        offset[i] = taps_.offset[i] + tap[i] * a_.gather.axes[i].spacing.value;
      }
      const Stage stage = ring.next_empty(/*announces=*/false);
      Rows::load({stage.a, stage.full}, a_.input, group * a_.input.group_channels + channel, cursor,
                 offset);
    });
  }

  __device__ void load_weights(RingOf<kLayout>& ring) const {
    constexpr Operand kAlong = kLayout.b_along_k(), kAcross = kLayout.b_across_k();
    for_each_step([&](const int (&tap)[kMaxRank], int channel) {
      int index = 0;
#pragma unroll
      for (int i = 0; i < kMaxRank; ++i)
        index += taps_.first[i] + tap[i] * a_.gather.axes[i].tap_step;
      const Stage stage = ring.next_empty(/*announces=*/true);
#pragma unroll
      for (int i = 0; i < kLayout.k_taps; ++i, index += a_.line_tap_step) {
        const ptx::LoadDestination to{stage.b + i * kAlong.bytes(), stage.full};
        if (a_.weights_k_contiguous) {
          Base::template load_b<kAlong>(to, 0, a_.weights, {channel, group, column, index});
          continue;
        }
#pragma unroll
        for (int chunk = 0; chunk < kAcross.chunks; ++chunk) {
          Base::template load_b<kAcross>(to, chunk, a_.weights, {column, group, channel, index});
        }
      }
    });
  }

  template <Dtype kDtype, Operand kB>
  __device__ void multiply_as(RingOf<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    constexpr Operand kA = kLayout.a_along_k();
    int block = a_.channel_blocks.divmod(first_step).remainder;
    accumulator.sum_over(ring, steps, [&](const Stage& stage) {
      if (++block == a_.channel_blocks.value) block = 0;
      const int k_blocks = block == 0 ? a_.last_k_blocks : kLayout.k_blocks();
      accumulator.template add_product<kDtype, kA, kB>(stage, k_blocks);
    });
  }

  const Arguments& a_;
  Taps taps_;
};

template <Scheme kScheme>
using Convolve = Pipeline<ConvolveTile<Im2colRows<kScheme>>>;

template <Scheme kScheme>
using ConvolveHalo = Pipeline<ConvolveTile<HaloRows<kScheme, kImageHalo>>>;

template <Scheme kScheme>
using ConvolveSeries = Pipeline<ConvolveTile<HaloRows<kScheme, kSeriesHalo>>>;

}  // namespace jaxconv::cuda::hopper
