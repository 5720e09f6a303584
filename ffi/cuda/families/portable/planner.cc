// Plans for the portable kernel, which takes every convolution.
#include "cuda/families/portable/gemm.h"
#include "cuda/planning/pointer_plan.h"

namespace jaxconv::cuda {
namespace {

// Instructions of a warp, with their address arithmetic.
constexpr int kACopyInstructions = 14, kBCopyInstructions = 7;
constexpr int kTf32ReadInstructions = 10;  // For what one ldmatrix does in 16 bits.
constexpr int kStepInstructions = 50, kSetupInstructions = 300;
constexpr int kSumInstructions = 8;  // To finish and store one sum of each lane.

constexpr int kACopySharedCycles = 2, kSumSharedCycles = 3;

// Cycles of waiting. Copies of 2 bytes pass through registers, a few at a time.
constexpr int kStepCycles = 200, kSumCycles = 4, kWaitCycles = 300, kCopiesInWait = 4;

constexpr double kBandwidthShare = 0.9;  // A block loads nothing while it starts or finishes.

GemmAxis gemm_axis(const Problem& problem, int index) {
  const Axis& axis = problem.axes[index];
  const PhasedAxis phased(problem.operation, axis);
  const int most_taps = ceil_div(axis.kernel, std::abs(phased.tap_step));
  return {.phased = phased,
          .first_phase = phased.phase(0),
          .positions = FastDivisor(phased.positions),
          .most_taps = FastDivisor(most_taps),
          .fewer_taps = FastDivisor(std::max(1, most_taps - 1)),
          .kernel = int(axis.kernel)};
}

// Phases past the end of a short axis have no results.
int64_t live_phases(const PhasedAxis& phased) {
  return std::min(phased.phases, phased.result_size);
}

// How many pairs of an output position and a tap read the input, and not its padding.
double pairs_inside(const Axis& axis) {
  double pairs = 0;
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const int64_t skipped = axis.padding_low - tap * axis.dilation;
    auto outputs_below = [&](int64_t input) {
      return std::clamp<int64_t>(ceil_div(input + skipped, axis.stride), 0, axis.output);
    };
    pairs += outputs_below(axis.input) - outputs_below(0);
  }
  return pairs;
}

// Some phases, and the taps that each of them has.
struct PhaseKind {
  double phases = 1;
  int64_t taps = 1;
};

// Each tap serves one remainder of the stride, so a phase has one of two counts, or none.
std::vector<PhaseKind> phase_kinds(const GemmArguments& a) {
  std::vector<PhaseKind> kinds(1);
  for (const GemmAxis& axis : a.axes) {
    const int64_t period = std::abs(axis.phased.tap_step), most = axis.most_taps.value;
    const int64_t longer = axis.kernel - (most - 1) * period;
    const double live = double(live_phases(axis.phased)) / axis.phased.phases;
    std::vector<PhaseKind> product;
    for (const PhaseKind& kind : kinds) {
      product.push_back({kind.phases * live * longer, kind.taps * most});
      product.push_back({kind.phases * live * (period - longer), kind.taps * (most - 1)});
    }
    kinds = product;
  }
  return kinds;
}

class GemmPlanner : PointerPlanner<GemmLayout> {
 public:
  GemmPlanner(const Request& request, const Kernel& kernel)
      : PointerPlanner(request, kernel),
        step_k_(layout_.k_bytes() / element_bytes_),
        pixels_in_k_(problem_.operation == Operation::kBackwardWeight),
        a_(arguments()) {
    for (const PhaseKind& kind : phase_kinds(a_)) {
      const int64_t k = pixels_in_k_ ? a_.pixels : kind.taps * a_.gathered_channels.value;
      if (kind.taps == 0) continue;
      longest_steps_ = std::max(longest_steps_, ceil_div(k, step_k_));
      steps_ += kind.phases * ceil_div(k, step_k_);
      terms_ += kind.phases * k;
    }
  }

  Plans plans() const {
    const int resident = resident_blocks(request_.device, layout_.shared_bytes(),
                                         layout_.blocks_per_multiprocessor());
    int64_t tiles = tiles_in_phase();
    for (const FastDivisor& phases : a_.phases) tiles *= phases.value;

    Plans plans;
    const int64_t slots = resident * request_.device.multiprocessors;
    for (int splits : split_candidates(request_, tiles, longest_steps_, slots)) {
      GemmArguments a = a_;
      a.splits = splits;
      a.destination = destination_for(request_, splits, kGemmWriteWidth, a.n);
      const double steps = steps_ * tiles_in_phase();
      const Extent& stage = kernel_.scheme.stage;
      plans.push_back(
          make_plan(request_, kernel_, a,
                    {.grid = {tiles * splits, layout_.threads(), layout_.shared_bytes()},
                     .most_resident = resident,
                     .cost = block_cost(steps / tiles / splits),
                     .issued_flops = 2. * stage.m * stage.n * step_k_ * steps,
                     .loaded_bytes = loaded_bytes(),
                     .splits = splits,
                     .bandwidth_share = kBandwidthShare}));
    }
    return plans;
  }

 private:
  GemmArguments arguments() const {
    const bool to_x = problem_.operation == Operation::kBackwardData;
    const int64_t channels = to_x ? problem_.group_outputs() : problem_.group_inputs();
    const int64_t n = to_x ? problem_.group_inputs() : problem_.group_outputs();
    auto source = [&](int64_t run) {
      return Source{.row_bytes = uint32_t(run * problem_.groups * element_bytes_),
                    .copy_bytes = copy_bytes(request_, run)};
    };
    GemmArguments a{
        .gathered = source(channels),
        .dense = source(problem_.group_outputs()),
        .axes = {gemm_axis(problem_, 0), gemm_axis(problem_, 1), gemm_axis(problem_, 2)},
        .gathered_channels = FastDivisor(channels),
        .pixels = int(problem_.batch),
        .n = int(n),
        .n_tiles = FastDivisor(ceil_div(n, kernel_.scheme.stage.n)),
        .groups = FastDivisor(problem_.groups)};
    for (int i = 0; i < kMaxRank; ++i) {
      a.pixels *= a.axes[i].positions.value;
      a.phases[i] = FastDivisor(live_phases(a.axes[i].phased));
    }
    const int64_t m = pixels_in_k_ ? problem_.taps() * channels : a.pixels;
    a.m_tiles = FastDivisor(ceil_div(m, kernel_.scheme.stage.m));
    return a;
  }

  int64_t tiles_in_phase() const {
    return int64_t(a_.m_tiles.value) * a_.n_tiles.value * problem_.groups;
  }

  // Padding is zero-filled, and costs no load.
  double loaded_bytes() const {
    double pairs = problem_.batch;
    for (const Axis& axis : problem_.axes) pairs *= pairs_inside(axis);
    const double gathered = pairs * a_.gathered_channels.value * a_.n_tiles.value;
    return (gathered + terms_ * a_.n * a_.m_tiles.value) * problem_.groups * element_bytes_;
  }

  BlockCost block_cost(double steps) const {
    const auto& [tile, partition, stage, stages, swizzle, double_buffered, cluster] =
        kernel_.scheme;
    const double warps = layout_.threads() / 32, k_blocks = layout_.k_bytes() / 32;
    const double mmas = k_blocks * stage.m * stage.n / (tile.m * tile.n);
    const double blocks_read = k_blocks * warps * (partition.m + partition.n) / 16;
    // Copies by a whole warp.
    const double a_copies = stage.m * layout_.k_bytes() / (32. * a_.gathered.copy_bytes);
    const double b_copies = stage.n * layout_.k_bytes() / (32. * a_.dense.copy_bytes);
    const double instructions =
        mmas + blocks_read * (is_tf32(problem_.lhs_dtype) ? kTf32ReadInstructions : 1) +
        kACopyInstructions * a_copies + kBCopyInstructions * b_copies + kStepInstructions * warps;
    const double waited_copies =
        a_copies * (a_.gathered.copy_bytes == 2) + b_copies * (a_.dense.copy_bytes == 2);
    const double sums = stage.m * stage.n / 32.;
    return {.tensor = steps * mmas * mma_cycles_,
            .issue = (steps * instructions + kSumInstructions * sums + kSetupInstructions * warps) /
                     kIssuedPerCycleInGemm,
            .shared = steps * (kLdmatrixCycles * blocks_read +
                               layout_.stage_bytes() / kSharedBytesPerCycle +
                               kACopySharedCycles * a_copies + b_copies) +
                      kSumSharedCycles * sums,
            .latency = kFirstLoadCycles + kSumCycles * sums +
                       steps * (kStepCycles + waited_copies / warps / kCopiesInWait * kWaitCycles)};
  }

  const int64_t step_k_;
  const bool pixels_in_k_;
  const GemmArguments a_;
  int64_t longest_steps_ = 1;
  double steps_ = 0, terms_ = 0;  // Of one tile of each phase, together.
};

}  // namespace

Plans plan_portable(const Request& request, const Kernel& kernel) {
  require_indexable(request.problem);
  return GemmPlanner(request, kernel).plans();
}

}  // namespace jaxconv::cuda
