// Pad modes and a state for a kernel that only pads with zeros, without a padded copy.
//
//   ┌─────────────┐     The kernel computes the whole result. A second launch then computes the
//   │ ┌─────────┐ │     *border* again, which is the outputs whose windows touch a margin, and
//   │ │         │ │     overwrites it.
//   │ └─────────┘ │
//   └─────────────┘     In a weight gradient, the margins' terms are further parts of a split sum.
#pragma once

#include "cuda/planning/plan.h"

namespace jaxconv::cuda {

struct Border {
  std::shared_ptr<const Plan> plan;  // Null if no window touches a margin.
  int parts = 0;                     // A weight gradient's result is so many parts, in float32.
};

// The portable family defines this. It refuses the steps that its kernel lacks, so also all those
// whose results the overwriting would falsify.
Border plan_border(const Request& request, bool keeps_float32);

bool has_margins(const Problem& problem);

// The request for the first launch.
Request with_zero_padding(const Request& request, const Border& border);

// `inner` is a plan for that.
std::shared_ptr<const Plan> bordered(const Request& request, std::shared_ptr<const Plan> inner,
                                     const Border& border);

}  // namespace jaxconv::cuda
