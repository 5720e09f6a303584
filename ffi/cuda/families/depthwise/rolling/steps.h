// The steps of core/fusion.h that the rolling kernels do in bodies of their own, with their memory.
// A pointer is null if its tensor is absent.
#pragma once

#include "cuda/common/partials.h"

namespace jaxconv::cuda::rolling {

// A scale and a shift for each channel, and then an activation.
struct Affine {
  const float *scale, *shift;
  int image_stride;  // Zero if the batch shares them.
  Nonlinearity activation;
};

struct Steps {
  // Which body runs. The basic one has only bias, residual, ReLU, SiLU and GELU.
  enum class Body : int32_t { kBasic, kOfValue, kOfInputGradient, kOfWeightGradient };
  Body body;

  bool has_prologue, has_cotangent;
  Affine prologue;  // Also that of a gate.
  const char* state;
  int frames;
  const float* segments;
  Partials statistics;

  Affine cotangent;  // It has either the scale and shift, or the activation.
  const char* saved;
  char* kept_cotangent;
  Partials bias_gradient;

  const char* gated_input;
  Partials gate_sums;
};

}  // namespace jaxconv::cuda::rolling
