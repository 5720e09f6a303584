// RMSNorm and LayerNorm of a pixel whose channels are all in the first cache.
#pragma once

#include "cpu/kernels/simd.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// The mean of term(vector) over the values. Two sums take turns, so that neither waits.
JAXCONV_INLINE float mean_of(const float* values, int64_t count, auto term) {
  Vector one{}, other{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vector next = other + term(load(values + i));
    other = one, one = next;
  }
  if (i < count) other += keep_first(term(load(values + i)), count - i);
  return sum_of_lanes(one + other) / count;
}

// In place, on rows of whole vectors. The variance is that of the centred values, so it does not
// cancel. Each stage takes all the rows, whose long chains of latencies then overlap.
[[gnu::noinline]] inline void normalise(Sums sums, int64_t rows, int64_t channels, Norm norm,
                                        float epsilon) {
  for (int64_t first = 0; first < rows; first += kTileRows) {
    const int count = std::min<int64_t>(rows - first, kTileRows);
    const auto row = [&](int r) { return sums.at(first + r, 0).data; };
    float means[kTileRows] = {}, factors[kTileRows];
    for (int r = 0; r < count && norm == Norm::kLayer; ++r) {
      means[r] = mean_of(row(r), channels, [](Vector z) { return z; });
    }
    for (int r = 0; r < count; ++r) {
      const Vector mean = splat(means[r]);
      const auto square = [=](Vector z) { return (z - mean) * (z - mean); };
      factors[r] = 1 / std::sqrt(mean_of(row(r), channels, square) + epsilon);
    }
    for (int r = 0; r < count; ++r) {
      float* const z = row(r);
      const Vector mean = splat(means[r]), factor = splat(factors[r]);
      for (int64_t i = 0; i < channels; i += kLanes) store(z + i, (load(z + i) - mean) * factor);
    }
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
