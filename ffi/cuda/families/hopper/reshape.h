#pragma once

#include "core/problem.h"

namespace jaxconv::cuda::hopper {

// The same convolution on the same memory, in the shape that suits TMA best. Where windows tile
// the image, as in a patch embedding, this gives longer rows and removes large strides.
Problem reshaped_for_tma(Problem problem);

// A batch of 1D series as an image with a column for each. That image lies transposed in memory.
Problem as_one_image(Problem problem);

// Whether each pixel of the result needs just the same pixel of the source, as in a 1x1 layer.
// reshaped_for_tma then makes each pixel an image, and the loads need no im2col.
bool is_matrix_product(const Problem& problem);

}  // namespace jaxconv::cuda::hopper
