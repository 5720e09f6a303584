#pragma once

#include "types.h"

namespace jaxconv::cuda {

// A place in a batch of images.
struct Pixel {
  int image;
  int position[kMaxRank];  // Depth, height, width.
};

}  // namespace jaxconv::cuda
