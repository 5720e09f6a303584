// What all kinds of tile have in common.
#pragma once

#include "cuda/common/ptx/tma.cuh"
#include "cuda/families/hopper/arguments.h"
#include "cuda/families/hopper/layout.h"

namespace jaxconv::cuda::hopper {

// One row for each pixel from `cursor` on, displaced by `offset`.
__device__ inline void load_pixels(ptx::LoadDestination to, const Input& input, int channel,
                                   const Pixel& cursor, const int (&offset)[kMaxRank]) {
  if (input.rank == 0) return ptx::load_box<1>(to, input.map, {channel, cursor.image, 0, 0});
  ptx::load_im2col(to, input.map, input.rank, channel, cursor, offset);
}

// A warp's rows of some neighbouring staging buffers. Each is one box for TMA.
struct Boxes {
  int row, first_column, end_column, width;  // Within the tile.
  uint32_t first_address, buffer_bytes;

  // Calls visit(column, address).
  __device__ void for_each(auto visit) const {
    int column = first_column;
    uint32_t address = first_address;
#pragma unroll 1
    do {
      visit(column, address);
      column += width, address += buffer_bytes;
    } while (column < end_column);
  }
};

// The blocks of a cluster take neighbouring rows of the same columns, so they need the same B.
template <Layout kTileLayout>
struct WorkTile {
  static constexpr Layout kLayout = kTileLayout;
  static constexpr Scheme kScheme = kLayout.scheme;

  int column, group = 0, phase = 0, row, split = 0;
  int first_step = 0, steps;

  __device__ WorkTile(const Schedule& schedule, int index) {
    column = take_digit(index, schedule.column_tiles) * kScheme.stage.n;
    if (!schedule.is_plain) {
      group = take_digit(index, schedule.groups);
      phase = take_digit(index, schedule.phases);
      const auto [part, row_tile] = schedule.row_tiles.divmod(index);
      split = part, index = row_tile;
    }
    row = (index * kScheme.cluster + rank()) * kLayout.positions_per_tile();
  }

  __device__ static int rank() { return blockIdx.x % kScheme.cluster; }

  __device__ void take_share_of(int all_steps, const FastDivisor& splits) {
    if (kLayout.has_slabs()) return void(steps = all_steps);  // These kernels split no sum.
    const auto [each, spare] = splits.divmod(all_steps);
    first_step = split * each + min(split, spare);
    steps = each + (split < spare);
  }

  // Each block fetches its share of a chunk's rows, for the whole cluster. `at.z` counts rows.
  template <Operand kB>
  __device__ static void load_b(ptx::LoadDestination to, int chunk, const CUtensorMap& map,
                                int4 at) {
    const int first_row = rank() * (kB.rows / kScheme.cluster);
    to.address += chunk * kB.chunk_bytes() + first_row * kB.span;
    at.x += chunk * kB.chunk_width();
    at.z += first_row;
    ptx::load_box<kScheme.cluster>(to, map, at);
  }
};

}  // namespace jaxconv::cuda::hopper
