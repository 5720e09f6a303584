// Plans for correlate.cuh.
#include "cuda/families/thin/planner.h"

namespace jaxconv::cuda {
namespace {

constexpr int kStepInstructions = 50;  // Of a warp.
constexpr int kTermCycles = 50;        // Once in a block, to place a term and to store its sums.

class CorrelatePlanner : ThinPlanner {
 public:
  using ThinPlanner::ThinPlanner;

  Plans plans() {
    int warps = 1;
    while (warps < layout_.warps() && warps * rows_ < common_.terms) warps *= 2;
    common_.term_warps = FastDivisor(warps);
    common_.term_blocks = FastDivisor(ceil_div(common_.terms, warps * rows_));
    const Operation gather = common_.x_is_thin ? Operation::kForward : Operation::kBackwardData;
    return plan_split_tiles(
        request_, kernel_, {.gather = gather, .granule = step_, .width_subgrids = false},
        slices_of_all_groups() * common_.term_blocks.value, layout_.blocks_per_multiprocessor(),
        [&](const CountedTiling& tiling, int splits) { return describe(tiling, splits); },
        [&](const CountedTiling& tiling, int splits) { return refine(tiling, splits); });
  }

 private:
  Described describe(const CountedTiling& tiling, int splits, int row_padding = 0) const {
    ThinArguments a = with_thin_region(tiling, row_padding);
    a.destination = destination_for(request_, splits, 1, 1);
    a.tile_step = splits;
    a.wide_region =
        result_region(tiling, {columns_ * element_bytes_, layout_.wide_pitch(problem_.lhs_dtype),
                               a.wide.copy_bytes, layout_.threads()});
    const int64_t blocks = slices_of_all_groups() * a.term_blocks.value;
    const int stage_bytes = a.wide_region.bytes + a.thin_region.bytes;
    Workload w = workload(blocks * splits, std::max(kernel_.scheme.stages * stage_bytes,
                                                    kernel_.scheme.stage.m * layout_.sum_pitch()));
    w.splits = splits;

    const double tiles = ceil_div(tiling.tiles, splits);
    const int steps = tiling.positions / step_ * a.term_warps.value;  // Of all the warps.
    const double rounds = ceil_div(steps, layout_.warps());
    const double instructions = mmas() + kGatherInstructions * gathers() + kStepInstructions;
    const double copying = copy_instructions(a.thin_region) + copy_instructions(a.wide_region);
    w.cost = {
        .tensor = tiles * rounds * layout_.warps() * mmas() * mma_cycles_,
        .issue = tiles * (steps * instructions + copying + kTileInstructions * layout_.warps()) /
                 kIssuedPerCycle,
        .shared = tiles * (steps * shared_cycles() + stage_bytes / kRegionCopyBytesPerCycle),
        .latency = kFirstLoadCycles + kTermCycles * rows_ * a.term_warps.value +
                   tiles * (kTwoRegionTileCycles + copy_latency(a.thin_region, a.thin.copy_bytes) +
                            copy_latency(a.wide_region, a.wide.copy_bytes) +
                            kCyclesPerInstruction * rounds * instructions)};
    w.issued_flops = mma_flops(problem_.lhs_dtype) * mmas() * steps * tiling.tiles * blocks;
    const double wide_pixels = a.x_is_thin ? problem_.output_pixels() : problem_.input_pixels();
    w.loaded_bytes =
        thin_bytes(a, tiling) * blocks + wide_pixels * a.wide.row_bytes * a.term_blocks.value;
    return {a, w};
  }

  // Eight lanes take a term each, in the windows of four positions that are a word apart.
  Described refine(const CountedTiling& tiling, int splits) const {
    return with_ordered_terms([&](int padding) { return describe(tiling, splits, padding); },
                              gather_pattern(tiling, 8, 4, 4 / element_bytes_),
                              common_.term_blocks.value * common_.term_warps.value * rows_)
        .described;
  }
};

}  // namespace

Plans plan_correlate(const Request& request, const Kernel& kernel) {
  const Problem& problem = request.problem;
  const bool x_is_thin = is_strided(problem) || problem.input_channels <= problem.output_channels;
  return CorrelatePlanner(request, kernel, x_is_thin).plans();
}

}  // namespace jaxconv::cuda
