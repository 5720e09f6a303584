// What the cost models of all families assume alike, so that their estimates can be compared.
#pragma once

#include <cmath>
#include <initializer_list>

#include "cuda/planning/plan.h"

namespace jaxconv::cuda {

inline constexpr double kLaunchSeconds = 2e-6;

// Under load, a GPU keeps up about this much of its nominal clock and bandwidth.
inline constexpr double kSustained = 0.89;

inline double sustained_hertz(const Device& device) { return kSustained * device.clock_hertz; }

inline double memory_seconds(const Device& device, double bytes) {
  return bytes / (kSustained * device.memory_bytes_per_second);
}

inline double operand_bytes(const Problem& problem) {
  return double(problem.lhs_elements() + problem.rhs_elements()) * size_of(problem.lhs_dtype);
}

// What the main kernel moves at the result's end: partial sums, or else result and residual.
inline double result_bytes(const Problem& problem, int splits) {
  const int size = size_of(problem.result_dtype) * (1 + problem.fusion.has(kResidual));
  return double(problem.result_elements()) * (splits > 1 ? splits * sizeof(float) : size);
}

// Units that work side by side never overlap perfectly.
inline double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

}  // namespace jaxconv::cuda
