// Plans for groups of 4 or 8 channels.
#include <numeric>

#include "cuda/families/grouped/arguments.h"
#include "cuda/planning/halo_tiling.h"

namespace jaxconv::cuda {
namespace {

constexpr int kMostTaps = 128, kMostPhases = 64;

class GroupedPlanner : PointerPlanner<GroupedLayout> {
 public:
  using Described = std::pair<GroupedArguments, Workload>;

  GroupedPlanner(const Request& request, const Kernel& kernel)
      : PointerPlanner(request, kernel), channels_(problem_.input_channels) {
    const int64_t group = problem_.group_inputs();
    require((group == 4 || group == kOctet) && problem_.group_outputs() == group,
            "takes groups from 4 to 4 or from 8 to 8 channels, not from ", group, " to ",
            problem_.group_outputs());
    require(problem_.taps() <= kMostTaps && problem_.w_elements() < 1 << 30, "takes at most ",
            kMostTaps, " taps and 2^30 weights");
    const Source source{.row_bytes = uint32_t(channels_ * element_bytes_),
                        .copy_bytes = copy_bytes(request, channels_)};
    common_ = {.source = source,
               .rhs = source,
               .group_channels = int(group),
               .taps = int(problem_.taps()),
               .transposed = problem_.operation == Operation::kBackwardData};
  }

  Plans convolution_plans() {
    common_.slices = FastDivisor(ceil_div(channels_ * element_bytes_, layout_.slice_bytes()));
    // The two pixels that a quarter of a warp reads are then in one row.
    return plan_tiles(request_, kernel_, {.gather = problem_.operation, .granule = 2},
                      [&](const CountedTiling& tiling) { return convolution(tiling); });
  }

  Plans weight_plans() {
    common_.slices = FastDivisor(ceil_div(channels_, kernel_.scheme.stage.n));
    common_.tap_blocks = FastDivisor(ceil_div(common_.taps, layout_.taps_in_block()));
    // The eight pixels of one matrix are then in one row.
    return plan_split_tiles(
        request_, kernel_, {.gather = Operation::kForward, .granule = 8},
        int64_t(common_.slices.value) * common_.tap_blocks.value,
        layout_.blocks_per_multiprocessor(),
        [&](const CountedTiling& tiling, int splits) { return weight(tiling, splits); });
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

  Described convolution(const CountedTiling& tiling) const {
    require(tiling.phases <= kMostPhases, "takes up to ", kMostPhases, " phases");
    const std::vector<int> phase_steps = steps_of(tiling);
    const double steps = std::reduce(phase_steps.begin(), phase_steps.end());
    const int bytes = layout_.slice_bytes(), rows = kernel_.scheme.partition.m;
    GroupedArguments a = common_;
    a.destination = destination_for(request_, 1, kOctet, channels_);
    a.tiling = tiling;
    // With these pitches, the four taps of two neighbouring pixels of a 3x3 filter share no bank.
    a.region =
        source_region(tiling, {bytes, bytes + 16, a.source.copy_bytes, layout_.threads(), 1, 64});
    a.steps = FastDivisor(std::ranges::max(phase_steps));
    a.tile_offset =
        round_up(tiling.phases * a.steps.value * (layout_.weight_step_bytes() + 32), 128);
    Workload w{.grid = {a.slices.value, layout_.threads(),
                        a.tile_offset + kernel_.scheme.stages * a.region.bytes},
               .most_resident = layout_.blocks_per_multiprocessor()};
    a.tile_step = spread_over_tiles(w, request_.device, tiling);

    const int across = bytes / element_bytes_ / kernel_.scheme.partition.n;
    const int partitions = ceil_div(tiling.positions, rows) * across,
              warps = layout_.threads() / 32;
    const double tiles = ceil_div(tiling.tiles, a.tile_step);
    const double mmas = steps * rows / 4 * element_bytes_;  // Of one partition, in all phases.
    const double instructions = mmas * 7 + tiling.phases * (a.destination.aligned ? 450 : 800);
    const double rounds = double(ceil_div(partitions * tiling.phases, warps)) / tiling.phases;
    w.cost = {
        .tensor = tiles * partitions * mmas * mma_cycles(request_.device),
        .issue = tiles * (partitions * instructions + copy_instructions(a.region) + 100 * warps) /
                 kIssuedPerCycle,
        .shared = tiles * (partitions * (4.6 * mmas + 64 * tiling.phases) + a.region.bytes / 64.),
        .latency =
            2 * kFirstLoadCycles +
            tiles * ((kernel_.scheme.stages == 1 ? kFirstLoadCycles : 500) +
                     copy_latency(a.region, a.source.copy_bytes) + 2.5 * rounds * instructions)};
    w.issued_flops =
        mma_flops(problem_.lhs_dtype) * mmas * partitions * tiling.tiles * a.slices.value;
    w.loaded_bytes = tiling.source_pixels * a.source.row_bytes +
                     double(a.tile_step) * a.taps * kOctet * a.source.row_bytes;
    return {a, w};
  }

  Described weight(const CountedTiling& tiling, int splits) const {
    GroupedArguments a = common_;
    a.destination = destination_for(request_, splits, 2, channels_);
    a.tiling = tiling;
    a.tile_step = splits;
    a.tile_offset = 2 * kGroupedZeroBytes;  // The table of taps lies between.
    const RegionFormat format{kernel_.scheme.stage.n * element_bytes_,
                              layout_.weight_pixel_pitch(problem_.lhs_dtype), a.source.copy_bytes,
                              layout_.threads()};
    a.region = source_region(tiling, format);
    a.dy_region = result_region(tiling, format);

    const int64_t blocks = int64_t(a.slices.value) * a.tap_blocks.value;
    const int stage_bytes = a.region.bytes + a.dy_region.bytes, warps = layout_.threads() / 32;
    const double tiles = ceil_div(tiling.tiles, splits);
    const double steps = ceil_div(tiling.positions * element_bytes_, 32);
    const double mmas = steps * kernel_.scheme.stage.m / 16;  // Of one warp.
    const double instructions = mmas * (element_bytes_ == 2 ? 9 : 30) + 100;
    const double copying = copy_instructions(a.region) + copy_instructions(a.dy_region);
    const BlockCost cost{
        .tensor = tiles * warps * mmas * mma_cycles(request_.device),
        .issue = tiles * (warps * instructions + copying) / kIssuedPerCycle,
        .shared = tiles * (4 * warps * mmas + stage_bytes / 64.),
        .latency = kFirstLoadCycles +
                   tiles * (1000 + copy_latency(a.region, a.source.copy_bytes) +
                            copy_latency(a.dy_region, a.rhs.copy_bytes) + 2 * instructions)};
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

  const int64_t channels_;
  GroupedArguments common_;
};

}  // namespace

Plans plan_grouped(const Request& request, const Kernel& kernel) {
  GroupedPlanner planner(request, kernel);
  const bool to_w = request.problem.operation == Operation::kBackwardWeight;
  return to_w ? planner.weight_plans() : planner.convolution_plans();
}

}  // namespace jaxconv::cuda
