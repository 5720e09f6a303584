// Plans for the depthwise kernels.
#include <cmath>

#include "cuda/families/depthwise/arguments.h"
#include "cuda/planning/halo_tiling.h"

namespace jaxconv::cuda {
namespace {

constexpr int kMostPlanes = 16, kMostTaps = 1 << 12;

class DepthwisePlanner : PointerPlanner<DepthwiseLayout> {
 public:
  DepthwisePlanner(const Request& request, const Kernel& kernel)
      : PointerPlanner(request, kernel),
        slice_(kernel.scheme.stage.n),
        run_(kernel.scheme.partition.n),
        multiplier_(problem_.group_outputs()),
        slices_(ceil_div(problem_.result_channels(), slice_)) {
    require(problem_.group_inputs() == 1, "takes one input channel in each group, not ",
            problem_.group_inputs());
    require(problem_.taps() <= kMostTaps && problem_.w_elements() < 1 << 30, "takes at most ",
            kMostTaps, " taps and 2^30 weights");
  }

  Plans convolution_plans() const {
    require(problem_.operation == Operation::kForward || multiplier_ <= kMostPlanes,
            "takes backward channel multipliers up to ", kMostPlanes, ", not ", multiplier_);
    return plan_tiles(request_, kernel_,
                      {.gather = problem_.operation, .granule = kernel_.scheme.partition.m},
                      [&](const CountedTiling& tiling) { return convolution(tiling); });
  }

  Plans weight_plans() const {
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
        [&](const CountedTiling& tiling, int splits) { return weight(shared, tiling, splits); });
  }

 private:
  // With a multiplier, neighbours in the region are not neighbours in the tensor.
  Source source(int64_t channels, bool multiplied) const {
    return {.row_bytes = uint32_t(channels * element_bytes_),
            .copy_bytes = multiplied ? element_bytes_ : copy_bytes(request_, channels)};
  }

  // A pixel of under 128 bytes leaves the other banks to the teams in the next rows.
  RegionFormat format(const Source& source, int rows_apart) const {
    const int bytes = slice_ * element_bytes_;
    return {bytes, bytes, source.copy_bytes, layout_.threads(), rows_apart, bytes % 128};
  }

  // Memory moves 64 bytes at a time, so a narrower slice leans on its neighbour's timing.
  double bandwidth_share() const { return slice_ * element_bytes_ < 64 ? 0.7 : 1; }
  double teams_in_warp() const { return 32. / layout_.lanes(); }
  // To read and widen a thread's channels of one pixel.
  double read_instructions() const { return element_bytes_ == 2 ? 1 + run_ : 1; }
  double read_cycles() const { return run_ * element_bytes_ / 4.; }

  std::pair<DepthwiseArguments, Workload> convolution(const CountedTiling& tiling) const {
    const bool forward = problem_.operation == Operation::kForward;
    const auto& [depth, height, width] = tiling.axes;
    const int strip = kernel_.scheme.partition.m;
    DepthwiseArguments a{
        .source =
            source(forward ? problem_.input_channels : problem_.output_channels, multiplier_ > 1),
        .destination = destination_for(request_, 1, run_, problem_.result_channels()),
        .tiling = tiling,
        .slices = FastDivisor(slices_),
        .strips = FastDivisor(width.positions.value / strip),
        .taps = int(problem_.taps()),
        .spread = FastDivisor(forward ? multiplier_ : 1),
        .planes = forward ? 1 : multiplier_};
    a.region = source_region(tiling, format(a.source, height.step));

    // For one strip in every phase.
    const bool slides = width.step == 1 && width.spacing == 1;
    const double taps = a.planes * a.taps, rows = taps / width.kernel;
    const double runs =
        slides ? rows * width.phases.value * ceil_div(width.phase[0].taps, 7) : taps;
    const double reads = runs * (strip - 1) + taps;
    const double instructions = taps * (strip * run_ + 2) + reads * read_instructions() + 8 * runs +
                                tiling.phases * (100 + strip * (a.destination.aligned ? 9 : 80));
    const double strips = tiling.positions / strip;
    const double warp_strips = std::ceil(strips / teams_in_warp());
    const double conflicts = std::max(1, 128 / (slice_ * element_bytes_) / height.positions.value);
    const double warps = layout_.threads() / 32;
    const double staging = a.planes * copy_instructions(a.region) + taps * slice_ / 4;
    const BlockCost cost{
        .issue = (warp_strips * instructions + staging + warps * (150 + 50 * tiling.phases)) /
                 kIssuedPerCycle,
        .shared = warp_strips *
                      (reads * read_cycles() * conflicts + 2 * taps + 4 * strip * tiling.phases) +
                  a.planes * a.region.bytes / 64.,
        .latency = kFirstLoadCycles + a.planes * copy_latency(a.region, a.source.copy_bytes) +
                   1.5 * instructions * std::ceil(strips / layout_.teams())};
    const int shared_bytes = a.planes * (a.region.bytes + a.taps * slice_ * sizeof(float));
    const double elements = tiling.source_pixels + double(tiling.tiles) * a.taps;
    return {a,
            {.grid = {tiling.tiles * slices_, layout_.threads(), shared_bytes},
             .most_resident = layout_.blocks_per_multiprocessor(),
             .cost = cost,
             .loaded_bytes = elements * problem_.output_channels * element_bytes_,
             .bandwidth_share = bandwidth_share()}};
  }

  std::pair<DepthwiseWeightArguments, Workload> weight(DepthwiseWeightArguments a,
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
        rounds * (50 + length * (a.run_taps * run_ + 2) + reads * read_instructions());
    const double warps = std::ceil(a.workers * a.runs_in_block.value / teams_in_warp());
    const double tiles = ceil_div(tiling.tiles, splits);
    const double staging = copy_instructions(a.x_region) + copy_instructions(a.dy_region);
    const int region_bytes = a.x_region.bytes + a.dy_region.bytes;
    const BlockCost cost{
        .issue = tiles * (warps * instructions + staging + 3 * layout_.threads()) / kIssuedPerCycle,
        .shared = tiles * (warps * rounds * reads * read_cycles() + region_bytes / 64.),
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

  const int slice_, run_, multiplier_;
  const int64_t slices_;
};

}  // namespace

Plans plan_depthwise(const Request& request, const Kernel& kernel) {
  const DepthwisePlanner planner(request, kernel);
  const bool to_w = request.problem.operation == Operation::kBackwardWeight;
  return to_w ? planner.weight_plans() : planner.convolution_plans();
}

}  // namespace jaxconv::cuda
