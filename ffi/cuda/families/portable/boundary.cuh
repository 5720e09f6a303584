// Finds the pixels of a call with pad modes, a state or segments.
#pragma once

#include "cuda/common/pixel.h"
#include "cuda/common/vector.cuh"
#include "cuda/families/portable/boundary.h"

namespace jaxconv::cuda {

__device__ inline Pixel pixel_of_row(const GemmBoundary& boundary, int row) {
  const Slab& slab =
      boundary.slabs[(row >= boundary.slabs[1].first_row) + (row >= boundary.slabs[2].first_row)];
  Pixel pixel{row - slab.first_row};
#pragma unroll
  for (int i = kMaxRank - 1; i >= 0; --i) {
    const Slab::Run& run = slab.axes[i];
    const int position = run.first + take_digit(pixel.image, run.count);
    pixel.position[i] = position + (position >= run.gap_start ? run.gap : 0);
  }
  return pixel;
}

// Where the value of a pixel is kept. The pixel may lie outside its tensor.
struct Location {
  const char* row;
  bool exists = true;  // Or it is zero.
  bool is_margin = false;

  __device__ Location(const Source& source, const ExtendedTensor& tensor, const Pixel& pixel) {
    const char* data = source.data;
    uint32_t index = pixel.image;
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      const ExtendedAxis& axis = tensor.axes[i];
      uint32_t position = pixel.position[i], size = axis.size;
      if (position >= size) {
        is_margin = true;
        if (axis.repeats) {
          position = repeated(axis, position);
        } else {
          data = tensor.state, size = axis.frames, position += size;
          exists &= position < size;
        }
      }
      index = index * size + position;
    }
    row = data + uint64_t{index} * source.row_bytes;
  }

 private:
  __device__ static uint32_t repeated(const ExtendedAxis& axis, uint32_t position) {
    const bool is_before = ~position <= kMaxMargin;
    const int distance = is_before ? ~position : position - axis.size;
    const int found = abs(axis.start - axis.period.divmod(distance).remainder);
    return is_before ? axis.size - 1 - found : found;
  }
};

// For two pixels that exist. What comes before the first position is in segment zero.
__device__ inline bool share_a_segment(const GemmBoundary& boundary, const Pixel& one,
                                       const Pixel& other) {
  const int axis = boundary.first_axis;
  const float* segments =
      boundary.segments + uint64_t(one.image) * boundary.gathered.axes[axis].size;
  const auto segment_of = [&](const Pixel& pixel) {
    const auto& [depth, height, width] = pixel.position;
    const int position = axis == 0 ? depth : axis == 1 ? height : width;
    return position < 0 ? 0.f : __ldg(segments + position);
  };
  return segment_of(one) == segment_of(other);
}

}  // namespace jaxconv::cuda
