// Plans for int8 layers with small groups (convolve.cuh).
#include "core/error.h"
#include "cuda/families/depthwise/int8/arguments.h"
#include "cuda/planning/pointer_plan.h"

namespace jaxconv::cuda {
namespace depthwise_int8 {
namespace {

// Instructions of a warp.
constexpr int kSetupInstructions = 150, kTapInstructions = 15;
constexpr int kLoadInstructions = 6;  // With its address and its test.
constexpr int kSumInstructions = 10, kRaggedSumInstructions = 40;

constexpr double kDotProductsPerCycle = 2;  // Of whole warps.

class DotProductPlanner : PointerPlanner<Layout> {
 public:
  DotProductPlanner(const Request& request, const Kernel& kernel)
      : PointerPlanner(request, kernel) {
    require_indexable(problem_);
    require(depth_ <= layout_.run(), "sums over up to ", layout_.run(),
            " channels in a group, not ", depth_);
  }

  Plans plans() const {
    const Arguments a = arguments();
    int64_t threads = int64_t{a.images} * a.runs.value, phases = 1;
    double taps = 1, lines = 1;  // That a strip meets, on average.
    for (const Axis& axis : a.axes) {
      threads *= axis.positions.value, phases *= axis.phases.value;
      lines = taps, taps *= double(axis.kernel) / axis.phased.phases;
    }
    require(threads <= kMaxCount, "takes fewer than 2^31 strips");
    // L1 serves the taps of one line, and L2 the lines.
    const double pixels = std::min(layout_.strip() * taps / lines,
                                   layout_.strip() * a.axes[2].phased.step + taps / lines);
    return {make_plan(
        request_, kernel_, a,
        {.grid = {ceil_div(threads, layout_.threads()) * phases, layout_.threads()},
         .most_resident = layout_.blocks_per_multiprocessor(),
         .cost = block_cost(a, taps),
         .loaded_bytes = threads * phases * lines * pixels * layout_.run() * depth_ / columns_})};
  }

 private:
  Axis axis_at(int index) const {
    const PhasedAxis phased(problem_.operation, problem_.axes[index]);
    const int strip = index == kMaxRank - 1 ? layout_.strip() : 1;
    return {.phased = phased,
            .first_phase = phased.phase(0),
            .phases = FastDivisor(std::min(phased.phases, phased.result_size)),
            .positions = FastDivisor(ceil_div(phased.positions, strip)),
            .kernel = int(problem_.axes[index].kernel)};
  }

  Arguments arguments() const {
    const int run = layout_.run();
    const int64_t channels = problem_.result_channels();
    return {.source = {.row_bytes = uint32_t(depth_ * problem_.groups)},
            .weights = {.row_bytes = uint32_t(problem_.output_channels)},
            .destination = destination_for(request_, 1, run, channels),
            .axes = {axis_at(0), axis_at(1), axis_at(2)},
            .runs = FastDivisor(ceil_div(channels, run)),
            .images = int(problem_.batch),
            .is_transposed = is_transposed_,
            .depth = int(depth_),
            .columns = FastDivisor(columns_),
            .has_whole_runs = depth_ == columns_ && run % depth_ == 0 &&
                              (channels | request_.alignment) % run == 0};
  }

  BlockCost block_cost(const Arguments& a, double taps) const {
    const double warps = layout_.threads() / 32, sums = layout_.strip() * layout_.run();
    const double products = sums * (a.has_whole_runs ? ceil_div(depth_, 4) : depth_);
    const double loads =
        a.has_whole_runs ? layout_.strip() + depth_ : products + layout_.run() * depth_;
    const double tap =
        kTapInstructions + kLoadInstructions * loads + layout_.run() * depth_ + products;
    const double finishing =
        sums * (a.destination.aligned ? kSumInstructions : kRaggedSumInstructions);
    return {.tensor = warps * taps * products / kDotProductsPerCycle,
            .issue = warps * (kSetupInstructions + taps * tap + finishing) / kIssuedPerCycle,
            .latency = kFirstLoadCycles + taps * kL2LatencyCycles};
  }

  const bool is_transposed_ = problem_.operation == Operation::kBackwardData;
  const int64_t depth_ = is_transposed_ ? problem_.group_outputs() : problem_.group_inputs();
  const int64_t columns_ = problem_.result_channels() / problem_.groups;
};

}  // namespace
}  // namespace depthwise_int8

Plans plan_depthwise_int8(const Request& request, const Kernel& kernel) {
  return depthwise_int8::DotProductPlanner(request, kernel).plans();
}

}  // namespace jaxconv::cuda
