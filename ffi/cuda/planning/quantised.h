// What the planners of 8-bit layers share.
#pragma once

#include "cuda/common/quantised.h"
#include "cuda/planning/plan.h"

namespace jaxconv::cuda {

// What QuantisedFragment does beyond the common steps.
inline constexpr uint32_t kQuantisedSteps = kImageScaleStep | kRequantiseStep;

// Of the sums, and so of the parts of a split one.
inline Dtype sums_dtype(const Problem& problem) {
  return problem.rhs_dtype == Dtype::kInt8 ? Dtype::kInt32 : Dtype::kFloat32;
}

QuantisedSteps quantised_steps_of(const Problem& problem, const Buffers& buffers);

// Whether the small operands too can be read in vectors. A Request knows only of the large ones.
bool are_steps_aligned(const Buffers& buffers);

void launch_quantised_reduce(const Stream& stream, const Problem& problem, const Buffers& buffers,
                             const Plan& plan);

}  // namespace jaxconv::cuda
