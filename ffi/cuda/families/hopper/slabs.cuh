// The way out of the fused kernels, and of those for 8 bits:
//
//   sums --st.shared--> the warp's slab --ld.shared--> runs --steps--> 16-byte stores
//
// A slab is a few whole rows of a warp's sums, still in 32 bits. On the way through it, a thread
// trades its scattered pairs for a run of eight channels, which is the same in every row. So the
// steps are a short loop, sums over pixels need no other lane, and any row can go to any pixel.
#pragma once

#include "cuda/families/hopper/accumulator.cuh"
#include "cuda/families/hopper/arguments.h"
#include "cuda/families/hopper/runs.cuh"

namespace jaxconv::cuda::hopper {

// `Steps` finishes kRuns runs of sums at a time, and may tally them: see value_steps.cuh.
template <class Tile, class Steps, class Sums = Accumulator<Tile::kLayout>,
          int kRuns = Tile::kLayout.registers().consumer_runs>
class SlabExit {
  static constexpr Layout kLayout = Tile::kLayout;
  using Own = Partition<kLayout>;
  static constexpr Slab kSlab = kLayout.slab();
  static constexpr int kRowLanes = kSlab.row_lanes(), kRowsAtOnce = 32 / kRowLanes;
  static constexpr int kSlabs = Own::kFragments * kWarpRows / kSlab.rows;
  static_assert(Own::kColumns == kLayout.scheme.stage.n && kSlab.rows % (kRuns * kRowsAtOnce) == 0);

 public:
  static constexpr bool kHasBarriers = false;

  __device__ SlabExit(const Tile::Arguments& a, int warp) : a_(a), partition_{warp} {}

  __device__ __forceinline__ void run(const Tile& tile, RingOf<kLayout>& ring, bool) {
    Steps::for_each_operand(a_, [&](const void* tensor, int size = size_of(kFusedDtype)) {
      prefetch(tile, tensor, size);
    });
    Sums accumulator(partition_.warp);
    tile.multiply(ring, accumulator);

    // Registers cannot be indexed, so the loop asks of every later slab whether it is the next.
    write<0>(accumulator.sums);
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) {
      __syncwarp();
      finish(tile, slab);
      __syncwarp();
      write_one_of<1>(slab + 1, accumulator.sums);
    }
    if constexpr (requires { a_.tally; }) {
      if (a_.tally.partials.data) hand_in(tile);
    }
  }

  __device__ static void drain() {}

 private:
  // As far as L2, while the tile is multiplied.
  __device__ void prefetch(const Tile& tile, const void* tensor, int size) const {
    const int line_columns = size == 2 ? kWidestSpan / 2 : kWidestSpan / 4;
    if (!tensor) return;
    const int lane = ptx::lane_index();
    const int end = min(tile.column + Own::kColumns, a_.output.columns);
#pragma unroll 1
    for (int fragment = lane / kWarpRows; fragment < Own::kFragments; fragment += 32 / kWarpRows) {
      const int pixel = tile.pixel(partition_.warp_row(fragment) + lane % kWarpRows);
#pragma unroll 1
      for (int column = tile.column; pixel >= 0 && column < end; column += line_columns) {
        ptx::prefetch_line(static_cast<const char*>(tensor) +
                           a_.output.element(pixel, tile.group, column) * size);
      }
    }
  }

  template <int kFirst>
  __device__ void write_one_of(int slab, const auto& sums) const {
    if constexpr (kFirst < kSlabs) {
      slab == kFirst ? write<kFirst>(sums) : write_one_of<kFirst + 1>(slab, sums);
    }
  }

  // See partition.cuh for which sums a thread has.
  template <int kIndex>
  __device__ void write(const auto& sums) const {
    constexpr int kFragment = kIndex * kSlab.rows / kWarpRows;
    constexpr int kFirstRow = kIndex * kSlab.rows % kWarpRows;
    const int lane = ptx::lane_index();
#pragma unroll
    for (int half = kFirstRow / 8; half <= (kFirstRow + kSlab.rows - 1) / 8; ++half) {
      const uint32_t row = 8 * half + lane / 4 - kFirstRow;
      if (row >= kSlab.rows) continue;
      const uint32_t first = start() + Slab(kSlab).offset(row, 0, lane % 4 * 2);
#pragma unroll
      for (int run = 0; run < Own::kColumns / kRun; ++run) {
        const auto* pair = sums + kFragment * Own::kFragmentSums + 4 * run + 2 * half;
        ptx::store_shared_pair(first + Slab(kSlab).offset(0, run, 0), std::bit_cast<float>(pair[0]),
                               std::bit_cast<float>(pair[1]));
      }
    }
  }

  __device__ void finish(const Tile& tile, int slab) {
    const int lane = ptx::lane_index(), first_row = slab * kSlab.rows;
    // Finding a row's pixel takes a chain of divisions, so the lanes find them all at once.
    const int pixels = tile.pixel(partition_.warp_row(first_row / kWarpRows) +
                                  first_row % kWarpRows + lane % kSlab.rows);
    const bool has_run = is_inside(tile, lane);
    const int run = min(lane % kRowLanes, Own::kColumns / kRun - 1);
#pragma unroll 1
    for (int top = 0; top < kSlab.rows; top += kRuns * kRowsAtOnce) {
      Runs<kRuns> runs{a_.output.columns, has_run ? tile.column + run * kRun : 0};
      float sums[kRuns * kRun];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const int row = top + i * kRowsAtOnce + lane / kRowLanes,
                  pixel = __shfl_sync(~0u, pixels, row);
        runs.pixels[i] = has_run ? pixel : -1;
#pragma unroll
        for (int j = 0; j < kRun; j += 4) {
          const uint4 four = ptx::load_shared_16(start() + Slab(kSlab).offset(row, run, j));
          float* to = sums + i * kRun + j;
          to[0] = __uint_as_float(four.x), to[1] = __uint_as_float(four.y);
          to[2] = __uint_as_float(four.z), to[3] = __uint_as_float(four.w);
        }
      }
      steps_.finish(a_, tile, runs, sums);
    }
  }

  // After the last tile of a part.
  __device__ void hand_in(const Tile& tile) {
    constexpr int kWarps = kLayout.warps_of_tile();
    const Tally& tally = a_.tally;
    const auto [image, within] = tally.image_tiles.divmod(tile.index);
    if (within < tally.image_tiles.value - tally.period.value) return;
    const int turn = a_.schedule.column_tiles.divide(tally.period.divmod(within).remainder);
    const int part =
        (turn * kLayout.scheme.cluster + tile.rank()) * kWarps + partition_.warp % kWarps;
    const int lane = ptx::lane_index();
    steps_.hand_in([&](int value, const Run& run) {
      if (lane < kRowLanes && is_inside(tile, lane)) {
        store_run(tally.partials.at(image, part, value) + tile.column + lane * kRun, run);
      }
    });
  }

  __device__ bool is_inside(const Tile& tile, int lane) const {
    const int column = lane % kRowLanes * kRun;
    return column < Own::kColumns && tile.column + column < a_.output.columns;
  }

  __device__ uint32_t start() const {
    return ptx::shared_base() + kLayout.slabs_start() + partition_.warp * kSlab.bytes();
  }

  const Tile::Arguments& a_;
  const Own partition_;
  Steps steps_;
};

}  // namespace jaxconv::cuda::hopper
