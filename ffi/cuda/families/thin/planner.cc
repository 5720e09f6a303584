#include "cuda/families/thin/planner.h"

#include <climits>

namespace jaxconv::cuda {
namespace {

constexpr int kMaxThinChannels = 16, kMaxTerms = 1024, kMaxWideChannels = 1 << 20;
constexpr double kTolerableSlowdown = 1.01;  // Of padding that removes bank conflicts.

}  // namespace

bool is_strided(const Problem& problem) {
  return std::ranges::any_of(problem.axes, [](const Axis& axis) { return axis.stride > 1; });
}

ThinPlanner::ThinPlanner(const Request& request, const Kernel& kernel, bool x_is_thin)
    : PointerPlanner(request, kernel),
      step_(32 / element_bytes_),
      rows_(kernel.scheme.partition.m),
      columns_(kernel.scheme.stage.n) {
  const int64_t thin = x_is_thin ? problem_.input_channels : problem_.output_channels;
  const int64_t wide = x_is_thin ? problem_.output_channels : problem_.input_channels;
  const Axis& width = problem_.axes[kWidth];
  require(problem_.groups == 1, "takes no groups");
  require(thin <= kMaxThinChannels && wide <= kMaxWideChannels, "takes up to ", kMaxThinChannels,
          " channels of ", x_is_thin ? "x" : "y", " and 2^20 of the other");
  require(thin * problem_.taps() <= kMaxTerms, "takes up to ", kMaxTerms,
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

ThinArguments ThinPlanner::with_thin_region(const Tiling& tiling, int row_padding) const {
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

std::vector<int> ThinPlanner::windows(const Tiling& tiling, int first, int step, int count) const {
  const TileAxis& width = tiling.axes[kWidth];
  const int start = int64_t{width.origin} * pixel_bytes() & (common_.thin.copy_bytes - 1);
  std::vector<int> offsets;
  for (int i = 0; i < count; ++i) {
    offsets.push_back(start + (first + i * step) * width.step * pixel_bytes());
  }
  return offsets;
}

ThinPlanner::Described ThinPlanner::with_ordered_terms(
    const std::function<Described(int)>& describe, const GatherPattern& pattern, int places) const {
  Described best = describe(0);
  if (places > kOrderedPlaces) return best;
  const double tolerable = kTolerableSlowdown * estimate_seconds(request_, best.second);
  for (int padding = 0, fewest = INT_MAX; padding < kBankBytes && fewest > 0; padding += 16) {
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

}  // namespace jaxconv::cuda
