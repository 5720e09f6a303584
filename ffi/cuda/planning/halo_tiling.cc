#include "cuda/planning/halo_tiling.h"

#include <bit>
#include <climits>
#include <cmath>
#include <set>

#include "core/error.h"
#include "cuda/common/phases.h"

namespace jaxconv::cuda {
namespace {

constexpr int64_t kMaxExtent = 1 << 13, kMaxRegionPixels = 1 << 17, kMaxCoordinate = 1 << 30;

// A warp's instructions in each of the nested loops that copy a region.
constexpr int kRegionInstructions = 50, kPlaneInstructions = 20, kColumnInstructions = 40,
              kRowInstructions = 8;
// And its cycles. Copies of 2 bytes pass through registers, so it waits for every few rows.
constexpr int kColumnCycles = 150, kRowCycles = 25, kWaitCycles = 800, kRowsInWait = 4;

// An axis, cut into tiles of one size.
struct Cut {
  TileAxis axis;
  double source_pixels;
};

int64_t count_below(const TileAxis& axis, int64_t first, int64_t limit) {
  const int64_t period = int64_t(axis.positions.value) * axis.step * axis.source_step;
  const int64_t span = std::max<int64_t>(0, limit - first), subgrids = axis.subgrids.value;
  const int64_t whole = span / period;
  if (whole >= axis.tiles.value) return axis.tiles.value * subgrids;
  return whole * subgrids + std::min(subgrids, span % period);
}

double pixels_inside(const TileAxis& axis) {
  double pixels = 0;
  for (int64_t i = 0; i < axis.extent; ++i) {
    const int64_t first = axis.origin + i * axis.source_step;
    pixels += count_below(axis, first, axis.source_size) - count_below(axis, first, 0);
  }
  return pixels;
}

// Powers of two, and the sizes that cut the axis evenly into as many tiles.
std::set<int64_t> tile_sizes(int64_t positions, int granule, int most) {
  std::set<int64_t> sizes;
  for (int64_t size = granule; size <= most; size *= 2) {
    if (size < positions) sizes.insert(size);
    sizes.insert(round_up(ceil_div(positions, ceil_div(positions, size)), granule));
  }
  return sizes;
}

std::vector<Cut> cuts_of(const std::array<Axis, kMaxRank>& axes, int index,
                         const TilingOptions& options) {
  const Axis& of = axes[index];
  const bool is_width = index == kWidth;
  const PhasedAxis phased(options.gather, of);
  require(phased.phases <= kMaxTilePhases, "takes backward strides up to ", kMaxTilePhases,
          ", not ", of.stride);
  require(std::max({of.input, of.output * of.stride, of.window(), std::abs(of.padding_low)}) <
              kMaxCoordinate / 2,
          "takes sizes, windows and padding below 2^29");
  const bool subgrids = of.stride == 1 && of.kernel > 1 && (options.width_subgrids || !is_width);
  const int subgrid_step = subgrids ? of.dilation : 1;
  TileAxis axis{.step = int(phased.step),
                .spacing = of.kernel > 1 ? int(phased.spacing / subgrid_step) : 1,
                .tap_step = int(phased.tap_step),
                .kernel = int(of.kernel),
                .origin = INT_MAX,
                .source_step = subgrid_step,
                .source_size = int(phased.source_size),
                .result_size = int(phased.result_size),
                .result_step = FastDivisor(phased.phases * subgrid_step),
                .subgrids = FastDivisor(std::min<int64_t>(subgrid_step, phased.result_size)),
                .phases = FastDivisor(phased.phases)};
  axis.result_pitch = axis.result_step.value;
  for (int i = index + 1; i < kMaxRank; ++i)
    axis.result_pitch *= PhasedAxis(options.gather, axes[i]).result_size;
  for (int i = 0; i < phased.phases; ++i) {
    const Phase phase = phased.phase(i);
    if (phase.taps) axis.origin = std::min<int>(axis.origin, phase.origin);
  }
  int64_t reach = 0;  // Of a position's last tap.
  for (int i = 0; i < phased.phases; ++i) {
    const Phase phase = phased.phase(i);
    if (phase.taps == 0) continue;
    axis.phase[i] = {int(phase.origin - axis.origin), int(phase.taps), int(phase.first_tap)};
    const int64_t taps = phase.taps + (is_width ? options.extra_taps : 0);
    reach = std::max(reach, axis.phase[i].offset + (taps - 1) * axis.spacing);
  }

  std::vector<Cut> cuts;
  const int64_t positions = ceil_div(phased.positions, subgrid_step);
  for (int64_t size :
       tile_sizes(positions, is_width ? options.granule : 1, options.most_positions)) {
    const int64_t extent = (size - 1) * axis.step + reach + 1;
    if (extent > kMaxExtent || extent * subgrid_step >= kMaxCoordinate) break;
    axis.positions = FastDivisor(size);
    axis.tiles = FastDivisor(ceil_div(positions, size));
    axis.extent = extent;
    cuts.push_back({axis, pixels_inside(axis)});
  }
  return cuts;
}

// Completes a region whose sizes and steps are set.
Region laid_out(Region region, const std::array<int, kMaxRank>& extent,
                const RegionFormat& format) {
  const int dense = round_up(extent[kWidth] * format.pixel_pitch, 16) + format.row_padding;
  region.pitch[kWidth] = format.pixel_pitch;
  region.pitch[kHeight] = dense;
  for (int pitch = dense; format.bank_shift && pitch < dense + kBankBytes; pitch += 16) {
    if (int64_t(pitch) * format.rows_apart % kBankBytes != format.bank_shift) continue;
    region.pitch[kHeight] = pitch;
    break;
  }
  region.pitch[kDepth] = extent[kHeight] * region.pitch[kHeight];
  region.bytes = round_up(extent[kDepth] * region.pitch[kDepth], kBankBytes);

  region.copy_bits = std::countr_zero(unsigned(format.pixel_bytes / format.copy_bytes));
  region.depth = extent[kDepth];
  region.copies_in_row = extent[kWidth] << region.copy_bits;
  region.height = FastDivisor(extent[kHeight]);
  region.width = FastDivisor(extent[kWidth]);
  // Whole quarter-warps, which cp.async serves one at a time, keep to one row.
  region.copies_at_once = FastDivisor(std::min(round_up(region.copies_in_row, 8), format.threads));
  region.rows_at_once = std::min(extent[kHeight], format.threads / region.copies_at_once.value);
  return region;
}

}  // namespace

CountedTiling best_tiling(const Problem& problem, const TilingOptions& options,
                          const std::function<double(const CountedTiling&)>& seconds) {
  require_indexable(problem);
  std::array axes = problem.axes;
  const int64_t images = problem.rank == kMaxRank ? problem.batch : 1;
  if (problem.rank < kMaxRank) {
    axes[kWidth - problem.rank] = {.input = problem.batch, .output = problem.batch};
  }
  const auto depths = cuts_of(axes, kDepth, options);
  const auto heights = cuts_of(axes, kHeight, options);
  const auto widths = cuts_of(axes, kWidth, options);

  CountedTiling best;
  double least = INFINITY;
  auto consider = [&](const Cut& d, const Cut& h, const Cut& w) {
    int64_t tiles = images, positions = 1, region_pixels = 1, phases = 1;
    for (const TileAxis* axis : {&d.axis, &h.axis, &w.axis}) {
      tiles *= int64_t(axis->tiles.value) * axis->subgrids.value;
      positions *= axis->positions.value, region_pixels *= axis->extent,
          phases *= axis->phases.value;
    }
    if (positions > options.most_positions || region_pixels > kMaxRegionPixels || tiles > INT_MAX)
      return;
    const CountedTiling tiling{{{d.axis, h.axis, w.axis}, int(tiles), int(phases), int(positions)},
                               images * d.source_pixels * h.source_pixels * w.source_pixels};
    if (const double time = seconds(tiling); time < least) least = time, best = tiling;
  };
  for (const Cut& d : depths) {
    for (const Cut& h : heights) {
      for (const Cut& w : widths) consider(d, h, w);
    }
  }
  require(least < INFINITY, "cannot fit this filter's window in shared memory");
  return best;
}

Region source_region(const Tiling& tiling, const RegionFormat& format) {
  Region region;
  std::array<int, kMaxRank> extent;
  for (int i = 0; i < kMaxRank; ++i) {
    const TileAxis& axis = tiling.axes[i];
    region.size[i] = axis.source_size, region.step[i] = axis.source_step, extent[i] = axis.extent;
  }
  return with_windows(laid_out(region, extent, format), tiling);
}

Region with_windows(Region region, const Tiling& tiling) {
  for (int i = 0; i < kMaxRank; ++i) region.window_pitch[i] = tiling.axes[i].step * region.pitch[i];
  return region;
}

Region result_region(const Tiling& tiling, const RegionFormat& format) {
  Region region;
  std::array<int, kMaxRank> extent;
  for (int i = 0; i < kMaxRank; ++i) {
    const TileAxis& axis = tiling.axes[i];
    region.size[i] = axis.result_size, region.step[i] = axis.result_step.value;
    extent[i] = axis.positions.value;
  }
  return laid_out(region, extent, format);
}

double copy_instructions(const Region& region) {
  const double warps = ceil_div(region.rows_at_once * region.copies_at_once.value, 32);
  const double passes = double(region.copies_in_row) / region.copies_at_once.value;
  const int rows = ceil_div(region.height.value, region.rows_at_once);
  const double plane =
      kPlaneInstructions + passes * (kColumnInstructions + kRowInstructions * rows);
  return warps * (kRegionInstructions + region.depth * plane);
}

double copy_latency(const Region& region, int copy_bytes) {
  const double columns = region.depth * ceil_div(region.copies_in_row, region.copies_at_once.value);
  const int rows = ceil_div(region.height.value, region.rows_at_once);
  return columns * (kColumnCycles + (copy_bytes == 2 ? kWaitCycles * ceil_div(rows, kRowsInWait)
                                                     : kRowCycles * rows));
}

int spread_over_tiles(Workload& workload, const Device& device, const Tiling& tiling) {
  Grid& grid = workload.grid;
  const int resident = resident_blocks(device, std::min(grid.shared_bytes, device.shared_bytes),
                                       workload.most_resident);
  const int copies =
      std::clamp<int64_t>(resident * device.multiprocessors / grid.blocks, 1, tiling.tiles);
  grid.blocks *= copies;
  workload.tiles_per_block = ceil_div(int64_t{tiling.tiles}, copies);
  return copies;
}

double seconds_if_it_fits(const Request& request, const Workload& workload) {
  if (workload.grid.shared_bytes > request.device.shared_bytes) return INFINITY;
  return estimate_seconds(request, workload);
}

}  // namespace jaxconv::cuda
