#include "cpu/plan.h"

#include <cmath>

#include "cpu/blocking.h"
#include "error.h"

namespace jaxconv::cpu {
namespace {

// A stencil holds all the inputs of a group at once.
constexpr int64_t kMaxStencilInputs = 32;

bool can_run(Lanes lanes, const Problem& problem) {
  if (lanes == Lanes::kOutputs || lanes == Lanes::kSum) return true;
  // In a weight gradient the pixels are the terms of the sum.
  if (lanes == Lanes::kPixels && problem.operation == Operation::kBackwardWeight) return false;
  return Channels(problem).inputs <= kMaxStencilInputs;
}

// Whether it stands a chance against the outer product.
bool worth_trying(Lanes lanes, const Problem& problem, int vector_lanes) {
  const Channels channels(problem);
  const bool narrow = channels.outputs < vector_lanes;
  if (lanes == Lanes::kChannels) return channels.groups > 1 && (narrow || channels.inputs < 8);
  return lanes == Lanes::kOutputs || narrow;
}

bool can_pair(const Plan& plan) {
  return plan.isa.pairs && plan.problem.dtype == Dtype::kBfloat16 &&
         plan.lanes == Lanes::kOutputs && plan.driver() == Driver::kDirect &&
         Channels(plan.problem).inputs % 2 == 0;
}

double choose_blocks(Plan& plan, const Request& request) {
  if (plan.driver() == Driver::kDirect) return block_direct(plan, request.machine, request.threads);
  if (plan.driver() == Driver::kStencil) {
    return block_stencil(plan, request.machine, request.threads);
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
  const Problem problem = simplify(request.problem);
  const InstructionSet isa = request.machine.isa;
  const bool forced = request.lanes && can_run(*request.lanes, problem);

  Plan best;
  double best_cycles = INFINITY;
  for (Lanes lanes : {Lanes::kOutputs, Lanes::kSum, Lanes::kChannels, Lanes::kPixels}) {
    const bool wanted =
        forced ? lanes == request.lanes : worth_trying(lanes, problem, isa.variant->lanes);
    if (!wanted || !can_run(lanes, problem)) continue;
    Plan plan{problem, request.problem.result_channels(), isa, lanes};
    plan.pairs = can_pair(plan);
    const double cycles = choose_blocks(plan, request);
    if (cycles < best_cycles) best = plan, best_cycles = cycles;
  }
  best.threads = request.machine.threads_worth_waking(best_cycles, request.threads);
  return best;
}

Driver Plan::driver() const {
  if (problem.operation == Operation::kBackwardWeight) return Driver::kWeightGradient;
  return by_group() ? Driver::kDirect : Driver::kStencil;
}

int64_t Plan::workspace_bytes() const {
  return splits > 1 ? splits * problem.w_elements() * sizeof(float) : 0;
}

std::string Plan::kernel_name() const {
  const char* driver_name = std::array{"direct", "stencil", "gradient"}[int(driver())];
  return concat(driver_name, '_', name_of(lanes), pairs ? "_pairs" : "");
}

std::string Plan::describe_blocking() const {
  return concat(block.images > 1 ? concat(block.images, " images, ") : "", describe(block.pixels),
                " pixels, ", describe(block.taps), " taps, ", block.inputs * (pairs ? 2 : 1),
                " to ", block.outputs, " channels",
                splits > 1 ? concat(", ", splits, " splits") : "");
}

const char* name_of(Lanes lanes) {
  return std::array{"outer", "dot", "channels", "pixels"}[int(lanes)];
}

}  // namespace jaxconv::cpu
