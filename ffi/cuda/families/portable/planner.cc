// Plans for the portable kernel, which takes every convolution.
#include "core/error.h"
#include "cuda/families/portable/int8.h"
#include "cuda/families/portable/plan_boundary.h"
#include "cuda/planning/bordered.h"
#include "cuda/planning/pointer_plan.h"

namespace jaxconv::cuda {
namespace {

// Instructions of a warp, with their address arithmetic.
constexpr int kACopyInstructions = 14, kBCopyInstructions = 7;
constexpr int kTf32ReadInstructions = 10;  // For what one ldmatrix does in 16 bits.
constexpr int kStepInstructions = 50, kSetupInstructions = 300;
constexpr int kSumInstructions = 8;  // To finish and store one sum of each lane.

// In tf32x3.cuh: to make the limbs of a value, and to promote a sum.
constexpr int kLimbInstructions = 9, kPromotionInstructions = 5;

constexpr int kACopySharedCycles = 2, kSumSharedCycles = 3;

// Cycles of waiting. Copies of 1 or 2 bytes pass through registers, a few at a time.
constexpr int kStepCycles = 200, kSumCycles = 4, kWaitCycles = 300, kCopiesInWait = 4;

// With a boundary, copies start one after another.
constexpr int kLocatedCopyInstructions = 60, kLocatedCopyCycles = 180;
constexpr int kSegmentInstructions = 25, kSegmentCycles = 100;
// A term of scalar.cuh, for which a thread waits.
constexpr int kScalarTermInstructions = 130, kScalarTermCycles = 700;

constexpr uint32_t kBoundarySteps = kPadModesStep | kStateStep | kSegmentsStep;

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

template <class Arguments>
struct Bound : Arguments {
  void bind_steps(const Buffers& buffers) {
    GemmBoundary& boundary = this->boundary;
    boundary.gathered.state = boundary.dense.state = static_cast<char*>(buffers.fused[kState]);
    boundary.segments = static_cast<const float*>(buffers.fused[kSegments]);
  }
};

class GemmPlanner : PointerPlanner<GemmLayout> {
 public:
  GemmPlanner(const Request& request, const Kernel& kernel, Coverage coverage)
      : PointerPlanner(request, kernel, kBoundarySteps),
        pixels_in_k_(problem_.operation == Operation::kBackwardWeight),
        a_(arguments(coverage)),
        step_k_(a_.scalar.is_wanted ? 1 : layout_.k_bytes() / element_bytes_) {
    for (const PhaseKind& kind : phase_kinds(a_)) {
      const int64_t k = pixels_in_k_ ? a_.pixels : kind.taps * a_.gathered_channels.value;
      if (kind.taps == 0) continue;
      longest_steps_ = std::max(longest_steps_, ceil_div(k, step_k_));
      steps_ += kind.phases * ceil_div(k, step_k_);
      terms_ += kind.phases * k;
    }
  }

  Plans plans() const {
    Plans plans;
    for (int splits : split_candidates(request_, tiles(), longest_steps_, slots())) {
      plans.push_back(plan_of(splits, workload(splits)));
    }
    return plans;
  }

  // The request's result is float32 if it is a weight gradient's.
  Border border() const {
    if (a_.pixels == 0) return {};
    const auto in_parts = [&](int parts) {
      Workload work = workload(parts);
      work.splits = 1;  // The bordered plan adds the parts.
      work.result_share = pixels_in_k_ ? parts : pixel_share();
      return plan_of(parts, work);
    };
    if (!pixels_in_k_) return {in_parts(1)};

    const auto seconds = [&](const Border& border) {
      return border.plan->seconds +
             memory_seconds(request_.device, border.parts * part_bytes(problem_));
    };
    const int64_t fitting = kMaxWorkspaceBytes / 2 / part_bytes(problem_);
    Border best{in_parts(1), 1};
    for (int parts = 2; parts <= std::min(fitting, longest_steps_); parts *= 2) {
      const Border split{in_parts(parts), parts};
      if (seconds(split) < seconds(best)) best = split;
    }
    return best;
  }

 private:
  std::shared_ptr<const Plan> plan_of(int splits, const Workload& work) const {
    GemmArguments a = a_;
    a.splits = splits;
    a.destination = destination_for(request_, splits, kGemmWriteWidth,
                                    a.scalar.is_wanted ? problem_.result_channels() : a.n);
    if (!is_quantised(problem_.rhs_dtype)) {
      return make_plan(request_, kernel_, Bound<GemmArguments>{a}, work);
    }
    const bool is_transposed = problem_.operation == Operation::kBackwardData;
    return make_plan(request_, kernel_, Bound<Int8GemmArguments>{{a, {}, is_transposed}}, work);
  }

  Workload workload(int splits) const {
    const double steps = steps_ * tiles_in_phase(), each = steps / tiles() / splits;
    const Extent& stage = kernel_.scheme.stage;
    const bool is_scalar = a_.scalar.is_wanted;
    return {.grid = {tiles() * splits, layout_.threads(), is_scalar ? 0 : layout_.shared_bytes()},
            .most_resident = most_resident(),
            .cost = is_scalar ? scalar_cost(each) : block_cost(each),
            .issued_flops = is_scalar ? 0 : 2. * products() * stage.m * stage.n * step_k_ * steps,
            .loaded_bytes = loaded_bytes(),
            .splits = splits,
            .bandwidth_share = kBandwidthShare};
  }

  GemmArguments arguments(Coverage coverage) const {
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
    if (problem_.fusion.steps() & kBoundarySteps) {
      const auto [boundary, rows] = describe_boundary(problem_, coverage);
      a.boundary = boundary, a.pixels = rows;
    }
    const int64_t m = std::max<int64_t>(1, pixels_in_k_ ? problem_.taps() * channels : a.pixels);
    a.m_tiles = FastDivisor(ceil_div(m, kernel_.scheme.stage.m));
    if (coverage == Coverage::kBorder && problem_.group_inputs() == 1) {
      const int64_t runs = ceil_div(problem_.result_channels(), kGemmWriteWidth);
      require(m * runs <= kMaxCount, "takes depthwise borders of fewer than 2^33 elements");
      a.scalar = {true, FastDivisor(runs), FastDivisor(problem_.group_outputs())};
      a.m_tiles = FastDivisor(ceil_div(m * runs, layout_.threads()));
      a.n_tiles = a.groups = FastDivisor(1);
    }
    return a;
  }

  int products() const { return kernel_.is_tf32x3() ? 3 : 1; }  // Of limbs, for each term.
  int most_resident() const { return layout_.blocks_per_multiprocessor(kernel_.is_tf32x3()); }

  int64_t slots() const {
    return resident_blocks(request_.device, layout_.shared_bytes(), most_resident()) *
           request_.device.multiprocessors;
  }

  int64_t tiles() const {
    int64_t tiles = tiles_in_phase();
    for (const FastDivisor& phases : a_.phases) tiles *= phases.value;
    return tiles;
  }

  // Of the rows that the call would have without a boundary.
  double pixel_share() const {
    double share = double(a_.pixels) / problem_.batch;
    for (const GemmAxis& axis : a_.axes) share /= axis.positions.value;
    return share;
  }

  int64_t tiles_in_phase() const {
    return int64_t(a_.m_tiles.value) * a_.n_tiles.value * a_.groups.value;
  }

  // Padding is zero-filled, and costs no load.
  double loaded_bytes() const {
    double pairs = problem_.batch;
    for (const Axis& axis : problem_.axes) pairs *= pairs_inside(axis);
    if (has_margins(problem_)) pairs = pixel_share() * problem_.output_pixels() * problem_.taps();
    if (a_.scalar.is_wanted) return 2 * pairs * problem_.output_channels * element_bytes_;
    const double gathered = pairs * a_.gathered_channels.value * a_.n_tiles.value;
    return (gathered + terms_ * a_.n * a_.m_tiles.value) * problem_.groups * element_bytes_;
  }

  BlockCost scalar_cost(double terms) const {
    const double warps = layout_.threads() / 32;
    return {
        .issue = warps * (kSetupInstructions + terms * kScalarTermInstructions) / kIssuedPerCycle,
        .latency = kFirstLoadCycles + terms * kScalarTermCycles};
  }

  BlockCost block_cost(double steps) const {
    const auto& [tile, partition, stage, stages, swizzle, double_buffered, cluster] =
        kernel_.scheme;
    const double warps = layout_.threads() / 32, k_blocks = layout_.k_bytes() / 32;
    const double mmas = products() * k_blocks * stage.m * stage.n / (tile.m * tile.n);
    const double blocks_read = k_blocks * warps * (partition.m + partition.n) / 16;
    // Copies by a whole warp.
    const double a_copies = stage.m * layout_.k_bytes() / (32. * a_.gathered.copy_bytes);
    const double b_copies = stage.n * layout_.k_bytes() / (32. * a_.dense.copy_bytes);
    const double located = a_.boundary.is_present * (a_copies + pixels_in_k_ * b_copies);
    const double compared = problem_.fusion.has(kSegments) * a_copies;
    const double sums = stage.m * stage.n / 32.;
    const double on_limbs = kernel_.is_tf32x3() * (4 * blocks_read * kLimbInstructions +
                                                   k_blocks * sums * kPromotionInstructions);
    const double instructions =
        on_limbs + (kLocatedCopyInstructions - kACopyInstructions) * located +
        kSegmentInstructions * compared + mmas +
        blocks_read * (is_tf32(problem_.lhs_dtype) ? kTf32ReadInstructions : 1) +
        kACopyInstructions * a_copies + kBCopyInstructions * b_copies + kStepInstructions * warps;
    const double waited_copies =
        a_copies * (a_.gathered.copy_bytes < 4) + b_copies * (a_.dense.copy_bytes < 4);
    const double locating = (kLocatedCopyCycles * located + kSegmentCycles * compared) / warps;
    return {.tensor = steps * mmas * mma_cycles_,
            .issue = (steps * instructions + kSumInstructions * sums + kSetupInstructions * warps) /
                     kIssuedPerCycleInGemm,
            .shared = steps * (kLdmatrixCycles * blocks_read +
                               layout_.stage_bytes() / kSharedBytesPerCycle +
                               kACopySharedCycles * a_copies + b_copies) +
                      kSumSharedCycles * sums,
            .latency = kFirstLoadCycles + kSumCycles * sums +
                       steps * (kStepCycles + locating +
                                waited_copies / warps / kCopiesInWait * kWaitCycles)};
  }

  const bool pixels_in_k_;
  const GemmArguments a_;
  const int64_t step_k_;
  int64_t longest_steps_ = 1;
  double steps_ = 0, terms_ = 0;  // Of one tile of each phase, together.
};

}  // namespace

Plans plan_portable(const Request& request, const Kernel& kernel) {
  require_indexable(request.problem);
  return GemmPlanner(request, kernel, Coverage::kWhole).plans();
}

Plans plan_portable_int8(const Request& request, const Kernel& kernel) {
  return plan_portable(request, kernel);
}

Plans plan_portable_tf32x3(const Request& request, const Kernel& kernel) {
  return plan_portable(request, kernel);
}

Border plan_border(const Request& whole, bool keeps_float32) {
  require_indexable(whole.problem);
  Request request = whole;
  Problem& problem = request.problem;
  if (problem.operation == Operation::kBackwardWeight) problem.result_dtype = Dtype::kFloat32;
  // The scalar body keeps float32 anyway.
  const bool is_scalar = problem.group_inputs() == 1;
  const std::string_view family = keeps_float32 && !is_scalar ? "portable_tf32x3" : "portable";
  std::optional<Border> best;
  for (const Kernel& kernel : all_kernels()) {
    const GemmLayout layout{kernel.scheme};
    if (kernel.family != family || !kernel.serves(problem)) continue;
    if (is_scalar && !layout.has_scalar_body()) continue;
    if (layout.shared_bytes() > request.device.shared_bytes) continue;
    const Border border = GemmPlanner(request, kernel, Coverage::kBorder).border();
    if (!border.plan) return border;
    if (!best || border.plan->seconds < best->plan->seconds) best = border;
  }
  require(best.has_value(), "cannot run the border");
  return *best;
}

}  // namespace jaxconv::cuda
