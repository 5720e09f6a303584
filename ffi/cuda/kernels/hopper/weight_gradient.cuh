// Backward-weight as a matrix product:
//
//   dw[(tap, c), channel] = sum over pixels of  x[pixel + tap, c] * dy[pixel, channel]
//                                               A: im2col loads     B: tiled loads
//
// Pixels are the reduction, so both operands lie across K. 16-bit wgmma reads them as they are.
#pragma once

#include "cuda/kernels/hopper/pipeline.cuh"
#include "cuda/kernels/hopper/tile.cuh"

namespace jaxconv::cuda::hopper {

template <Scheme kScheme>
class WeightGradientTile : public Place<Layout{kScheme}> {
  using Base = Place<Layout{kScheme}>;

 public:
  using Arguments = WeightGradientArguments;
  using Base::column, Base::group, Base::row, Base::split;
  using Base::first_step, Base::steps, Base::kLayout;
  static constexpr Operand kA = kLayout.a_across_k();
  static constexpr Operand kB = kLayout.b_across_k();
  // A stage takes many small loads, more than one thread can issue in time.
  static constexpr int kProducers = std::min(kWarpgroupWarps, kA.chunks);
  static constexpr bool kFuses = false, kMayScatter = false;

  __device__ static void prefetch_maps(const Arguments& a) {
    ptx::prefetch_map(a.input.map);
    ptx::prefetch_map(a.output_gradient);
  }

  __device__ WeightGradientTile(const Arguments& a, int index) : Base(a.schedule, index), a_(a) {
    this->take_share_of(a.steps, a.schedule.splits);
  }

  __device__ void load(Ring<kLayout>& ring, int producer) const {
    constexpr int kShare = ceil_div(kA.chunks, kProducers);
    Source sources[kShare];
#pragma unroll
    for (int i = 0; i < kShare; ++i) sources[i] = source_of(producer + i * kProducers);

#pragma unroll 1
    for (int step = first_step; step < first_step + steps; ++step) {
      const int pixel = step * kScheme.stage.k;
      const Pixel cursor = a_.traversal.cursor_at(pixel);
      const Stage stage = ring.next_empty(/*announces=*/producer == 0);
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        const int chunk = producer + i * kProducers;
        if (chunk >= kA.chunks) break;
        ptx::load_im2col({stage.a + chunk * kA.chunk_bytes(), stage.full}, a_.input.map,
                         a_.input.rank, sources[i].channel, cursor, sources[i].offset);
      }
#pragma unroll 1
      for (int chunk = kProducers - 1 - producer; chunk < kB.chunks; chunk += kProducers) {
        Base::template load_b<kB>({stage.b, stage.full}, chunk, a_.output_gradient,
                                  {column, group, pixel, 0});
      }
    }
  }

  __device__ void multiply(Ring<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    a_.dtype == Dtype::kFloat16 ? multiply_as<Dtype::kFloat16>(ring, accumulator)
                                : multiply_as<Dtype::kBfloat16>(ring, accumulator);
  }

  __device__ Line line(int tile_row) const {
    const auto [tap, channel] = tap_and_channel(row + tile_row);
    return {channel, tap, split};
  }

 private:
  struct Source {
    int channel;
    int offset[kMaxRank];
  };

  __device__ FastDivisor::Result tap_and_channel(int matrix_row) const {
    const auto [tap, chunk] = a_.channel_chunks.divmod(matrix_row / kA.chunk_width());
    return {tap, chunk * kA.chunk_width() + matrix_row % kA.chunk_width()};
  }

  // Chunks past the last tap wrap round to the first.
  __device__ Source source_of(int chunk) const {
    auto [tap, channel] = tap_and_channel(row + chunk * kA.chunk_width());
    Source source{group * a_.input.group_channels + channel};
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) {
      source.offset[i] = pop_digit(tap, a_.kernel[i]) * a_.dilation[i];
    }
    return source;
  }

  template <Dtype kDtype>
  __device__ void multiply_as(Ring<kLayout>& ring, Accumulator<kLayout>& accumulator) const {
    accumulator.sum_over(ring, steps, [&](const Stage& stage) {
      accumulator.template add_product<kDtype, kA, kB>(stage);
    });
  }

  const Arguments& a_;
};

template <Scheme kScheme>
using WeightGradient = Pipeline<WeightGradientTile<kScheme>>;

}  // namespace jaxconv::cuda::hopper
