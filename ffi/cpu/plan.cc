#include "cpu/plan.h"

#include <cmath>

#include "core/error.h"
#include "cpu/blocking.h"

namespace jaxconv::cpu {
namespace {

// A stencil holds all the inputs of a group at once.
constexpr int64_t kMaxStencilInputs = 32;

// The lanewise macrokernels hold all the taps at once.
constexpr int64_t kMaxLanewiseTaps = 256;

// Whether whole groups, with as many inputs as outputs, fill a vector.
bool has_diagonals(const Problem& problem, int lanes) {
  return problem.groups > 1 && problem.group_outputs() == problem.group_inputs() &&
         lanes % problem.group_inputs() == 0 && problem.taps() <= kMaxLanewiseTaps;
}

bool can_run(const Kernel& kernel, const Problem& problem, int lanes) {
  const Channels channels(problem);
  const bool gradient = problem.operation == Operation::kBackwardWeight;
  switch (kernel.macrokernel) {
    case Macrokernel::kDirect:
      return !gradient;
    case Macrokernel::kLanewise:
      return !gradient && has_diagonals(problem, lanes);
    case Macrokernel::kLanewiseGradient:
      // It reads x and dy through one type of cursor.
      return gradient && problem.lhs_dtype == problem.rhs_dtype && has_diagonals(problem, lanes);
    case Macrokernel::kStencil:
      return !gradient && channels.inputs <= kMaxStencilInputs;
    case Macrokernel::kWeightGradient:
      break;
  }
  return gradient;
}

// Whether it stands a chance against the outer product.
bool worth_trying(const Kernel& kernel, const Problem& problem, int lanes) {
  const Channels channels(problem);
  const bool narrow = channels.outputs < lanes;
  if (kernel.lanes == Lanes::kChannels)
    return channels.groups > 1 && (narrow || channels.inputs <= std::max(lanes, 8));
  return kernel.lanes == Lanes::kOutputs || narrow;
}

// Pairs need an even number of terms: padding one operand with a zero would let a NaN through.
bool make_pairs(Plan& plan) {
  const Problem& problem = plan.problem;
  if (!plan.isa.pairs || problem.lhs_dtype != Dtype::kBfloat16 ||
      problem.rhs_dtype != Dtype::kBfloat16 || plan.kernel.lanes != Lanes::kOutputs)
    return false;
  if (plan.kernel.macrokernel == Macrokernel::kDirect) return Channels(problem).inputs % 2 == 0;

  if (problem.batch % 2 == 0) {
    plan.partner.images = problem.batch / 2;
    return true;
  }
  for (int i = 0; i < kMaxRank; ++i) {
    if (problem.axes[i].output % 2 != 0) continue;
    plan.partner.pixels[i] = problem.axes[i].output / 2;
    return true;
  }
  return false;
}

double choose_blocks(Plan& plan, const Request& request) {
  switch (plan.kernel.macrokernel) {
    case Macrokernel::kDirect:
      return block_direct(plan, request.machine, request.threads);
    case Macrokernel::kLanewise:
      return block_lanewise(plan, request.machine);
    case Macrokernel::kLanewiseGradient:
      return block_lanewise_gradient(plan, request.machine);
    case Macrokernel::kStencil:
      return block_stencil(plan, request.machine);
    case Macrokernel::kWeightGradient:
      break;
  }
  return block_weight_gradient(plan, request.machine);
}

std::string describe(const Point& sizes) {
  std::string text;
  for (int i = 0; i < kMaxRank - 1; ++i) {
    if (sizes[i] > 1 || !text.empty()) text += concat(sizes[i], 'x');
  }
  return concat(text, sizes.back());
}

}  // namespace

Plan make_plan(const Request& request) {
  require_steps(request.problem.fusion, 0);
  const Problem problem = simplify(request.problem);
  const InstructionSet isa = request.machine.isa;
  const int lanes = isa.variant->lanes;
  const bool forced = std::ranges::any_of(kKernels, [&](const Kernel& kernel) {
    return kernel.name == request.kernel && can_run(kernel, problem, lanes);
  });

  Plan best;
  double best_cycles = INFINITY;
  for (const Kernel& kernel : kKernels) {
    const bool wanted =
        forced ? kernel.name == request.kernel : worth_trying(kernel, problem, lanes);
    if (!wanted || !can_run(kernel, problem, lanes)) continue;
    Plan plan{problem, request.problem.result_channels(), isa, kernel};
    plan.pairs = make_pairs(plan);
    const double cycles = choose_blocks(plan, request);
    if (cycles < best_cycles) best = plan, best_cycles = cycles;
  }
  best.threads = request.machine.threads_worth_waking(best_cycles, request.threads);
  return best;
}

PixelCount Plan::summed() const {
  PixelCount count{problem.batch - partner.images};
  for (int i = 0; i < kMaxRank; ++i) count.pixels[i] = problem.axes[i].output - partner.pixels[i];
  return count;
}

int64_t Plan::count_tasks() const {
  const Channels channels(problem);
  const int64_t output_blocks = by_group()
                                    ? ceil_div(channels.outputs, block.outputs) * channels.groups
                                    : ceil_div(channels.all_outputs(), block.outputs);
  if (problem.operation == Operation::kBackwardWeight) {
    return output_blocks * ceil_div(channels.inputs, block.inputs) *
           count_blocks(sizes(problem.axes, &Axis::kernel), block.taps) * splits;
  }
  const int64_t pixel_blocks =
      kernel.macrokernel == Macrokernel::kStencil
          ? problem.batch * count_blocks(sizes(largest_phase(problem), &Axis::output), block.pixels)
          : ceil_div(most_pixels(problem), block.pixels[2]);
  const int64_t phases = kernel.macrokernel == Macrokernel::kLanewise ? 1 : count_phases(problem);
  return output_blocks * pixel_blocks * phases;
}

int64_t Plan::workspace_bytes() const {
  return splits > 1 ? splits * problem.w_elements() * sizeof(float) : 0;
}

std::string Plan::describe_blocking() const {
  const int64_t inputs =
      block.inputs * (pairs && kernel.macrokernel == Macrokernel::kDirect ? 2 : 1);
  return concat(block.images > 1 ? concat(block.images, " images, ") : "", describe(block.pixels),
                " pixels, ", describe(block.taps), " taps, ", inputs, " to ", block.outputs,
                " channels", pairs ? ", in pairs" : "",
                splits > 1 ? concat(", ", splits, " splits") : "");
}

}  // namespace jaxconv::cpu
