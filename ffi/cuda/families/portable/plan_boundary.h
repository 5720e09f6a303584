// Describes a problem's pad modes, state and segments to the portable kernel.
#pragma once

#include "core/problem.h"
#include "cuda/families/portable/boundary.h"

namespace jaxconv::cuda {

// Which pixels a launch takes: all, or those that the margins of the input reach.
enum class Coverage { kWhole, kBorder };

struct BoundaryRows {
  GemmBoundary boundary;  // Without its pointers.
  int count;              // In each phase.
};

BoundaryRows describe_boundary(const Problem& problem, Coverage coverage);

}  // namespace jaxconv::cuda
