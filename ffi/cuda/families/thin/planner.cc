// Plans for layers that have a few channels on one side.
#include <climits>

#include "cuda/families/thin/arguments.h"
#include "cuda/families/thin/term_order.h"
#include "cuda/planning/halo_tiling.h"

namespace jaxconv::cuda {
namespace {

constexpr int kMostThinChannels = 16, kMostTerms = 1024, kMostWideChannels = 1 << 20;

bool is_strided(const Problem& problem) {
  return std::ranges::any_of(problem.axes, [](const Axis& axis) { return axis.stride > 1; });
}

class ThinPlanner : PointerPlanner<ThinLayout> {
 public:
  using Described = std::pair<ThinArguments, Workload>;

  ThinPlanner(const Request& request, const Kernel& kernel, bool x_is_thin)
      : PointerPlanner(request, kernel),
        step_(32 / element_bytes_),
        rows_(kernel.scheme.partition.m),
        columns_(kernel.scheme.stage.n) {
    const int64_t thin = x_is_thin ? problem_.input_channels : problem_.output_channels;
    const int64_t wide = x_is_thin ? problem_.output_channels : problem_.input_channels;
    const Axis& width = problem_.axes[kWidth];
    require(problem_.groups == 1, "takes no groups");
    require(thin <= kMostThinChannels && wide <= kMostWideChannels, "takes up to ",
            kMostThinChannels, " channels of ", x_is_thin ? "x" : "y", " and 2^20 of the other");
    require(thin * problem_.taps() <= kMostTerms, "takes up to ", kMostTerms,
            " taps times channels, not ", thin * problem_.taps());
    const int64_t row = (x_is_thin ? width.input : width.output) * thin;
    const int unit_bytes = copy_bytes(request, row);
    const int64_t elements = x_is_thin ? problem_.x_elements() : problem_.y_elements();
    const int64_t reach = width.input + std::abs(width.padding_low) + width.output * width.stride;
    require(elements * element_bytes_ / unit_bytes < 1 << 30 &&
                reach + width.window() < (1 << 30) / (thin * element_bytes_),
            "cannot index so large a thin tensor");

    common_ = {.thin = {.row_bytes = uint32_t(unit_bytes), .copy_bytes = unit_bytes},
               .wide = {.row_bytes = uint32_t(wide * element_bytes_),
                        .copy_bytes = copy_bytes(request, wide)},
               .thin_channels = FastDivisor(thin),
               .wide_channels = int(wide),
               .terms = int(thin * problem_.taps()),
               .thin_stride = x_is_thin ? int(wide) : 1,
               .wide_stride = x_is_thin ? 1 : int(thin),
               .x_is_thin = x_is_thin,
               .lhs_is_thin = x_is_thin != (problem_.operation == Operation::kBackwardData),
               .slices = FastDivisor(ceil_div(wide, columns_))};
    for (int i = 0; i < kMaxRank; ++i) common_.kernel[i] = FastDivisor(problem_.axes[i].kernel);
  }

  Plans expand_plans() const {
    require(common_.x_is_thin || !is_strided(problem_), "takes no stride in backward-data");
    return plan_tiles(
        request_, kernel_, {.gather = problem_.operation, .width_subgrids = false},
        [&](const CountedTiling& tiling) { return expand(tiling); },
        [&](const CountedTiling& tiling) { return ordered_expand(tiling); });
  }

  Plans contract_plans() const {
    require(common_.wide.copy_bytes == 16, "needs wide pixels that are aligned to 16 bytes");
    require(common_.wide_channels <= 1 << 12, "takes up to 4096 wide channels");
    return plan_tiles(request_, kernel_, {.gather = problem_.operation},
                      [&](const CountedTiling& tiling) { return contract(tiling); });
  }

  Plans correlate_plans() {
    int warps = 1;
    while (warps < layout_.warps() && warps * rows_ < common_.terms) warps *= 2;
    common_.term_warps = FastDivisor(warps);
    common_.term_blocks = FastDivisor(ceil_div(common_.terms, warps * rows_));
    const Operation gather = common_.x_is_thin ? Operation::kForward : Operation::kBackwardData;
    return plan_split_tiles(
        request_, kernel_, {.gather = gather, .granule = step_, .width_subgrids = false},
        common_.slices.value * common_.term_blocks.value, layout_.blocks_per_multiprocessor(),
        [&](const CountedTiling& tiling, int splits) { return correlate(tiling, splits); },
        [&](const CountedTiling& tiling, int splits) { return ordered_correlate(tiling, splits); });
  }

 private:
  int pixel_bytes() const { return common_.thin_channels.value * element_bytes_; }

  ThinArguments with_thin_region(const Tiling& tiling, int row_padding) const {
    ThinArguments a = common_;
    const int copy = a.thin.copy_bytes;
    RegionFormat format{copy, copy, copy, layout_.threads()};
    format.row_padding = row_padding;
    Tiling in_copies = a.tiling = tiling;
    TileAxis& width = in_copies.axes[kWidth];
    width.source_size = width.source_size * pixel_bytes() / copy;
    width.extent = ceil_div(width.extent * pixel_bytes() + copy - element_bytes_, copy);
    a.pixels = a.thin_region = source_region(in_copies, format);
    a.pixels.size[kWidth] = tiling.axes[kWidth].source_size;
    a.pixels.pitch[kWidth] = pixel_bytes();
    a.pixels = with_windows(a.pixels, tiling);
    return a;
  }

  // On average, since copies start before a region's rows and end after them.
  double thin_bytes(const ThinArguments& a, const CountedTiling& tiling) const {
    return tiling.source_pixels * a.thin_region.copies_in_row * a.thin.copy_bytes /
           tiling.axes[kWidth].extent;
  }

  // Of one warp, for 32 bytes of K.
  double mmas() const { return rows_ / 16 * columns_ / 8; }
  double gathers() const { return rows_ / element_bytes_; }

  Workload workload(int64_t blocks, int shared_bytes) const {
    return {.grid = {blocks, layout_.threads(), shared_bytes},
            .most_resident = layout_.blocks_per_multiprocessor()};
  }

  Described expand(const CountedTiling& tiling, int row_padding = 0) const {
    ThinArguments a = with_thin_region(tiling, row_padding);
    a.destination = destination_for(request_, 1, 16 / element_bytes_, a.wide_channels);
    a.k_steps = ceil_div(a.terms, step_);
    a.tile_offset = a.k_steps * (layout_.weight_step_bytes() + 2 * step_ * sizeof(int));
    Workload w =
        workload(a.slices.value, a.tile_offset + kernel_.scheme.stages * a.thin_region.bytes);
    a.tile_step = spread_over_tiles(w, request_.device, tiling);

    const double tiles = ceil_div(tiling.tiles, a.tile_step);
    const double partitions = ceil_div(tiling.positions, rows_);
    const double rounds = ceil_div(tiling.positions, kernel_.scheme.stage.m);
    const double instructions = a.k_steps * (mmas() + 2.6 * gathers() + 25) +
                                rows_ * (a.destination.aligned ? 11 : 40) + 100;
    const double setup = 10. * a.k_steps * columns_;
    w.cost = {
        .tensor =
            tiles * rounds * layout_.warps() * a.k_steps * mmas() * mma_cycles(request_.device),
        .issue = (setup + tiles * (partitions * instructions + copy_instructions(a.thin_region) +
                                   100 * layout_.warps())) /
                 kIssuedPerCycle,
        .shared =
            tiles * partitions * (a.k_steps * (gathers() + columns_ / 4) + rows_ * element_bytes_),
        .latency = kFirstLoadCycles + 500 * a.k_steps +
                   tiles * (500 + copy_latency(a.thin_region, a.thin.copy_bytes) +
                            1.5 * rounds * instructions)};
    w.issued_flops = mma_flops(problem_.lhs_dtype) * mmas() * a.k_steps * partitions *
                     tiling.tiles * a.slices.value;
    w.loaded_bytes = thin_bytes(a, tiling) * a.slices.value +
                     double(a.tile_step) * problem_.w_elements() * element_bytes_;
    return {a, w};
  }

  Described contract(const CountedTiling& tiling) const {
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
    Workload w = workload(1, a.tile_offset + a.terms * a.pixels.bytes);
    a.tile_step = spread_over_tiles(w, request_.device, tiling);

    const double tiles = ceil_div(tiling.tiles, a.tile_step);
    const double steps = a.term_blocks.value * a.k_steps;
    const double loads =
        a.k_steps / steps_at_once * (a.k_steps > steps_at_once ? a.term_blocks.value : 1);
    const double multiplying = 100 + steps * (mmas() + 14) + 40 * loads + 70 * a.term_blocks.value;
    const double batches = ceil_div(a.walk_length, 32);
    const double runs = ceil_div(a.thin_channels.value, 4);
    const double adding = batches * runs * (200 * tiling.phases + 14 * problem_.taps());
    const double rounds = ceil_div(partitions, layout_.warps());
    w.cost = {
        .tensor = tiles * partitions * steps * mmas() * mma_cycles(request_.device),
        .issue =
            tiles * (partitions * multiplying + adding + 100 * layout_.warps()) / kIssuedPerCycle,
        .shared = tiles * (partitions * (8 * steps + 64 * loads + a.terms) + batches * a.terms),
        .latency =
            kFirstLoadCycles + 100 * steps +
            tiles * (rounds * (1000 * loads + 2 * multiplying) +
                     4 * adding / std::min<double>(layout_.warps(), batches * tiling.phases))};
    w.issued_flops = mma_flops(problem_.lhs_dtype) * mmas() * steps * partitions * tiling.tiles;
    w.loaded_bytes = tiling.source_pixels * a.wide.row_bytes * loads * steps_at_once / a.k_steps +
                     double(a.tile_step) * problem_.w_elements() * element_bytes_;
    return {a, w};
  }

  Described correlate(const CountedTiling& tiling, int splits, int row_padding = 0) const {
    ThinArguments a = with_thin_region(tiling, row_padding);
    a.destination = destination_for(request_, splits, 1, 1);
    a.tile_step = splits;
    a.wide_region =
        result_region(tiling, {columns_ * element_bytes_, layout_.wide_pitch(problem_.lhs_dtype),
                               a.wide.copy_bytes, layout_.threads()});
    const int64_t blocks = a.slices.value * a.term_blocks.value;
    const int stage_bytes = a.wide_region.bytes + a.thin_region.bytes;
    Workload w = workload(blocks * splits, std::max(kernel_.scheme.stages * stage_bytes,
                                                    kernel_.scheme.stage.m * layout_.sum_pitch()));
    w.splits = splits;

    const double tiles = ceil_div(tiling.tiles, splits);
    const int steps = tiling.positions / step_ * a.term_warps.value;  // Of all the warps.
    const double rounds = ceil_div(steps, layout_.warps());
    const double instructions = mmas() + 2.6 * gathers() + 50;
    const double copying = copy_instructions(a.thin_region) + copy_instructions(a.wide_region);
    w.cost = {
        .tensor = tiles * rounds * layout_.warps() * mmas() * mma_cycles(request_.device),
        .issue = tiles * (steps * instructions + copying + 100 * layout_.warps()) / kIssuedPerCycle,
        .shared = tiles * (steps * (gathers() + columns_ / 4) + stage_bytes / 64.),
        .latency =
            kFirstLoadCycles + 50 * rows_ * a.term_warps.value +
            tiles * (1000 + copy_latency(a.thin_region, a.thin.copy_bytes) +
                     copy_latency(a.wide_region, a.wide.copy_bytes) + 1.5 * rounds * instructions)};
    w.issued_flops = mma_flops(problem_.lhs_dtype) * mmas() * steps * tiling.tiles * blocks;
    const double wide_pixels = a.x_is_thin ? problem_.output_pixels() : problem_.input_pixels();
    w.loaded_bytes =
        thin_bytes(a, tiling) * blocks + wide_pixels * a.wide.row_bytes * a.term_blocks.value;
    return {a, w};
  }

  // For one element of a word, four lanes take a term each, in the windows of eight positions.
  Described ordered_expand(const CountedTiling& tiling) const {
    const int in_word = 4 / element_bytes_, places = round_up(common_.terms, step_);
    Described best = with_ordered_terms([&](int padding) { return expand(tiling, padding); },
                                        {4, {windows(tiling, 0, 1, 8)}}, places);
    // The elements of a word come from two loads.
    ThinArguments& a = best.first;
    const auto loads = std::to_array(a.order);
    for (int i = 0; i < a.ordered_places; ++i) {
      const int load = i / 4, lane = i % 4;
      a.order[(load / in_word * 4 + lane) * in_word + load % in_word] = loads[i];
    }
    return best;
  }

  // Eight lanes take a term each, in the windows of four positions that are a word apart.
  Described ordered_correlate(const CountedTiling& tiling, int splits) const {
    const int in_word = 4 / element_bytes_;
    GatherPattern pattern{8};
    for (int i = 0; i < in_word; ++i) pattern.windows.push_back(windows(tiling, i, in_word, 4));
    return with_ordered_terms([&](int padding) { return correlate(tiling, splits, padding); },
                              pattern,
                              common_.term_blocks.value * common_.term_warps.value * rows_);
  }

  // Where the windows of some positions of a row start, from a word's boundary.
  std::vector<int> windows(const Tiling& tiling, int first, int step, int count) const {
    const TileAxis& width = tiling.axes[kWidth];
    const int start = int64_t{width.origin} * pixel_bytes() & (common_.thin.copy_bytes - 1);
    std::vector<int> offsets;
    for (int i = 0; i < count; ++i) {
      offsets.push_back(start + (first + i * step) * width.step * pixel_bytes());
    }
    return offsets;
  }

  // Pads the rows of the region until the terms have an order without bank conflicts, if that is
  // free.
  Described with_ordered_terms(auto describe, const GatherPattern& pattern, int places) const {
    Described best = describe(0);
    if (places > kOrderedPlaces) return best;
    const double tolerable = 1.01 * estimate_seconds(request_, best.second);
    for (int padding = 0, fewest = INT_MAX; padding < 128 && fewest > 0; padding += 16) {
      auto [a, workload] = describe(padding);
      if (seconds_if_it_fits(request_, workload) > tolerable) break;
      std::vector<int> offsets(a.terms);
      for (int i = 0, tap[kMaxRank]; i < a.terms; ++i)
        offsets[i] = a.locate(i, problem_.lhs_dtype, tap);
      const TermOrder order = order_terms(offsets, pattern, places / pattern.terms);
      if (order.conflicts >= fewest) continue;
      fewest = order.conflicts;
      a.ordered_places = places;
      std::ranges::copy(order.terms, a.order);
      best = {a, workload};
    }
    return best;
  }

  const int step_, rows_, columns_;
  ThinArguments common_;
};

}  // namespace

Plans plan_expand(const Request& request, const Kernel& kernel) {
  const bool x_is_thin = request.problem.operation == Operation::kForward;
  return ThinPlanner(request, kernel, x_is_thin).expand_plans();
}

Plans plan_contract(const Request& request, const Kernel& kernel) {
  const bool x_is_thin = request.problem.operation == Operation::kBackwardData;
  return ThinPlanner(request, kernel, x_is_thin).contract_plans();
}

Plans plan_correlate(const Request& request, const Kernel& kernel) {
  const Problem& problem = request.problem;
  const bool x_is_thin = is_strided(problem) || problem.input_channels <= problem.output_channels;
  return ThinPlanner(request, kernel, x_is_thin).correlate_plans();
}

}  // namespace jaxconv::cuda
