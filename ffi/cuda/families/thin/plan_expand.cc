// Plans for expand.cuh.
#include <cmath>

#include "cuda/families/thin/planner.h"

namespace jaxconv::cuda {
namespace {

// Instructions of a warp.
constexpr int kStepInstructions = 25, kPartitionInstructions = 100;
constexpr int kAlignedRowInstructions = 11, kRaggedRowInstructions = 40;  // To store one.

// To stage the weights, for each step: a column's instructions, and the wait.
constexpr double kWeightInstructions = 10, kWeightCycles = 500;

class ExpandPlanner : ThinPlanner {
 public:
  using ThinPlanner::ThinPlanner;

  Plans plans() const {
    require(common_.x_is_thin || !is_strided(problem_), "takes no stride in backward-data");
    return plan_tiles(
        request_, kernel_, options(), [&](const CountedTiling& tiling) { return describe(tiling); },
        [&](const CountedTiling& tiling) { return refine(tiling); });
  }

 private:
  TilingOptions options() const { return {.gather = problem_.operation, .width_subgrids = false}; }

  Described describe(const CountedTiling& tiling, int row_padding = 0) const {
    ThinArguments a = with_thin_region(tiling, row_padding);
    a.destination = destination_for(request_, 1, 16 / element_bytes_, a.wide_channels);
    a.k_steps = ceil_div(a.terms, step_);
    a.tile_offset = a.k_steps * (layout_.weight_step_bytes() + 2 * step_ * sizeof(int));
    Workload w = workload(slices_of_all_groups(),
                          a.tile_offset + kernel_.scheme.stages * a.thin_region.bytes);
    a.tile_step = spread_over_tiles(w, request_.device, tiling);

    const double tiles = ceil_div(tiling.tiles, a.tile_step);
    const double partitions = ceil_div(tiling.positions, rows_);
    const double rounds = ceil_div(tiling.positions, kernel_.scheme.stage.m);
    const double instructions =
        a.k_steps * (mmas() + kGatherInstructions * gathers() + kStepInstructions) +
        rows_ * (a.destination.aligned ? kAlignedRowInstructions : kRaggedRowInstructions) +
        kPartitionInstructions;
    const double setup = kWeightInstructions * a.k_steps * columns_;
    w.cost = {
        .tensor = tiles * rounds * layout_.warps() * a.k_steps * mmas() * mma_cycles_,
        .issue = (setup + tiles * (partitions * instructions + copy_instructions(a.thin_region) +
                                   kTileInstructions * layout_.warps())) /
                 kIssuedPerCycle,
        .shared = tiles * partitions * (a.k_steps * shared_cycles() + rows_ * element_bytes_),
        .latency = kFirstLoadCycles + kWeightCycles * a.k_steps +
                   tiles * (kTileCycles + copy_latency(a.thin_region, a.thin.copy_bytes) +
                            kCyclesPerInstruction * rounds * instructions)};
    w.issued_flops = mma_flops(problem_.lhs_dtype) * mmas() * a.k_steps * partitions *
                     tiling.tiles * slices_of_all_groups();
    w.loaded_bytes = thin_bytes(a, tiling) * slices_of_all_groups() +
                     double(a.tile_step) * problem_.w_elements() * element_bytes_;
    return {a, w};
  }

  // For one element of a word, four lanes take a term each, in the windows of eight positions.
  Ordered ordered(const CountedTiling& tiling) const {
    return with_ordered_terms([&](int padding) { return describe(tiling, padding); },
                              gather_pattern(tiling, 4, 8, 1), round_up(common_.terms, step_));
  }

  // The best tile may leave no room for the padding that its rows need. Another may be as fast.
  Described with_fewest_conflicts(const CountedTiling& tiling) const {
    const Ordered first = ordered(tiling);
    if (first.conflicts == 0) return first.described;
    const auto seconds = [&](const Described& d) { return seconds_if_it_fits(request_, d.second); };
    if (std::isinf(seconds(describe(tiling, kMostRowPadding)))) return first.described;
    const Ordered roomy = ordered(best_tiling(problem_, options(), [&](const CountedTiling& other) {
      return seconds(describe(other, kMostRowPadding));
    }));
    const bool is_free = seconds(roomy.described) <= kTolerableSlowdown * seconds(first.described);
    return (is_free && roomy.conflicts < first.conflicts ? roomy : first).described;
  }

  Described refine(const CountedTiling& tiling) const {
    Described best = with_fewest_conflicts(tiling);
    // The elements of a word come from two loads.
    const int in_word = 4 / element_bytes_;
    ThinArguments& a = best.first;
    const auto loads = std::to_array(a.order);
    for (int i = 0; i < a.ordered_places; ++i) {
      const int load = i / 4, lane = i % 4;
      a.order[(load / in_word * 4 + lane) * in_word + load % in_word] = loads[i];
    }
    return best;
  }
};

}  // namespace

Plans plan_expand(const Request& request, const Kernel& kernel) {
  const bool x_is_thin = request.problem.operation == Operation::kForward;
  return ExpandPlanner(request, kernel, x_is_thin).plans();
}

}  // namespace jaxconv::cuda
