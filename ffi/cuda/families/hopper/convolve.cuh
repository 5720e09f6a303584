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
  static constexpr bool kFuses = true, kHasPhases = Rows::kHasPhases;

  __device__ static void prefetch_maps(const Arguments& a) {
    ptx::prefetch_map(a.input.map);
    ptx::prefetch_map(a.weights);
    if (a.output.route != Route::kScattered) ptx::prefetch_map(a.output_maps[0]);
  }

  __device__ ConvolveTile(const Arguments& a, int index) : Base(a.schedule, index), a_(a) {
    if (kHasPhases && a.schedule.phases.value > 1) {
      // Phases differ in length. Rotating them from wave to wave gives every block a fair mix.
      const int run = a.schedule.column_tiles.value * a.schedule.groups.value;
      phase = a.schedule.phases.divmod(phase + a.wave.divide(index - phase * run)).remainder;
    }
    if (a.knows_steps) {
      taps_ = a.gather.all_taps(phase);
      steps = a.steps_of_phase[phase];
      return;
    }
    take_taps_of(a.gather);
  }

  __device__ void take_taps_of(const Gather& gather) {
    constexpr int kPositions = kLayout.positions_per_tile();
    taps_ = gather.taps_for(phase, row - Base::rank() * kPositions,
                            kLayout.scheme.cluster * kPositions);
    this->take_share_of(taps_.total() * a_.channel_blocks.value, a_.schedule.splits);
  }

  __device__ void load(RingOf<kLayout>& ring, int producer) const {
    producer == 0 ? load_source(ring, a_.input, a_.gather.traversal) : load_weights(ring);
  }

  // Types and orders are part of the instruction, so each has its own copy of the loop.
  __device__ void multiply(RingOf<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    constexpr Operand kAlong = kLayout.b_along_k(), kAcross = kLayout.b_across_k();
    static_assert(kEveryFloat<Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat32>);
    const bool half = a_.dtype == Dtype::kFloat16;
    if (!a_.weights_k_contiguous) {
      half ? multiply_as<Dtype::kFloat16, kAcross>(ring, accumulator, steps)
           : multiply_as<Dtype::kBfloat16, kAcross>(ring, accumulator, steps);
    } else if (a_.dtype != Dtype::kFloat32) {
      half ? multiply_as<Dtype::kFloat16, kAlong>(ring, accumulator, steps)
           : multiply_as<Dtype::kBfloat16, kAlong>(ring, accumulator, steps);
    } else {
      multiply_as<Dtype::kFloat32, kAlong>(ring, accumulator, steps);
    }
  }

  __device__ void store_result(const Boxes& boxes) const {
    if (is_by_phase()) {
      const Pixel first = a_.gather.traversal.count_to(row + boxes.row);
      if (first.image >= a_.gather.images) return;
      return boxes.for_each([&](int box_column, uint32_t source) {
        // This map knows no groups, so it would not stop at this one's edge.
        if (column + box_column >= a_.output.columns) return;
        ptx::store_im2col(a_.output_maps[phase], channel_of(box_column), first, source);
      });
    }
    if (kLayout.scheme.stage.m % kFragmentRows && boxes.row >= kLayout.scheme.stage.m) return;
    const MapCoordinates at = Rows::map_coordinates(a_.gather, row, boxes.row, split);
    boxes.for_each([&](int box_column, uint32_t source) {
      ptx::store_box(a_.output_maps[0], {column + box_column, group, at.x, at.y, at.z}, source);
    });
  }

  __device__ void load_residual(const Boxes& boxes, uint32_t barrier) const {
    const CUtensorMap& map = a_.output_maps[a_.residual_maps + phase];
    if (is_by_phase()) {
      const Pixel first = a_.gather.traversal.count_to(row + boxes.row);
      return boxes.for_each([&](int box_column, uint32_t address) {
        ptx::load_im2col({address, barrier}, map, kMaxRank, channel_of(box_column), first, {});
      });
    }
    const MapCoordinates at = Rows::map_coordinates(a_.gather, row, boxes.row, 0);
    boxes.for_each([&](int box_column, uint32_t address) {
      ptx::load_box({address, barrier}, map, {column + box_column, group, at.x, at.y, at.z});
    });
  }

  __device__ void prefetch_residual(const Boxes& boxes) const {
    const CUtensorMap& map = a_.output_maps[a_.residual_maps];
    const MapCoordinates at = Rows::map_coordinates(a_.gather, row, boxes.row, 0);
    boxes.for_each([&](int box_column, uint32_t) {
      ptx::prefetch_to_l2(map, {column + box_column, group, at.x, at.y, at.z});
    });
  }

  // The row of the result that a row of the tile is, or -1.
  __device__ int pixel(int tile_row) const {
    return a_.gather.result_pixel(phase, Rows::place(a_.gather, row, tile_row));
  }

  // Calls `visit(channel, offset)` for each step's load of the source.
  __device__ void for_each_load(auto visit) const {
    for_each_step([&](const int (&tap)[kMaxRank], int channel) {
      int offset[kMaxRank];
#pragma unroll
      for (int i = 0; i < kMaxRank; ++i) {
        offset[i] = taps_.offset[i] + tap[i] * a_.gather.axes[i].spacing.value;
      }
      visit(channel, offset);
    });
  }

  // Each of `also` hears of every load's first channel and pixel.
  __device__ void load_source(RingOf<kLayout>& ring, const Input& input, const Traversal& traversal,
                              auto... also) const {
    const Pixel cursor = traversal.cursor_at(row);
    for_each_load([&](int channel, const int (&offset)[kMaxRank]) {
      const Stage stage = ring.next_empty();
      if (kLayout.limbs > 1) ptx::fence_async_proxy();  // Ordinary loads have read the stage.
      Rows::load({stage.a, stage.full}, input, group * input.group_channels + channel, cursor,
                 offset);
      (also(channel, cursor.moved_by(offset)), ...);
    });
  }

  __device__ void load_weights(RingOf<kLayout>& ring) const {
    constexpr Operand kAlong = kLayout.b_along_k(), kAcross = kLayout.b_across_k();
    for_each_step([&](const int (&tap)[kMaxRank], int channel) {
      if (a_.weights_stay && ring.has_lapped()) return void(ring.next_empty(kLayout.a_bytes()));
      int index = 0;
#pragma unroll
      for (int i = 0; i < kMaxRank; ++i)
        index += taps_.first[i] + tap[i] * a_.gather.axes[i].tap_step;
      const Stage stage = ring.next_empty(kLayout.a_bytes() + kLayout.b_bytes());
#pragma unroll
      for (int i = 0; i < kLayout.k_taps * kLayout.limbs; ++i, index += a_.line_tap_step) {
        const ptx::LoadDestination to{stage.b + i * kAlong.bytes(), stage.full};
        if (weights_lie_along_k()) {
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

  // A fused kernel is built for backward-data if it has the gate, and for forward if it has a halo.
  __device__ bool weights_lie_along_k() const {
    if (kLayout.fuses == Fuses::kInputGradient || kLayout.limbs > 1) return true;
    return !(kLayout.has_slabs() && kLayout.has_halo()) && a_.weights_k_contiguous;
  }

  template <Dtype kDtype, Operand kB>
  __device__ void multiply_as(RingOf<kLayout>& ring, Accumulator<kLayout>& accumulator,
                              int count) const {
    constexpr Operand kA = kLayout.a_along_k();
    int block = first_channel_block();
    accumulator.sum_over(ring, count, [&](const Stage& stage) {
      accumulator.template add_product<kDtype, kA, kB>(stage, take_k_blocks(block));
    });
  }

  __device__ int first_channel_block() const {
    return a_.channel_blocks.divmod(first_step).remainder;
  }

  // Those of this block of channels, of which a tap's last may have fewer. Moves on to the next.
  __device__ int take_k_blocks(int& block) const {
    if (++block == a_.channel_blocks.value) block = 0;
    return block == 0 ? a_.last_k_blocks : kLayout.k_blocks();
  }

 private:
  __device__ bool is_by_phase() const { return kHasPhases && a_.output.route == Route::kByPhase; }
  __device__ int channel_of(int box_column) const {
    return group * a_.output.columns + column + box_column;
  }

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

  const Arguments& a_;
  Taps taps_;
};

template <Scheme kScheme>
using Convolve = Pipeline<ConvolveTile<Im2colRows<kScheme>>>;

template <Scheme kScheme>
using ConvolveHalo = Pipeline<ConvolveTile<HaloRows<kScheme, kImageHalo>>>;

template <Scheme kScheme>
using ConvolveSwapped = Pipeline<ConvolveTile<HaloRows<kScheme, kSwappedImageHalo>>>;

template <Scheme kScheme>
using ConvolveSeries = Pipeline<ConvolveTile<HaloRows<kScheme, kSeriesHalo>>>;

}  // namespace jaxconv::cuda::hopper
