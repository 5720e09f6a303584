#pragma once

#include "core/types.h"

namespace jaxconv::cuda {

// A Fusion's steps after the multiplication, with their memory. epilogue.cuh applies them.
struct Epilogue {
  void* result;
  const void* bias;      // Null if absent.
  const void* residual;  // Null if absent; laid out and typed like the result.
  Dtype result_dtype;
  Dtype bias_dtype;
  Nonlinearity activation;
  const float* scale;  // Null if absent.
  void* kept_sums;     // Like the residual. Only for a kernel whose planner takes kKeptSumsStep.
  int residual_is_late;
  int has_steps;  // If not, a kernel that finishes few sums at a time stores them at once.
};

}  // namespace jaxconv::cuda
