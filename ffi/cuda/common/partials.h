// Sums over pixels, such as statistics or a bias gradient. A kernel leaves what each of its workers
// has seen in the workspace, and a second launch merges those parts in a fixed order.
#pragma once

#include "core/types.h"

namespace jaxconv::cuda {

// float32[images, parts, values, channels], all of which must be written. The values are one or two
// sums, or else the fields of Moments. Results for the whole batch count as one image.
struct Partials {
  static constexpr int kMoments = 3;

  float* data;  // Null if the call has no such results.
  int images, parts, values, channels;

  constexpr float* at(int image, int part, int value) const {
    return data + ((int64_t(image) * parts + part) * values + value) * channels;
  }
  constexpr int64_t bytes() const {
    return int64_t{sizeof(float)} * images * parts * values * channels;
  }
};

struct MergeArguments {
  static constexpr int kThreads = 512;

  Partials partials;
  float* results[2];  // [images, channels] each: the sums, or the mean and the variance.
  int width;          // Channels of a block, whose other threads share the parts. A power of two.
};

}  // namespace jaxconv::cuda
