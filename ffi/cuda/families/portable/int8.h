#pragma once

#include "cuda/common/quantised.h"
#include "cuda/families/portable/gemm.h"

namespace jaxconv::cuda {

struct Int8GemmArguments : GemmArguments {
  QuantisedSteps quantised;
  bool is_transposed;
};

}  // namespace jaxconv::cuda
