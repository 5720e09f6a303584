#pragma once

#include "cuda/common/fast_divisor.h"
#include "cuda/common/tensors.h"

namespace jaxconv::cuda {

// What the epilogue of an 8-bit layer needs beyond an Epilogue. quantised_writer.cuh applies it.
struct QuantisedSteps {
  bool sums_are_int32;
  bool scale_is_per_image, quantum_is_per_image;
  FastDivisor image_pixels;
  // These count only if the result has 8 bits.
  const float *quantum, *zero_point;
  void* kept_output;   // Null if absent.
  Dtype output_dtype;  // Its type, and the residual's.
};

// The second launch of a split sum. A thread finishes one run of channels.
struct QuantisedReduceArguments {
  static constexpr int kThreads = 128, kRun = 4;

  const uint32_t* parts;  // [splits, destination.part_stride], of int32 or float32.
  int splits, pixels;
  FastDivisor runs;  // In a pixel.
  Destination destination;
  QuantisedSteps quantised;
};

}  // namespace jaxconv::cuda
