// Plans for weight_gradient.cuh.
#include "cuda/families/depthwise/planner.h"

namespace jaxconv::cuda {
namespace {

constexpr int kStripInstructions = 50;  // Of a warp.
constexpr int kTileInstructionsPerThread = 3;

class WeightGradientPlanner : DepthwisePlanner {
 public:
  using DepthwisePlanner::DepthwisePlanner;

  Plans plans() const {
    const int width = problem_.axes[kWidth].kernel;
    const int runs_in_row = ceil_div(width, kernel_.scheme.partition.k);
    int run_taps = ceil_div(width, runs_in_row);
    if (run_of_taps(run_taps) != run_taps) ++run_taps;
    const int runs = problem_.taps() / width * runs_in_row;
    const int run_blocks = ceil_div(runs, layout_.teams());
    const int runs_in_block = ceil_div(runs, run_blocks);
    const DepthwiseWeightArguments shared{
        .x = source(problem_.input_channels, multiplier_ > 1),
        .dy = source(problem_.output_channels, false),
        .multiplier = FastDivisor(multiplier_),
        .run_taps = run_taps,
        .runs = runs,
        .workers = layout_.teams() / runs_in_block,
        .runs_in_row = FastDivisor(runs_in_row),
        .filter_height = FastDivisor(problem_.axes[kHeight].kernel),
        .runs_in_block = FastDivisor(runs_in_block),
        .slices = FastDivisor(slices_),
        .run_blocks = FastDivisor(run_blocks)};
    return plan_split_tiles(
        request_, kernel_,
        {.gather = Operation::kForward, .extra_taps = runs_in_row * run_taps - width},
        slices_ * run_blocks, layout_.blocks_per_multiprocessor(),
        [&](const CountedTiling& tiling, int splits) { return describe(shared, tiling, splits); });
  }

 private:
  std::pair<DepthwiseWeightArguments, Workload> describe(DepthwiseWeightArguments a,
                                                         const CountedTiling& tiling,
                                                         int splits) const {
    const auto& [depth, height, width] = tiling.axes;
    a.destination = destination_for(request_, splits, run_, problem_.output_channels);
    a.tiling = tiling;
    a.splits = splits;
    a.x_region =
        source_region(tiling, format(a.x, height.kernel > 1 ? height.spacing : height.step));
    a.dy_region = result_region(tiling, format(a.dy, 1));
    // Rows are cut only if there are too few for the workers.
    const int rows = depth.positions.value * height.positions.value;
    const int cuts = std::max(1, a.workers / rows);
    a.strip_positions = round_up(ceil_div(width.positions.value, cuts), a.run_taps);
    a.strips = FastDivisor(ceil_div(width.positions.value, a.strip_positions));

    const int length = std::min(a.strip_positions, width.positions.value);
    const int slid = width.step == 1 && width.spacing == 1 ? length / a.run_taps * a.run_taps : 0;
    const double reads = a.run_taps + 2 * slid + (length - slid) * (a.run_taps + 1);
    const double rounds = ceil_div(rows * a.strips.value, a.workers);
    const double instructions =
        rounds * (kStripInstructions + length * (a.run_taps * run_ + kTapInstructions) +
                  reads * read_instructions());
    const double warps = std::ceil(a.workers * a.runs_in_block.value / teams_in_warp());
    const double tiles = ceil_div(tiling.tiles, splits);
    const double staging = copy_instructions(a.x_region) + copy_instructions(a.dy_region);
    const int region_bytes = a.x_region.bytes + a.dy_region.bytes;
    const BlockCost cost{
        .issue = tiles *
                 (warps * instructions + staging + kTileInstructionsPerThread * layout_.threads()) /
                 kIssuedPerCycle,
        .shared = tiles * (warps * rounds * reads * read_cycles() +
                           region_bytes / kRegionCopyBytesPerCycle),
        .latency = tiles * (kFirstLoadCycles + copy_latency(a.x_region, a.x.copy_bytes) +
                            copy_latency(a.dy_region, a.dy.copy_bytes) + instructions)};
    const int sum_bytes = layout_.teams() * kernel_.scheme.partition.k * slice_ * sizeof(float);
    const double pixels = (tiling.source_pixels + problem_.output_pixels()) * a.run_blocks.value;
    return {a,
            {.grid = {slices_ * a.run_blocks.value * splits, layout_.threads(),
                      std::max(kernel_.scheme.stages * region_bytes, sum_bytes)},
             .most_resident = layout_.blocks_per_multiprocessor(),
             .cost = cost,
             .loaded_bytes = pixels * problem_.output_channels * element_bytes_,
             .splits = splits,
             .bandwidth_share = bandwidth_share()}};
  }
};

}  // namespace

Plans plan_depthwise_weight(const Request& request, const Kernel& kernel) {
  return WeightGradientPlanner(request, kernel).plans();
}

}  // namespace jaxconv::cuda
