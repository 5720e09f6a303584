// Plans for contract.cuh.
#include "cuda/families/thin/planner.h"

namespace jaxconv::cuda {
namespace {

// Instructions of a warp, while it multiplies a partition,
constexpr int kPartitionInstructions = 100, kStepInstructions = 14, kLoadInstructions = 40,
              kTermBlockInstructions = 70;
// and while it adds up the terms of 32 positions.
constexpr int kPhaseInstructions = 200, kTapInstructions = 14;

constexpr int kStepSharedCycles = 8, kLoadSharedCycles = 64;

// Waiting: to stage a step's weights, for a load of wide pixels, and for each instruction.
constexpr int kWeightCycles = 100, kLoadCycles = 1000;
constexpr int kCyclesPerMultiplying = 2, kCyclesPerAdding = 4;

class ContractPlanner : ThinPlanner {
 public:
  using ThinPlanner::ThinPlanner;

  Plans plans() const {
    require(common_.wide.copy_bytes == 16, "needs wide pixels that are aligned to 16 bytes");
    require(common_.wide_channels <= 1 << 12, "takes up to 4096 wide channels");
    return plan_tiles(request_, kernel_, {.gather = problem_.operation},
                      [&](const CountedTiling& tiling) { return describe(tiling); });
  }

 private:
  Described describe(const CountedTiling& tiling) const {
    ThinArguments a = common_;
    a.lhs_is_thin = false;
    a.tiling = tiling;
    a.destination = destination_for(request_, 1, 4, a.thin_channels.value);
    a.term_blocks = FastDivisor(ceil_div(a.terms, columns_));
    const int steps_at_once = kernel_.scheme.partition.k / 16;
    a.k_steps = round_up(ceil_div(a.wide_channels, step_), steps_at_once);
    a.tile_offset = a.term_blocks.value * a.k_steps * layout_.weight_step_bytes();

    const auto& [depth, height, width] = tiling.axes;
    const int partitions = ceil_div(depth.extent * height.extent * width.extent, rows_);
    a.pixels = source_region(tiling, {4, 4, 4, layout_.threads()});
    a.pixels.pitch[kHeight] = 4 * width.extent;
    a.pixels.pitch[kDepth] = 4 * width.extent * height.extent;
    a.pixels = with_windows(a.pixels, tiling);
    a.pixels.bytes = 4 * (partitions * rows_ + 4);  // The four lanes of a row use other banks.
    // Lanes that walk the rows of the region, gaps and all, read neighbouring words.
    const bool by_region = width.step == 1 && width.positions.value % 32 != 0;
    a.walk_width = by_region ? a.pixels.width : width.positions;
    a.walk_height = by_region ? a.pixels.height : height.positions;
    const int last_row =
        (depth.positions.value - 1) * a.walk_height.value + height.positions.value - 1;
    a.walk_length = last_row * a.walk_width.value + width.positions.value;
    Workload w = workload(problem_.groups, a.tile_offset + a.terms * a.pixels.bytes);
    a.tile_step = spread_over_tiles(w, request_.device, tiling);

    const double tiles = ceil_div(tiling.tiles, a.tile_step);
    const double steps = a.term_blocks.value * a.k_steps;
    const double loads =
        a.k_steps / steps_at_once * (a.k_steps > steps_at_once ? a.term_blocks.value : 1);
    const double multiplying = kPartitionInstructions + steps * (mmas() + kStepInstructions) +
                               kLoadInstructions * loads +
                               kTermBlockInstructions * a.term_blocks.value;
    const double batches = ceil_div(a.walk_length, 32);
    const double runs = ceil_div(a.thin_channels.value, 4);
    const double adding =
        batches * runs * (kPhaseInstructions * tiling.phases + kTapInstructions * problem_.taps());
    const double rounds = ceil_div(partitions, layout_.warps());
    w.cost = {
        .tensor = tiles * partitions * steps * mmas() * mma_cycles_,
        .issue = tiles * (partitions * multiplying + adding + kTileInstructions * layout_.warps()) /
                 kIssuedPerCycle,
        .shared = tiles *
                  (partitions * (kStepSharedCycles * steps + kLoadSharedCycles * loads + a.terms) +
                   batches * a.terms),
        .latency = kFirstLoadCycles + kWeightCycles * steps +
                   tiles * (rounds * (kLoadCycles * loads + kCyclesPerMultiplying * multiplying) +
                            kCyclesPerAdding * adding /
                                std::min<double>(layout_.warps(), batches * tiling.phases))};
    w.issued_flops = mma_flops(problem_.lhs_dtype) * mmas() * steps * partitions * tiling.tiles *
                     problem_.groups;
    w.loaded_bytes = tiling.source_pixels * a.wide.row_bytes * loads * steps_at_once / a.k_steps +
                     double(a.tile_step) * problem_.w_elements() * element_bytes_;
    return {a, w};
  }
};

}  // namespace

Plans plan_contract(const Request& request, const Kernel& kernel) {
  const bool x_is_thin = request.problem.operation == Operation::kBackwardData;
  return ContractPlanner(request, kernel, x_is_thin).plans();
}

}  // namespace jaxconv::cuda
