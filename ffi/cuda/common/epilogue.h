#pragma once

#include "core/types.h"

namespace jaxconv::cuda {

// What happens to a float32 sum: result = round(activation(sum + bias + residual)).
struct Epilogue {
  void* result;
  const void* bias;      // Null if absent.
  const void* residual;  // Null if absent; laid out and typed like the result.
  Dtype result_dtype;
  Dtype bias_dtype;
  Activation activation;
};

}  // namespace jaxconv::cuda
