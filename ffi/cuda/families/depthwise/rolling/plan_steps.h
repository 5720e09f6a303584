// The host's side of steps.h: which steps a rolling kernel takes, what they cost, and their memory.
#pragma once

#include "cuda/families/depthwise/rolling/arguments.h"
#include "cuda/planning/merge.h"
#include "cuda/planning/pointer_plan.h"

namespace jaxconv::cuda::rolling {

// Without their pointers. Refuses what no body of the kernel does.
Steps describe_steps(const Problem& problem, const Layout& layout);

// Instructions that the steps take for each value of a row.
struct StepCosts {
  double source = 0, result = 0;  // In a weight gradient, x and dy.

  explicit StepCosts(const Problem& problem);
};

// The launches that merge the threads' sums over pixels.
struct Mergings {
  Merging statistics, bias_gradient, gate_sums;

  void bind(Steps& steps, const Buffers& buffers) const;
};

template <class Arguments>
struct WithMergings : Arguments {
  Mergings mergings;

  void bind_steps(const Buffers& buffers) { mergings.bind(this->steps, buffers); }
};

template <class Arguments>
struct RollingPlan : PointerPlan<WithMergings<Arguments>> {
  // The threads leave so many `parts` of each channel's sums, for the whole batch.
  RollingPlan(const Request& request, const Kernel& kernel, const Arguments& arguments,
              const Workload& workload, int64_t parts)
      : PointerPlan<WithMergings<Arguments>>(request.problem, kernel, workload.grid, {arguments}) {
    account(*this, request, workload);
    const auto merging = [&](Fused first) {
      const Problem& problem = request.problem;
      return Merging(*this, request, first,
                     parts / (problem.fusion.per_image[first] ? problem.batch : 1));
    };
    this->arguments.mergings = {merging(kMean), merging(kBiasGradient), merging(kScaleGradient)};
  }

  void launch(const Stream& stream, const Buffers& buffers) const override {
    PointerPlan<WithMergings<Arguments>>::launch(stream, buffers);
    const auto& [statistics, bias_gradient, gate_sums] = this->arguments.mergings;
    for (const Merging* one : {&statistics, &bias_gradient, &gate_sums})
      one->launch(stream, buffers);
  }
};

}  // namespace jaxconv::cuda::rolling
