// Plans for convolve.cuh.
#include <numeric>

#include "cuda/families/grouped/planner.h"

namespace jaxconv::cuda {
namespace {

constexpr int kMaxPhases = 64;

// Of a warp: for each mma.sync with its operands, and to store a partition.
constexpr int kMmaInstructions = 7, kAlignedStoreInstructions = 450, kRaggedStoreInstructions = 800;
constexpr double kMmaSharedCycles = 4.6, kStoreSharedCycles = 64;
constexpr double kCyclesPerInstruction = 2.5;

class ConvolvePlanner : GroupedPlanner {
 public:
  using GroupedPlanner::GroupedPlanner;

  Plans plans() {
    common_.slices = FastDivisor(ceil_div(channels_ * element_bytes_, layout_.slice_bytes()));
    // The two pixels that a quarter of a warp reads are then in one row.
    return plan_tiles(request_, kernel_, {.gather = problem_.operation, .granule = 2},
                      [&](const CountedTiling& tiling) { return describe(tiling); });
  }

 private:
  // Of each phase.
  static std::vector<int> steps_of(const Tiling& tiling) {
    std::vector<int> steps;
    for (int index = 0; index < tiling.phases; ++index) {
      int taps = 1, rest = index;
      for (const TileAxis& axis : tiling.axes)
        taps *= axis.phase[take_digit(rest, axis.phases)].taps;
      steps.push_back(ceil_div(taps, 4));
    }
    return steps;
  }

  Described describe(const CountedTiling& tiling) const {
    require(tiling.phases <= kMaxPhases, "takes up to ", kMaxPhases, " phases");
    const std::vector<int> phase_steps = steps_of(tiling);
    const double steps = std::reduce(phase_steps.begin(), phase_steps.end());
    const int bytes = layout_.slice_bytes(), rows = kernel_.scheme.partition.m;
    GroupedArguments a = common_;
    a.destination = destination_for(request_, 1, kOctet, channels_);
    a.tiling = tiling;
    // With these pitches, the four taps of two neighbouring pixels of a 3x3 filter share no bank.
    const int pixels_of_two_windows = 3 + std::min(tiling.axes[kWidth].step, 2);
    a.region = source_region(tiling, {bytes, bytes + 16, a.source.copy_bytes, layout_.threads(), 1,
                                      16 * pixels_of_two_windows});
    a.steps = FastDivisor(std::ranges::max(phase_steps));
    const int all_steps = tiling.phases * a.steps.value;
    const int step_bytes = layout_.weight_step_bytes(a.group_channels);
    a.taps_offset = all_steps * step_bytes;
    a.tile_offset = round_up(a.taps_offset + all_steps * 32, 128);
    Workload w{.grid = {a.slices.value, layout_.threads(),
                        a.tile_offset + kernel_.scheme.stages * a.region.bytes},
               .most_resident = layout_.blocks_per_multiprocessor()};
    a.tile_step = spread_over_tiles(w, request_.device, tiling);

    const int across = bytes / element_bytes_ / kernel_.scheme.partition.n;
    const int partitions = ceil_div(tiling.positions, rows) * across,
              warps = layout_.threads() / 32;
    const double tiles = ceil_div(tiling.tiles, a.tile_step);
    // Of one partition, in all phases. Two half_mma count as one.
    const double mmas = steps * rows / 4 * element_bytes_;
    const double instructions = mmas * kMmaInstructions +
                                tiling.phases * (a.destination.aligned ? kAlignedStoreInstructions
                                                                       : kRaggedStoreInstructions);
    const double rounds = double(ceil_div(partitions * tiling.phases, warps)) / tiling.phases;
    w.cost = {
        .tensor = tiles * partitions * mmas * mma_cycles_,
        .issue =
            tiles *
            (partitions * instructions + copy_instructions(a.region) + kTileInstructions * warps) /
            kIssuedPerCycle,
        .shared =
            tiles * (partitions * (kMmaSharedCycles * mmas + kStoreSharedCycles * tiling.phases) +
                     a.region.bytes / kRegionCopyBytesPerCycle),
        .latency = 2 * kFirstLoadCycles +
                   tiles * ((kernel_.scheme.stages == 1 ? kFirstLoadCycles : kTileCycles) +
                            copy_latency(a.region, a.source.copy_bytes) +
                            kCyclesPerInstruction * rounds * instructions)};
    w.issued_flops =
        mma_flops(problem_.lhs_dtype) * mmas * partitions * tiling.tiles * a.slices.value;
    w.loaded_bytes = tiling.source_pixels * a.source.row_bytes +
                     double(a.tile_step) * a.taps * step_bytes / (4 * bytes) * a.source.row_bytes;
    return {a, w};
  }
};

}  // namespace

Plans plan_grouped(const Request& request, const Kernel& kernel) {
  return ConvolvePlanner(request, kernel).plans();
}

}  // namespace jaxconv::cuda
