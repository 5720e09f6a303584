// Plans for weight_gradient.cuh.
#include "cuda/families/grouped/planner.h"

namespace jaxconv::cuda {
namespace {

// Of a warp, for each mma.sync with its operands.
constexpr int kMmaInstructions = 9, kTf32MmaInstructions = 30;
constexpr int kCyclesPerInstruction = 2;

class WeightGradientPlanner : GroupedPlanner {
 public:
  using GroupedPlanner::GroupedPlanner;

  Plans plans() {
    common_.slices = FastDivisor(ceil_div(channels_, kernel_.scheme.stage.n));
    common_.tap_blocks = FastDivisor(ceil_div(common_.taps, layout_.taps_in_block()));
    // The eight pixels of one matrix are then in one row.
    return plan_split_tiles(
        request_, kernel_, {.gather = Operation::kForward, .granule = 8},
        int64_t(common_.slices.value) * common_.tap_blocks.value,
        layout_.blocks_per_multiprocessor(),
        [&](const CountedTiling& tiling, int splits) { return describe(tiling, splits); });
  }

 private:
  int offset(int pixel, int gaps) const {
    return layout_.weight_pixel_offset(problem_.lhs_dtype, pixel, gaps);
  }

  Described describe(const CountedTiling& tiling, int splits) const {
    GroupedArguments a = common_;
    a.destination = destination_for(request_, splits, 2, channels_);
    a.tiling = tiling;
    a.tile_step = splits;
    a.tile_offset = 2 * kGroupedZeroBytes;  // The table of taps lies between.
    const TileAxis& width = tiling.axes[kWidth];
    a.window_step = FastDivisor(width.step);
    RegionFormat format{offset(1, 0), offset(1, 1), a.source.copy_bytes, layout_.threads()};
    a.dy_region = result_region(tiling, format);
    format.pixel_pitch = offset(1, 0);
    format.row_padding = offset(0, ceil_div(width.extent, width.step));
    a.region = source_region(tiling, format);
    a.region.window_pitch[kWidth] = offset(width.step, 1);

    const int64_t blocks = int64_t(a.slices.value) * a.tap_blocks.value;
    const int stage_bytes = a.region.bytes + a.dy_region.bytes, warps = layout_.threads() / 32;
    const double tiles = ceil_div(tiling.tiles, splits);
    const double steps = ceil_div(tiling.positions * element_bytes_, 32);
    const double mmas = steps * kernel_.scheme.stage.m / 16;  // Of one warp.
    const double instructions =
        mmas * (is_tf32(problem_.lhs_dtype) ? kTf32MmaInstructions : kMmaInstructions) +
        kTileInstructions;
    const double copying = copy_instructions(a.region) + copy_instructions(a.dy_region);
    const BlockCost cost{
        .tensor = tiles * warps * mmas * mma_cycles_,
        .issue = tiles * (warps * instructions + copying) / kIssuedPerCycle,
        .shared = tiles * (kLdmatrixCycles * warps * mmas + stage_bytes / kRegionCopyBytesPerCycle),
        .latency = kFirstLoadCycles +
                   tiles * (kTwoRegionTileCycles + copy_latency(a.region, a.source.copy_bytes) +
                            copy_latency(a.dy_region, a.rhs.copy_bytes) +
                            kCyclesPerInstruction * instructions)};
    return {a,
            {.grid = {blocks * splits, layout_.threads(),
                      a.tile_offset + kernel_.scheme.stages * stage_bytes},
             .most_resident = layout_.blocks_per_multiprocessor(),
             .cost = cost,
             .issued_flops = mma_flops(problem_.lhs_dtype) * mmas * warps * tiling.tiles * blocks,
             .loaded_bytes = (tiling.source_pixels + problem_.output_pixels()) *
                             a.source.row_bytes * a.tap_blocks.value,
             .splits = splits}};
  }
};

}  // namespace

Plans plan_grouped_weight(const Request& request, const Kernel& kernel) {
  return WeightGradientPlanner(request, kernel).plans();
}

}  // namespace jaxconv::cuda
