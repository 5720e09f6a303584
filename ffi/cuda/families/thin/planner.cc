#include "cuda/families/thin/planner.h"

#include <bit>
#include <climits>

namespace jaxconv::cuda {
namespace {

constexpr int kMaxThinChannels = 16, kMaxTerms = 1024, kMaxWideChannels = 1 << 20;
// Of all groups together, for a block to copy whole lines.
constexpr int kMostPixelBytes = 16, kMostUnalignedPixelBytes = 64;

// Narrow copies of a whole warp share one pass through the banks, in which two rows would collide.
void keep_warps_to_one_row(Region& region, int threads) {
  region.copies_at_once = FastDivisor(round_up(region.copies_at_once.value, 32));
  region.rows_at_once = std::min(region.height.value, threads / region.copies_at_once.value);
}

}  // namespace

bool is_strided(const Problem& problem) {
  return std::ranges::any_of(problem.axes, [](const Axis& axis) { return axis.stride > 1; });
}

ThinPlanner::ThinPlanner(const Request& request, const Kernel& kernel, bool x_is_thin)
    : PointerPlanner(request, kernel),
      step_(32 / element_bytes_),
      rows_(kernel.scheme.partition.m),
      columns_(kernel.scheme.stage.n) {
  const int64_t thin = x_is_thin ? problem_.group_inputs() : problem_.group_outputs();
  const int64_t wide = x_is_thin ? problem_.group_outputs() : problem_.group_inputs();
  const int64_t groups = problem_.groups, all_thin = groups * thin, all_wide = groups * wide;
  const Axis& width = problem_.axes[kWidth];
  require(groups == 1 || wide > 1, "takes no groups with one channel of ", x_is_thin ? "y" : "x");
  require(thin <= kMaxThinChannels && all_wide <= kMaxWideChannels, "takes up to ",
          kMaxThinChannels, " channels of ", x_is_thin ? "x" : "y",
          " in a group, and 2^20 of the other in all");
  require(thin * problem_.taps() <= kMaxTerms, "takes up to ", kMaxTerms,
          " taps times channels, not ", thin * problem_.taps());
  const int64_t reach = width.input + std::abs(width.padding_low) + width.output * width.stride;
  require(reach + width.window() < (1 << 30) / (all_thin * element_bytes_),
          "cannot index so wide a thin tensor");

  common_ = {.wide = {.row_bytes = uint32_t(all_wide * element_bytes_),
                      .copy_bytes = copy_bytes(request, wide)},
             .thin_channels = FastDivisor(thin),
             .wide_channels = int(wide),
             .terms = int(thin * problem_.taps()),
             .all_thin_channels = int(all_thin),
             .tap_stride = int(thin * all_wide),
             .group_stride = int(x_is_thin ? wide : thin),
             .thin_stride = x_is_thin ? int(all_wide) : 1,
             .wide_stride = x_is_thin ? 1 : int(all_thin),
             .x_is_thin = x_is_thin,
             .lhs_is_thin = x_is_thin != (problem_.operation == Operation::kBackwardData),
             .slices = FastDivisor(ceil_div(wide, columns_)),
             .groups = FastDivisor(groups)};
  for (int i = 0; i < kMaxRank; ++i) common_.kernel[i] = FastDivisor(problem_.axes[i].kernel);
  choose_thin_copies((x_is_thin ? width.input : width.output) * all_thin);
}

// A block takes the words that hold its group's channels, or else whole lines: if those are hardly
// more, or if its own would have to come element by element, through registers.
void ThinPlanner::choose_thin_copies(int64_t line_channels) {
  const int own = common_.thin_channels.value, all = common_.all_thin_channels;
  int copy = copy_bytes(request_, own);
  if (copy == 2) copy = std::min(4, copy_bytes(request_, all));
  int copied = round_up(own, copy / element_bytes_);
  const int line_copy = copy_bytes(request_, line_channels);
  const int most_bytes = copy == 2 && line_copy > 2 ? kMostUnalignedPixelBytes : kMostPixelBytes;
  if (own == all || all * element_bytes_ <= most_bytes) copy = line_copy, copied = all;
  common_.thin = {.row_bytes = uint32_t(line_channels * element_bytes_), .copy_bytes = copy};
  common_.copied_channels = FastDivisor(copied);
  common_.skipped_channels = all - copied;
}

ThinArguments ThinPlanner::with_thin_region(const Tiling& tiling, int row_padding) const {
  ThinArguments a = common_;
  const int copy = a.thin.copy_bytes;
  RegionFormat format{copy, copy, copy, layout_.threads()};
  format.row_padding = row_padding;
  Tiling in_copies = a.tiling = tiling;
  // A whole line may start anywhere in its first copy.
  const int slack = a.skipped_channels ? 0 : copy - element_bytes_;
  TileAxis& width = in_copies.axes[kWidth];
  width.extent = ceil_div(width.extent * pixel_bytes() + slack, copy);
  a.pixels = a.thin_region = source_region(in_copies, format);
  a.thin_region.size[kWidth] = 1;
  a.thin_region.copy_bits = std::bit_width(unsigned(width.extent));
  if (a.skipped_channels && copy < 16) keep_warps_to_one_row(a.thin_region, layout_.threads());
  a.pixels.pitch[kWidth] = pixel_bytes();
  a.pixels = with_windows(a.pixels, tiling);
  return a;
}

GatherPattern ThinPlanner::gather_pattern(const Tiling& tiling, int terms, int count,
                                          int step) const {
  const TileAxis& width = tiling.axes[kWidth];
  const int window_bytes = width.step * pixel_bytes();
  const int64_t origin = int64_t{width.origin} * common_.all_thin_channels;
  GatherPattern pattern{terms};
  // The second group may start in the other half of a word, and all the rest as one of the two.
  for (int group = 0; group < std::min(2, common_.groups.value); ++group) {
    const int64_t byte = (origin + group * common_.thin_channels.value) * element_bytes_;
    const int start = byte & (common_.thin.copy_bytes - 1);
    for (int first = 0; first < step; ++first) {
      std::vector<int>& offsets = pattern.windows.emplace_back();
      for (int i = 0; i < count; ++i) offsets.push_back(start + (first + i * step) * window_bytes);
    }
  }
  return pattern;
}

ThinPlanner::Ordered ThinPlanner::with_ordered_terms(const std::function<Described(int)>& describe,
                                                     const GatherPattern& pattern,
                                                     int places) const {
  Ordered best{describe(0), INT_MAX};
  if (places > kOrderedPlaces) return {best.described};
  const double tolerable = kTolerableSlowdown * estimate_seconds(request_, best.described.second);
  for (int padding = 0; padding <= kMostRowPadding && best.conflicts > 0; padding += 16) {
    auto [a, workload] = describe(padding);
    if (seconds_if_it_fits(request_, workload) > tolerable) break;
    std::vector<int> offsets(a.terms);
    for (int i = 0, tap[kMaxRank]; i < a.terms; ++i)
      offsets[i] = a.locate(i, problem_.lhs_dtype, tap);
    const TermOrder order = order_terms(offsets, pattern, places / pattern.terms);
    if (order.conflicts >= best.conflicts) continue;
    a.ordered_places = places;
    std::ranges::copy(order.terms, a.order);
    best = {{a, workload}, order.conflicts};
  }
  return best;
}

}  // namespace jaxconv::cuda
