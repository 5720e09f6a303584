// What the planners of the kernels that work from plain pointers have in common.
#pragma once

#include "cuda/common/tensors.h"
#include "cuda/planning/machine_model.h"
#include "cuda/planning/split.h"

namespace jaxconv::cuda {

// Refuses tensors whose rows, or whose bytes in one row, do not fit 32 bits.
void require_indexable(const Problem& problem);

// The widest copy that suits runs of `run` channels, in rows that are made of such runs.
int copy_bytes(const Request& request, int64_t run);

// For threads that each finish `width` channels, within runs of `run`. Pointers are left out.
Destination destination_for(const Request& request, int splits, int width, int64_t run);

// What one block costs its multiprocessor, in clock cycles of each unit.
struct BlockCost {
  double tensor = 0, issue = 0, shared = 0;
  double latency = 0;  // Waiting, which only the other resident blocks can fill.
};

// How many blocks fit a multiprocessor, if its registers hold `most`. Refuses if none does.
int resident_blocks(const Device& device, int shared_bytes, int most);

// What the planner of every kernel with a Writer starts from.
template <class Layout>
class PointerPlanner {
 protected:
  PointerPlanner(const Request& request, const Kernel& kernel, uint32_t own_steps = 0)
      : request_(request), problem_(request.problem), kernel_(kernel), layout_{kernel.scheme} {
    const bool keeps_sums = !is_quantised(problem_.rhs_dtype);
    require_steps(problem_.fusion, common_steps(problem_) | keeps_sums * kKeptSumsStep | own_steps);
  }

  const Request& request_;
  const Problem& problem_;
  const Kernel& kernel_;
  const Layout layout_;
  const int element_bytes_ = size_of(problem_.lhs_dtype);  // And of rhs: see Kernel::serves.
  const double mma_cycles_ = rates_of(request_.device).mma_cycles;
};

// A plan of one kernel, followed by the reduction if it is split. Its arguments have a
// `destination`, and `bind(lhs, rhs)` for the operands. With steps of its own, the kernel also
// needs `bind_steps(buffers)`.
template <class Arguments>
struct PointerPlan : Plan {
  PointerPlan(const Problem& problem, const Kernel& kernel, const Grid& grid,
              const Arguments& arguments)
      : problem(problem), grid(grid), arguments(arguments) {
    kernels = {&kernel};
  }

  void launch(const Stream& stream, const Buffers& buffers) const override {
    Arguments bound = arguments;
    bound.bind(static_cast<const char*>(buffers.lhs), static_cast<const char*>(buffers.rhs));
    if constexpr (requires { bound.bind_steps(buffers); }) bound.bind_steps(buffers);
    bound.destination.epilogue = epilogue_of(problem, buffers, split_k);
    if constexpr (requires { bound.quantised; }) {
      bound.quantised = quantised_steps_of(problem, buffers);
      bound.destination.aligned &= are_steps_aligned(buffers);
    }
    stream.launch(*kernels[0], grid, bound);
    if (split_k > 1) launch_reduce(stream, problem, buffers, *this);
  }

  Problem problem;
  Grid grid;
  Arguments arguments;
};

// What a planner has worked out about one launch.
struct Workload {
  Grid grid;
  int most_resident;  // Blocks on one multiprocessor, as its registers allow.
  BlockCost cost;
  double issued_flops = 0, loaded_bytes = 0;
  int splits = 1;
  int tiles_per_block = 0;     // As in Plan.
  double result_share = 1;     // How much of the result it writes.
  double bandwidth_share = 1;  // Of what a plain copy would reach.
};

// The time of a launch, which is bound by the blocks' work, by L2 or by memory.
double estimate_seconds(const Request& request, const Workload& workload);

void account(Plan& plan, const Request& request, const Workload& workload);

template <class Arguments>
std::shared_ptr<const Plan> make_plan(const Request& request, const Kernel& kernel,
                                      const Arguments& arguments, const Workload& workload) {
  auto plan =
      std::make_shared<PointerPlan<Arguments>>(request.problem, kernel, workload.grid, arguments);
  account(*plan, request, workload);
  return plan;
}

}  // namespace jaxconv::cuda
