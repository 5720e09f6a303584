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
};

}  // namespace jaxconv::cuda
