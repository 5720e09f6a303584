// Plans for convolve.cuh and weight_gradient.cuh, which differ in how they cut the work into bands.
#include <set>

#include "core/error.h"
#include "cuda/families/depthwise/rolling/plan_steps.h"

namespace jaxconv::cuda {
namespace rolling {
namespace {

constexpr int64_t kMaxSize = 1 << 29;
constexpr int kMaxRows = 256;  // Of a band. By then its start costs nothing.

// Instructions of a warp, as its machine code has them: for a step,
constexpr int kStepInstructions = 50, kBusyRowInstructions = 3;
constexpr int kCopyInstructions = 4, kStoreInstructions = 4;
// for a band, and for each tap once in a block.
constexpr int kBandInstructions = 400, kTapInstructions = 6;

constexpr double kLoadCycles = 1000;  // From a copy's start to its arrival.

// An axis of the problem, in the terms of Layout.
struct WalkedAxis {
  int sources, results;
  int source_origin, result_origin;
  int positions;  // Of y, which cover the results from their origin.

  WalkedAxis(const Layout& layout, const Axis& axis) {
    require(std::max({axis.input, axis.output, std::abs(axis.padding_low)}) < kMaxSize,
            "takes sizes and padding below 2^29");
    const bool backward = layout.operation == Operation::kBackwardData;
    const int padding = backward ? axis.kernel - 1 - axis.padding_low : axis.padding_low;
    sources = backward ? axis.output : axis.input;
    results = backward ? axis.input : axis.output;
    // A piece starts with a result whose first tap meets a source.
    result_origin = -std::abs(padding % layout.source_step());
    source_origin = (result_origin - padding) / layout.source_step();
    positions = ceil_div(results - result_origin, layout.source_step());
  }

  Cut evenly(int pieces) const {
    return {FastDivisor(pieces), positions / pieces, positions % pieces, source_origin,
            result_origin};
  }
};

class RollingPlanner {
 public:
  RollingPlanner(const Request& request, const Kernel& kernel)
      : request_(request),
        problem_(request.problem),
        kernel_(kernel),
        layout_{kernel.scheme, problem_.operation} {
    require(problem_.group_inputs() == 1 && problem_.group_outputs() == 1,
            "takes one input and one output channel in each group");
    require(has_the_filter(), "takes the filter and the stride of its scheme, without dilation");
    require_indexable(problem_);
    require(copy_bytes(request, channels_) == kCopyBytes,
            "takes pixels of whole, aligned runs of 16 bytes");
    require(problem_.batch * strips_in_row() * (channels_ / layout_.run()) <= kMaxCount,
            "takes at most ", kMaxCount, " strips of channels. Split the batch.");
    steps_ = describe_steps(problem_, layout_);
  }

  Plans convolve() const {
    require(request_.split_k <= 1, "does not split its reduction, but split_k is ",
            request_.split_k);
    require(!steps_.has_cotangent || loads_every_source(),
            "takes a cotangent's steps only if every pixel lies under a window");
    return {fastest([&](const Geometry& g) {
      const int runs = channels_ / layout_.run();
      const int64_t threads = problem_.batch * g.strips.pieces.value * runs;
      Workload work = workload(g, ceil_div(threads, layout_.threads()) * g.bands.pieces.value, 1);
      work.loaded_bytes +=
          double(work.grid.blocks) * layout_.threads() * layout_.taps() * layout_.run() * size_;
      work.tiles_per_block = g.bands.positions;  // Each row of a band reuses the stages.
      const int64_t parts = problem_.batch * g.strips.pieces.value * g.bands.pieces.value;
      work.result_share += partial_bytes(parts) / result_bytes(problem_, 1);
      return std::tuple{
          ConvolveArguments{.destination = destination(1),
                            .geometry = g,
                            .runs = FastDivisor(runs),
                            .backward = problem_.operation == Operation::kBackwardData,
                            .steps = steps_},
          work, parts};
    })};
  }

  Plans weight_gradient() const {
    require(width_.positions >= layout_.least_positions(), "takes outputs at least ",
            layout_.least_positions(), " wide");
    const int slices = ceil_div(channels_, layout_.slice());
    const int64_t most_tiles =
        ceil_div(problem_.batch * strips_in_row(), layout_.teams()) * height_.positions;
    std::set<int> candidates;
    for (int resident = 1; resident <= layout_.blocks_per_multiprocessor(); ++resident) {
      const int64_t slots = resident * request_.device.multiprocessors;
      candidates.merge(as_set(split_candidates(
          request_, slices, request_.split_k ? problem_.output_pixels() : most_tiles, slots)));
    }
    Plans plans;
    for (int splits : candidates) {
      plans.push_back(fastest([&](const Geometry& g) {
        const int tiles = ceil_div(problem_.batch * g.strips.pieces.value, layout_.teams()) *
                          g.bands.pieces.value;
        Workload work = workload(g, int64_t{slices} * splits, ceil_div(int64_t{tiles}, splits));
        work.grid.shared_bytes = std::max<int>(work.grid.shared_bytes, layout_.sum_bytes());
        work.loaded_bytes += problem_.rhs_bytes();
        work.splits = splits;
        work.tiles_per_block = ceil_div(int64_t{tiles}, splits);
        return std::tuple{WeightGradientArguments{.destination = destination(splits),
                                                  .geometry = g,
                                                  .slices = FastDivisor(slices),
                                                  .tiles = tiles,
                                                  .splits = splits,
                                                  .steps = steps_},
                          work, int64_t{splits} * layout_.teams()};
      }));
    }
    return plans;
  }

 private:
  static std::set<int> as_set(const std::vector<int>& values) {
    return {values.begin(), values.end()};
  }

  bool has_the_filter() const {
    const auto fits = [&](const Axis& axis, int least, int most) {
      return least <= axis.kernel && axis.kernel <= most && axis.stride == layout_.stride() &&
             axis.dilation == 1;
    };
    const auto& [depth, height, width] = problem_.axes;
    const int rows = layout_.filter_height(), columns = layout_.filter_width();
    if (layout_.is_series()) return problem_.rank == 1 && fits(width, 1, columns);
    return problem_.rank == 2 && fits(height, rows, rows) && fits(width, columns, columns);
  }

  bool loads_every_source() const {
    const auto covers = [&](const WalkedAxis& axis, int taps) {
      const Span span = axis.evenly(1).piece(layout_, taps, 0).source;
      return span.first <= 0 && span.first + span.count >= axis.sources;
    };
    return covers(height_, layout_.filter_height()) && covers(width_, layout_.filter_width());
  }

  // Of the sums over pixels, which are written and then read.
  double partial_bytes(int64_t parts) const {
    const Fusion& fusion = problem_.fusion;
    const int values = Partials::kMoments * fusion.has(kMean) + fusion.has(kBiasGradient) +
                       2 * fusion.has(kScaleGradient);
    return 2. * parts * values * channels_ * sizeof(float);
  }

  int strips_in_row() const { return ceil_div(width_.positions, layout_.positions()); }
  Destination destination(int splits) const {
    return destination_for(request_, splits, layout_.run(), channels_);
  }

  // The plan with the best height of bands. `describe(geometry)` gives its arguments, its
  // workload, and the parts of each sum over pixels.
  std::shared_ptr<const Plan> fastest(auto describe) const {
    const int rows = layout_.is_series() ? strips_in_row() : height_.positions;
    auto best = describe(geometry(1));
    double least = INFINITY;
    for (int most = std::min(rows, kMaxRows); most > 0; --most) {
      const int bands = ceil_div(rows, most);
      most = ceil_div(rows, bands);
      const auto candidate = describe(geometry(bands));
      const double seconds = estimate_seconds(request_, std::get<Workload>(candidate));
      if (seconds < least) least = seconds, best = candidate;
    }
    auto [arguments, work, parts] = best;
    return std::make_shared<RollingPlan<decltype(arguments)>>(request_, kernel_, arguments, work,
                                                              parts);
  }

  // The bands of a series follow each other along its width, so the kernel sees them as strips.
  Geometry geometry(int bands) const {
    const bool has_gradients = problem_.operation == Operation::kBackwardWeight;
    const Dtype result_dtype = has_gradients ? problem_.rhs_dtype : problem_.result_dtype;
    Geometry g{.source = images(problem_.lhs_dtype, height_.sources, width_.sources),
               .result = images(result_dtype, height_.results, width_.results),
               .taps = int(problem_.taps()),
               .second_row = layout_.row_bytes(layout_.row_sources(), size_)};
    if (layout_.is_series()) {
      const int rows = ceil_div(strips_in_row(), bands);
      g.source.height = g.result.height = rows;
      g.bands = {.positions = rows};
      g.strips = {FastDivisor(bands), rows * layout_.positions(), 0, width_.source_origin};
    } else {
      g.bands = height_.evenly(bands), g.strips = width_.evenly(strips_in_row());
    }
    const Fusion& fusion = problem_.fusion;
    const bool has_second = has_gradients || fusion.has(kResidual) || fusion.has(kGateStep);
    const int second_bytes = layout_.row_bytes(layout_.row_results(), size_of(result_dtype));
    g.saved_row = g.second_row + has_second * second_bytes;
    g.stage_bytes =
        g.saved_row + fusion.has(kSaved) * (has_gradients ? second_bytes : g.second_row);
    return g;
  }

  Images images(Dtype dtype, int height, int width) const {
    const int64_t pixel_bytes = channels_ * size_of(dtype);
    const int64_t row_bytes = pixel_bytes * (layout_.is_series() ? layout_.positions() : width);
    require(row_bytes <= UINT32_MAX, "takes rows of under 4 GiB");
    return {dtype,
            int(problem_.batch),
            height,
            width,
            uint32_t(pixel_bytes),
            uint32_t(row_bytes),
            pixel_bytes * height * width};
  }

  // Of blocks that each walk down so many bands. It counts the loads of the source alone.
  Workload workload(const Geometry& g, int64_t blocks, int walks) const {
    const int rows = g.bands.positions + (g.bands.longer > 0),
              results = rows * layout_.source_step();
    const int steps = layout_.reach(results, layout_.filter_height());
    const int source_rows = layout_.sources(results, layout_.filter_height());
    const int second_bytes = g.stage_bytes - g.second_row;
    const double moved = source_rows * g.second_row + results * second_bytes;
    const double sums = layout_.row_results() * layout_.run();
    // A row of results is stored, or else one of dy moves down the filter.
    const double finishing = problem_.operation == Operation::kBackwardWeight
                                 ? sums * (layout_.filter_height() - 1) / 2
                                 : layout_.row_results() * kStoreInstructions + sums / 2;
    const double widening = size_ < int(sizeof(float)) ? moved / 32 / size_ : 0;
    const double walk =
        kBandInstructions + rows * layout_.positions() * layout_.run() * g.taps +
        steps * (kStepInstructions + kBusyRowInstructions * layout_.filter_height()) +
        moved / kWarpCopyBytes * kCopyInstructions + moved / layout_.pixel_bytes(size_) + widening +
        results * (finishing + sums * step_costs_.result) +
        source_rows * layout_.row_sources() * layout_.run() * step_costs_.source;
    const double instructions = walks * walk + kTapInstructions * layout_.taps();
    const int warps = layout_.threads() / 32, stages = kernel_.scheme.stages;
    const double waiting = walks * (kFirstLoadCycles + steps * kLoadCycles / (stages - 1));
    return {.grid = {blocks, layout_.threads(), warps * stages * g.stage_bytes},
            .most_resident = layout_.blocks_per_multiprocessor(),
            .cost = {.issue = warps * instructions / kIssuedPerCycle,
                     .shared = warps * walks * moved *
                               (1 / kRegionCopyBytesPerCycle + 1 / kSharedBytesPerCycle),
                     .latency = std::max(waiting - instructions, walks * kFirstLoadCycles)},
            .loaded_bytes = source_pixels(g) * channels_ * size_};
  }

  // Each cut between two pieces has the sources around it loaded twice.
  double source_pixels(const Geometry& g) const {
    const auto along = [&](const WalkedAxis& axis, int pieces, int taps) {
      const int halo = layout_.sources(layout_.source_step(), taps) - layout_.result_step();
      return axis.sources + (pieces - 1.) * halo;
    };
    return problem_.batch * along(height_, g.bands.pieces.value, layout_.filter_height()) *
           along(width_, strips_in_row(), layout_.filter_width());
  }

  const Request& request_;
  const Problem& problem_;
  const Kernel& kernel_;
  const Layout layout_;
  const WalkedAxis height_{layout_, problem_.axes[1]}, width_{layout_, problem_.axes[2]};
  const int64_t channels_ = problem_.output_channels;
  const int size_ = size_of(problem_.lhs_dtype);
  const StepCosts step_costs_{problem_};
  Steps steps_;
};

}  // namespace
}  // namespace rolling

Plans plan_depthwise_rolling(const Request& request, const Kernel& kernel) {
  return rolling::RollingPlanner(request, kernel).convolve();
}

Plans plan_depthwise_rolling_weight(const Request& request, const Kernel& kernel) {
  return rolling::RollingPlanner(request, kernel).weight_gradient();
}

}  // namespace jaxconv::cuda
