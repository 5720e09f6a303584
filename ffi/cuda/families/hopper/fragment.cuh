// How a consumer hands its sums to the epilogue: all at once, while they are still in registers.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/ptx/global.cuh"
#include "cuda/families/hopper/staging.cuh"

namespace jaxconv::cuda::hopper {

// A tile's values of a per-channel operand. Each lane holds every 32nd, and shuffles hand them out.
// They load before the tile is multiplied and stay raw until after, so nothing waits for them.
template <Layout kLayout>
class ChannelsInLanes {
  static constexpr int kCount = Partition<kLayout>::kColumns / 32;

 public:
  // Columns past the edge wrap round.
  __device__ ChannelsInLanes(const void* const& data, const Dtype& dtype,
                             const FastDivisor& channels, int first)
      : dtype_(dtype), channels_(channels), first_(first) {
    if (!data) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int channel = channels.divmod(first + 32 * i + ptx::lane_index()).remainder;
      bits_[i] = dtype == Dtype::kFloat32
                     ? ptx::load_now(static_cast<const uint32_t*>(data) + channel)
                     : ptx::load_now(static_cast<const uint16_t*>(data) + channel);
    }
  }

  __device__ ChannelsInLanes(const ChannelsInLanes& like, const void* data, const Dtype& dtype)
      : ChannelsInLanes(data, dtype, like.channels_, like.first_) {}

  // That of column 32 * i + lane.
  __device__ float value(int i) const {
    uint32_t bits = bits_[i];
    ptx::pin(bits);
    return dtype_ == Dtype::kFloat32 ? __uint_as_float(bits) : widen(dtype_, bits);
  }

 private:
  const Dtype& dtype_;
  const FastDivisor& channels_;
  const int first_;
  uint32_t bits_[kCount] = {};
};

// A thread's share of a tile, as EpilogueSteps wants it.
template <class Tile>
struct TileFragment {
  static constexpr Layout kLayout = Tile::kLayout;
  using Own = Partition<kLayout>;

  Own::Sums& sums;
  const Own& partition;
  const Tile& tile;
  Staging<Tile>& staging;

  __device__ void for_each_channel(const ChannelsInLanes<kLayout>& channels, auto step) const {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int i = 0; i < Own::kColumns / 32; ++i) {
      const float held = channels.value(i);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float value = __shfl_sync(~0u, held, j / 2 * 8 + lane % 4 * 2 + j % 2);
#pragma unroll
        for (int f = 0; f < Own::kFragments; ++f) {
          float* upper = sums + f * Own::kFragmentSums + 16 * i + j / 2 * 4 + j % 2;
          step(upper[0], value), step(upper[2], value);
          ptx::pin(upper[0]), ptx::pin(upper[2]);  // Or all the shuffles come first, and spill.
        }
      }
    }
  }

  // A thread then has only two channels.
  __device__ void for_each_channel(const ChannelsInLanes<kLayout>& channels, auto step) const
    requires(kLayout.swapped)
  {
    const int column = partition.warp_in_group() * kWarpRows + ptx::lane_index() / 4;
    const float low = channels.value(0), high = channels.value(1), held = column < 32 ? low : high;
    const float values[] = {__shfl_sync(~0u, held, column), __shfl_sync(~0u, held, column + 8)};
#pragma unroll
    for (int i = 0; i < Own::kFragments * Own::kFragmentSums; ++i) step(sums[i], values[i / 2 % 2]);
  }

  // The one such operand is the residual, and the tile has its maps.
  __device__ void for_each_element(const auto&, auto step) const {
    // Unpinned, the compiler merges the three types' steps, and runs out of registers.
    staging.read_residual(tile, sums, [&](float& sum, float value) {
      step(sum, value);
      ptx::pin(sum);
    });
  }

  __device__ void in_batches(auto body) const { body(*this); }
  __device__ void store() const { staging.store(tile, sums); }
};

}  // namespace jaxconv::cuda::hopper
