// Backward-weight as a matrix product:
//
//   dw[(tap, c), channel] = sum over pixels of  x[pixel + tap, c] * dy[pixel, channel]
//                                               A                   B
//
// Pixels are the reduction, so both operands lie across K. 16-bit wgmma reads them as they are,
// and tf32.cuh has the way round for float32.
//
// A step is a run of pixels, with one im2col load for each chunk of A. With a halo it is a region
// instead, and each chunk serves the rows of several taps of a kernel column.
#pragma once

#include "cuda/families/hopper/pipeline.cuh"
#include "cuda/families/hopper/tf32.cuh"
#include "cuda/families/hopper/tile.cuh"

namespace jaxconv::cuda::hopper {

template <Layout kTileLayout>
class WeightGradientTile : public WorkTile<kTileLayout> {
  using Base = WorkTile<kTileLayout>;

 public:
  using Arguments = WeightGradientArguments;
  using Base::column, Base::group, Base::row, Base::split;
  using Base::first_step, Base::steps, Base::kLayout;
  static constexpr Operand kA = kLayout.a_across_k(), kB = kLayout.b_across_k();
  // A stage takes many small loads, more than one thread can issue in time.
  static constexpr int kProducers =
      kLayout.series ? kWarpgroupWarps : std::min(kWarpgroupWarps, kA.chunks + kB.chunks);
  static constexpr bool kFuses = false, kHasPhases = false;

  __device__ static void prefetch_maps(const Arguments& a) {
    ptx::prefetch_map(a.input.map);
    ptx::prefetch_map(a.output_gradient);
    ptx::prefetch_map(a.result);
  }

  __device__ WeightGradientTile(const Arguments& a, int index) : Base(a.schedule, index), a_(a) {
    this->take_share_of(a.steps, a.schedule.splits);
  }

  // A sum must be able to stop at any even position, so a line's eight series are neighbours in
  // shared memory. Each line takes a load of its own, and the producers take the lines in turn.
  __device__ void load(RingOf<kLayout>& ring, int producer) const
    requires(kLayout.series)
  {
    static_assert(kA.chunks == 1 && kB.chunks == 1 && kLayout.scheme.cluster == 1);
    const Source source = source_of(0);
#pragma unroll 1
    for (int step = first_step; step < first_step + steps; ++step) {
      const Pixel cursor = a_.traversal.cursor_at(step);
      const Stage stage = next_empty(ring, producer);
      load_lines<kA>({stage.a, stage.full}, a_.input.map, source.channel,
                     cursor.moved_by(source.offset), producer);
      load_lines<kB>({stage.b, stage.full}, a_.output_gradient, group * a_.output.columns + column,
                     corner_in_dy(cursor), producer);
    }
  }

  // The chunks of A, then of B, are dealt out to the producers like cards.
  __device__ void load(RingOf<kLayout>& ring, int producer) const
    requires(!kLayout.series)
  {
    constexpr int kShare = ceil_div(kA.chunks, kProducers);
    Source sources[kShare];
#pragma unroll
    for (int i = 0; i < kShare; ++i) sources[i] = source_of(producer + i * kProducers);
    const int first_b = (producer + kShare * kProducers - kA.chunks) % kProducers;

#pragma unroll 1
    for (int step = first_step; step < first_step + steps; ++step) {
      const int position = position_of(step);
      const Pixel cursor = a_.traversal.cursor_at(position);
      const Stage stage = next_empty(ring, producer);
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        const int chunk = producer + i * kProducers;
        if (chunk < kA.chunks) load_x(stage, chunk, sources[i], cursor);
      }
#pragma unroll 1
      for (int chunk = first_b; chunk < kB.chunks; chunk += kProducers) {
        load_dy(stage, chunk, position, cursor);
      }
    }
  }

  __device__ void rework(RingOf<kLayout>& ring, int warp) const {
    transpose_b(ring, warp, [](uint32_t at, float4 values) { ptx::store_shared_16(at, values); });
  }

  __device__ void transpose_b(RingOf<kLayout>& ring, int warp, auto store) const {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ring.rework_next([&](const Stage& stage) {
#pragma unroll 1
        for (int chunk = warp; chunk < kB.chunks; chunk += kWarpgroupWarps) {
          transpose_square(stage.b + chunk * kB.chunk_bytes(), store);
        }
        ptx::fence_async_proxy();
      });
    }
  }

  // The kernel is offered float32 if, and only if, it transposes.
  __device__ void multiply(RingOf<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    static_assert(kEveryFloat<Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat32>);
    if constexpr (kLayout.transposes) {
      ProductFromRegisters<kLayout> product(accumulator);
      accumulator.sum_over(ring, steps, [&](const Stage& stage) { product.add(stage); });
    } else {
      a_.dtype == Dtype::kFloat16 ? multiply_as<Dtype::kFloat16>(ring, accumulator)
                                  : multiply_as<Dtype::kBfloat16>(ring, accumulator);
    }
  }

  __device__ void store_result(const Boxes& boxes) const {
    const auto [loaded_row, lines_down] = Layout(kLayout).source_of_row(row + boxes.row);
    auto [tap, channel] = tap_and_channel(loaded_row);
    if constexpr (kLayout.has_halo()) {
      const auto [d, w] = a_.kernel[2].divmod(tap);
      tap = (d * kLayout.m_taps + lines_down) * a_.kernel[2].value + w;
    }
    boxes.for_each([&](int box_column, uint32_t source) {
      ptx::store_box(a_.result, {column + box_column, group, channel, tap, split}, source);
    });
  }

 protected:
  struct Source {
    int channel;
    int offset[kMaxRank];
  };

  // In the traversal.
  __device__ static int position_of(int step) {
    return kLayout.has_halo() ? step : step * kLayout.step_pixels();
  }

  __device__ static Stage next_empty(RingOf<kLayout>& ring, int producer) {
    const Stage stage = ring.next_empty(kA.bytes() + kB.bytes(), /*announces=*/producer == 0);
    if (kLayout.transposes) ptx::fence_async_proxy();  // Ordinary loads have read the stage.
    return stage;
  }

  __device__ static FastDivisor::Result divmod(uint32_t a, uint32_t b) {
    return {int(a / b), int(a % b)};
  }

  __device__ FastDivisor::Result tap_and_channel(int loaded_row) const {
    const auto [all_chunks, within] = divmod(loaded_row, kA.chunk_width());
    const auto [tap, chunk] = a_.channel_chunks.divmod(all_chunks);
    return {tap, chunk * kA.chunk_width() + within};
  }

  // Chunks past the last tap wrap round to the first; their results are never stored.
  __device__ Source source_of(int chunk) const {
    auto [tap, channel] = tap_and_channel(row / kLayout.m_taps + chunk * kA.chunk_width());
    Source source{group * a_.input.group_channels + channel};
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) {
      source.offset[i] = take_digit(tap, a_.kernel[i]) * a_.dilation[i];
    }
    return source;
  }

  __device__ Pixel corner_in_dy(const Pixel& cursor) const {
    const int (&lower)[kMaxRank] = a_.traversal.lower;
    return cursor.moved_by({-lower[0], -lower[1], -lower[2]});
  }

  template <Operand kOperand>
  __device__ static void load_lines(ptx::LoadDestination to, const CUtensorMap& map, int channel,
                                    const Pixel& corner, int first) {
#pragma unroll 1
    for (int line = first; line < kOperand.rows / kRegionWidth; line += kProducers) {
      ptx::load_region({to.address + line * kRegionWidth * kOperand.span, to.barrier}, map, channel,
                       corner.moved_by({0, line, 0}).transposed());
    }
  }

  __device__ void load_x(const Stage& stage, int chunk, const Source& source,
                         const Pixel& cursor) const {
    const ptx::LoadDestination to{stage.a + chunk * kA.chunk_bytes(), stage.full};
    if constexpr (kLayout.has_halo()) {
      ptx::load_region(to, a_.input.map, source.channel, cursor.moved_by(source.offset));
    } else {
      load_pixels(to, a_.input, source.channel, cursor, source.offset);
    }
  }

  __device__ void load_dy(const Stage& stage, int chunk, int position, const Pixel& cursor) const {
    if constexpr (kLayout.has_halo()) {
      static_assert(kLayout.scheme.cluster == 1);
      ptx::load_region({stage.b + chunk * kB.chunk_bytes(), stage.full}, a_.output_gradient,
                       group * a_.output.columns + column + chunk * kB.chunk_width(),
                       corner_in_dy(cursor));
    } else {
      Base::template load_b<kB>({stage.b, stage.full}, chunk, a_.output_gradient,
                                {column, group, position, 0});
    }
  }

  template <Dtype kDtype>
  __device__ void multiply_as(RingOf<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    int step = first_step;
    accumulator.sum_over(ring, steps, [&](const Stage& stage) {
      if constexpr (kLayout.series) {
        const int k_blocks = step++ < a_.whole_steps ? kLayout.k_blocks() : a_.last_k_blocks;
        accumulator.template add_product<kDtype, kA, kB>(stage, k_blocks);
      } else {
        accumulator.template add_product<kDtype, kA, kB>(stage);
      }
    });
  }

  const Arguments& a_;
};

template <Scheme kScheme>
using WeightGradient = Pipeline<WeightGradientTile<Layout{kScheme, {}}>>;

template <Scheme kScheme>
using WeightGradientTf32 = Pipeline<WeightGradientTile<Layout{kScheme, kTf32Weights}>>;

template <Scheme kScheme>
using WeightGradientHalo = Pipeline<WeightGradientTile<Layout{kScheme, kImageWeightHalo}>>;

template <Scheme kScheme>
using WeightGradientSeries = Pipeline<WeightGradientTile<Layout{kScheme, kSeriesWeightHalo}>>;

}  // namespace jaxconv::cuda::hopper
