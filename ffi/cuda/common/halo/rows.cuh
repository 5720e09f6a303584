#pragma once

#include "cuda/common/halo/region.cuh"
#include "cuda/common/ptx/mma.cuh"

namespace jaxconv::cuda {

// A lane's rows of a product whose rows are the positions of a tile, from `first` on.
template <int kCount>
class LaneRows {
 public:
  __device__ LaneRows(const Tiling& tiling, const TilePhase& phase, const Region& layout,
                      const char* region, int first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int index = first + 8 * i + ptx::mma_row();
      const Position position = position_in_tile(tiling, index);
      // Rows past the tile read the first window. Their sums are dropped.
      windows[i] = region + (index < tiling.positions ? offset_in_region(layout, position) : 0);
      pixels_[i] = unhoisted(phase.holds(position) ? phase.result_pixel(position) : ~0u);
    }
  }

  // The row of the result. Indexing by a variable would take the array out of the registers.
  __device__ Row operator()(int index) const {
    int pixel = pixels_[0];
#pragma unroll
    for (int i = 1; i < kCount; ++i) pixel = index == i ? pixels_[i] : pixel;
    return {pixel, pixel >= 0};
  }

  const char* windows[kCount];

 private:
  int pixels_[kCount];
};

// Gives the block's warps `rows` positions of a phase at a time, in turn: body(phase, first).
// There are `warps`, of which this is number `warp`.
__device__ inline void share_positions(int positions, int phases, int rows, int warp, int warps,
                                       auto body) {
  int first = warp * rows;
#pragma unroll 1
  for (int phase = 0; phase < phases; ++phase) {
#pragma unroll 1
    for (; first < positions; first += warps * rows) body(phase, first);
    first -= round_up(positions, rows);
  }
}

}  // namespace jaxconv::cuda
