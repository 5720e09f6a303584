#pragma once

#include "cuda/common/quantised.h"
#include "cuda/families/hopper/arguments.h"

namespace jaxconv::cuda::hopper {

inline constexpr int kQuantisedRuns = 4;  // That a consumer's thread finishes at a time.

struct QuantisedArguments : ConvolveArguments {
  Destination destination;
  QuantisedSteps quantised;
};

}  // namespace jaxconv::cuda::hopper
