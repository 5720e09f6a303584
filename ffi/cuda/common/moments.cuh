#pragma once

#include "cuda/common/numeric.cuh"

namespace jaxconv::cuda {

// Of some values. Unlike plain sums of squares, these stay accurate when the mean is large.
struct Moments {
  float count = 0, mean = 0;
  float squares = 0;  // The sum of the squared distances from the mean.

  __device__ void merge(const Moments& other) {
    if (other.count == 0) return;
    const float share = count == 0 ? 1 : other.count * reciprocal_approximate(count + other.count);
    const float distance = other.mean - mean;
    mean = fmaf(distance, share, mean);
    squares += fmaf(distance * (count * share), distance, other.squares);
    count += other.count;
  }
};

}  // namespace jaxconv::cuda
