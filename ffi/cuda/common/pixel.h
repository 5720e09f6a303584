#pragma once

#include "core/types.h"

namespace jaxconv::cuda {

// A place in a batch of images.
struct Pixel {
  int image;
  int position[kMaxRank];  // Depth, height, width.

  constexpr Pixel moved_by(const int (&offset)[kMaxRank]) const {
    return {image, {position[0] + offset[0], position[1] + offset[1], position[2] + offset[2]}};
  }

  constexpr Pixel transposed() const { return {image, {position[0], position[2], position[1]}}; }
};

}  // namespace jaxconv::cuda
