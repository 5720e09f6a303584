// From a problem's axes to the walk that the forward and backward-data kernels follow.
#pragma once

#include "cuda/kernels/hopper/layout.h"
#include "cuda/kernels/hopper/traversal.h"
#include "problem.h"

namespace jaxconv::cuda::hopper {

// Both throw std::invalid_argument if the loads cannot reach every tap.
Gather gather_pixels(const Problem& problem);

// A position is a patch, and the taps of a kernel column count as one.
Gather gather_patches(const Problem& problem, const Layout& layout);

}  // namespace jaxconv::cuda::hopper
