// From a problem's axes to the walk that the kernels follow through their source.
#pragma once

#include "cuda/common/traversal.h"
#include "cuda/families/hopper/layout.h"
#include "cuda/runtime/tensor_map.h"

namespace jaxconv::cuda::hopper {

// With a halo, a position is a region, and the taps that share a load count as one.
// Throws std::invalid_argument if the loads cannot reach every tap.
Gather make_gather(const Problem& problem, const Layout& layout);

// The map that loads the source, `box_channels` at a time: in regions, or else `pixels` rows.
TensorMap map_of(const Gather& gather, const Layout& layout, const Problem& problem,
                 int64_t channels, int box_channels, int pixels);

}  // namespace jaxconv::cuda::hopper
