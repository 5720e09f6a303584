// Choosing tiles for the kernels that keep a region of pixels in shared memory.
#pragma once

#include <functional>
#include <set>

#include "core/error.h"
#include "cuda/common/halo/tiling.h"
#include "cuda/planning/pointer_plan.h"

namespace jaxconv::cuda {

struct TilingOptions {
  Operation gather;  // Forward or backward-data: which of x and y is the source.
  int granule = 1;   // A tile's width is a multiple of this.
  int most_positions = 4096;
  int extra_taps = 0;  // Which the kernel reads past the end of a filter row.
  bool width_subgrids = true;
};

// A tiling, and how many pixels of the tensor all its regions hold.
struct CountedTiling : Tiling {
  double source_pixels;
};

// The tiling with the least `seconds`, which returns infinity for one that cannot be used.
// Refuses if none can.
CountedTiling best_tiling(const Problem& problem, const TilingOptions& options,
                          const std::function<double(const CountedTiling&)>& seconds);

// How one pixel and one row are to lie in shared memory.
struct RegionFormat {
  int pixel_bytes, pixel_pitch, copy_bytes, threads;
  // If possible, rows that are `rows_apart` start `bank_shift` bytes apart in the banks.
  int rows_apart = 1, bank_shift = 0;
  int row_padding = 0;  // Bytes, in multiples of 16.
};

// The source pixels of a tile, and the tile's own pixels.
Region source_region(const Tiling& tiling, const RegionFormat& format);
Region result_region(const Tiling& tiling, const RegionFormat& format);

// Makes a region's window_pitch follow its pitch.
Region with_windows(Region region, const Tiling& tiling);

// What the kernels that walk tiles spend on each, beside their own work.
inline constexpr int kTileInstructions = 100;      // For each warp.
inline constexpr int kTileCycles = 500;            // Waiting, with one region in flight,
inline constexpr int kTwoRegionTileCycles = 1000;  // and with both operands' regions.

// Of a whole block.
double copy_instructions(const Region& region);

// From the first copy of a region to the arrival of the last.
double copy_latency(const Region& region, int copy_bytes);

// For blocks that stay and take tile after tile: repeats the grid, which covers one tile, until it
// fills the GPU. Returns how many times.
int spread_over_tiles(Workload& workload, const Device& device, const Tiling& tiling);

// estimate_seconds, or infinity if the blocks need more shared memory than there is.
double seconds_if_it_fits(const Request& request, const Workload& workload);

// The plan of a kernel that does not split. `describe(tiling)` gives its arguments and workload.
// For the best tiling, `refine` takes its place, and may take longer.
Plans plan_tiles(const Request& request, const Kernel& kernel, const TilingOptions& options,
                 auto describe, auto refine) {
  require(request.split_k <= 1, "does not split its reduction, but split_k is ", request.split_k);
  const auto [arguments, workload] =
      refine(best_tiling(request.problem, options, [&](const CountedTiling& tiling) {
        return seconds_if_it_fits(request, describe(tiling).second);
      }));
  return {make_plan(request, kernel, arguments, workload)};
}

Plans plan_tiles(const Request& request, const Kernel& kernel, const TilingOptions& options,
                 auto describe) {
  return plan_tiles(request, kernel, options, describe, describe);
}

// Plans for a reduction over tiles, which `describe(tiling, splits)` gives as arguments and
// workload. `blocks` of them make up one part. Each split gets the tiling that suits it.
Plans plan_split_tiles(const Request& request, const Kernel& kernel, const TilingOptions& options,
                       int64_t blocks, int most_resident, auto describe, auto refine) {
  const int64_t slots = request.device.multiprocessors;
  std::set<int> candidates;
  for (int resident = 1; resident <= most_resident; ++resident) {
    // One wave of blocks is enough, since they all take the same time.
    for (int splits :
         split_candidates(request, blocks, request.problem.output_pixels(), resident * slots)) {
      if (splits == 1 || request.split_k || splits * blocks <= resident * slots) {
        candidates.insert(splits);
      }
    }
  }
  Plans plans;
  for (int splits : candidates) {
    const CountedTiling tiling = best_tiling(request.problem, options, [&](const auto& tiling) {
      return seconds_if_it_fits(request, describe(tiling, splits).second);
    });
    if (splits > tiling.tiles && !request.split_k) break;
    auto [arguments, workload] = refine(tiling, splits);
    workload.tiles_per_block = ceil_div(int64_t{tiling.tiles}, splits);
    plans.push_back(make_plan(request, kernel, arguments, workload));
  }
  return plans;
}

Plans plan_split_tiles(const Request& request, const Kernel& kernel, const TilingOptions& options,
                       int64_t blocks, int most_resident, auto describe) {
  return plan_split_tiles(request, kernel, options, blocks, most_resident, describe, describe);
}

}  // namespace jaxconv::cuda
