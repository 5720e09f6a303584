// From a call's fusion to what the fused kernels are told of it, and what its steps cost.
#pragma once

#include "core/problem.h"
#include "cuda/common/traversal.h"
#include "cuda/families/hopper/layout.h"
#include "cuda/families/hopper/step_arguments.h"

namespace jaxconv::cuda::hopper {

// Throws std::invalid_argument unless this variant has the call's steps. A fused kernel also
// declines a call that the plain ones take.
void require_own_steps(const Problem& problem, const Variant& variant);

// How many pieces of `size` rows make an image, when all the batch has so many `rows`. Throws
// std::invalid_argument if a piece would lie in two images.
int pieces_of_image(const Problem& problem, int64_t rows, int size);

// Without its pointers, which `place_tensors` fills in.
Rework rework_of(const Problem& problem, const Gather& source, int64_t channels);
void place_tensors(Rework& rework, const Problem& problem, const Buffers& buffers);

Normalising norm_of(const Problem& problem, const Buffers& buffers);
Gate gate_of(const Problem& problem, const Buffers& buffers);

// Throws std::invalid_argument unless the kernels can read the small operands in vectors.
void require_aligned_channels(const Buffers& buffers);

// The helpers' cycles for one load, and a consumer's for the slabs of a tile.
double reworking_cycles(const Fusion& fusion, const Layout& layout);
double finishing_cycles(const Fusion& fusion, const Layout& layout, int runs_at_once);

}  // namespace jaxconv::cuda::hopper
