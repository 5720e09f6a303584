// What the host tells the fused kernels of their steps. core/fusion.h has the formulas.
#pragma once

#include "cuda/common/fast_divisor.h"
#include "cuda/common/partials.h"
#include "cuda/common/pixel.h"

namespace jaxconv::cuda::hopper {

// A scale and a shift for each channel.
struct Affine {
  const float *scale, *shift;  // Null if absent.
  int image_pitch;             // Zero if all images have the same.
};

// The steps on A, once it has landed: a prologue, or those of a cotangent.
struct Rework {
  bool is_needed;
  int images, sizes[kMaxRank], channels;  // Of the source.
  Affine affine;
  Nonlinearity activation;
  const void* second;  // input_residual or saved. Null if absent, as are the next two.
  void* kept;
  Partials sums;  // Of the bias gradient, with a part for each helper warp.

  // Which pixel of the source that is, or -1 if it is padding.
  constexpr int pixel_at(const Pixel& at) const {
    bool inside = at.image < images;
    uint32_t index = at.image;
    for (int i = 0; i < kMaxRank; ++i) {
      inside &= uint32_t(at.position[i]) < uint32_t(sizes[i]);
      index = index * sizes[i] + at.position[i];
    }
    return inside ? int(index) : -1;
  }
};

// Sums over the pixels of the result. Within an image, the tiles that lie `period` apart fall to
// the same warps and have the same columns, so they make one part.
struct Tally {
  Partials partials;
  FastDivisor image_tiles;  // All the tiles, if the sums are of the whole batch.
  FastDivisor period;
};

// Over the channels of each pixel.
struct Normalising {
  Affine affine;  // Its scale is null if there is no norm.
  bool centres;   // A layer norm does, and an RMS norm does not.
  float epsilon, per_channel;
};

// Of the input's gradient. Each pointer is null if absent.
struct Gate {
  const void *input, *input_residual;
  void* residual_gradient;
  Affine affine;
  Nonlinearity activation;
};

}  // namespace jaxconv::cuda::hopper
