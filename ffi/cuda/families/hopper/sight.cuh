// Which pixel of the source each row of a stage is. A helper must know, since padding stays zero.
#pragma once

#include "cuda/common/ptx/warp.cuh"
#include "cuda/common/traversal.h"
#include "cuda/families/hopper/layout.h"
#include "cuda/families/hopper/step_arguments.h"

namespace jaxconv::cuda::hopper {

// The rows are those of an im2col load from row `first` of the traversal. Each lane keeps track of
// one of its warp's rows.
template <Passes kPasses>
class Im2colSight {
  static constexpr int kWarpRows = kPasses.warp_rows();
  static_assert(kPasses.count() * kWarpRows <= 32 && kPasses.rows % kPasses.block_rows() == 0);

 public:
  __device__ Im2colSight(const Rework& source, const Traversal& traversal, int first, int warp)
      : source_(source) {
    const int lane = ptx::lane_index();
    cursor_ =
        traversal.cursor_at(first + Passes(kPasses).row(lane / kWarpRows, warp, lane % kWarpRows));
  }

  // Turns to the load that has this offset.
  __device__ void look(const int (&offset)[kMaxRank]) {
    own_ = source_.pixel_at(cursor_.moved_by(offset));
  }

  // Of the thread's row in that pass; -1 for padding.
  __device__ int pixel(int pass) const {
    return __shfl_sync(~0u, own_, pass * kWarpRows + ptx::lane_index() / kPasses.row_lanes());
  }

  // Whether another tile has that row among its own.
  __device__ static bool is_halo(int) { return false; }

 private:
  const Rework& source_;
  Pixel cursor_;
  int own_;
};

// The rows are those of region `first`, of `kHeight` lines, and of its halo. A thread's rows lie
// one below the other.
template <Passes kPasses, int kHeight>
class RegionSight {
  static constexpr int kPassLines = kPasses.block_rows() / kRegionWidth;

 public:
  __device__ RegionSight(const Rework& source, const Traversal& traversal, int first, int warp)
      : source_(source), traversal_(traversal) {
    const int row = Passes(kPasses).row(0, warp, ptx::lane_index() / kPasses.row_lanes());
    line_ = row / kRegionWidth;
    cursor_ = traversal.cursor_at(first).moved_by({0, line_, row % kRegionWidth});
  }

  // One load has all the taps along the height, so it has no offset there.
  __device__ void look(const int (&offset)[kMaxRank]) {
    top_ = source_.pixel_at(cursor_.moved_by({offset[0], -cursor_.position[1], offset[2]}));
  }

  __device__ int pixel(int pass) const {
    const uint32_t height = cursor_.position[1] + pass * kPassLines;
    const bool is_loaded = line_ + pass * kPassLines < kPasses.rows / kRegionWidth;
    const bool is_inside = is_loaded && top_ >= 0 && height < source_.sizes[1];
    return is_inside ? int(top_ + height * source_.sizes[2]) : -1;
  }

  __device__ bool is_halo(int pass) const {
    return uint32_t(line_ + pass * kPassLines + traversal_.lower[1]) >= kHeight;
  }

 private:
  const Rework& source_;
  const Traversal& traversal_;
  Pixel cursor_;
  int line_;
  int top_;  // The pixel at the top of the thread's column of the image.
};

template <Layout kLayout>
using SightOf =
    std::conditional_t<kLayout.has_halo(), RegionSight<kLayout.passes(), kLayout.region_height()>,
                       Im2colSight<kLayout.passes()>>;

}  // namespace jaxconv::cuda::hopper
