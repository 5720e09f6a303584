// The im2col matrix, which is never stored: a row for each pixel, a column for each tap and
// channel.
//
// Coordinates wrap around in 32 bits. A Problem's lie between -2^31 and 2^32, so none that is
// outside the tensor wraps into it, whatever the padding.
#pragma once

#include "cuda/families/portable/boundary.cuh"
#include "cuda/families/portable/gemm.h"

namespace jaxconv::cuda {

// A place in the gathered tensor, or a step from one to another.
struct alignas(16) IndexedPixel {
  uint32_t coordinate[kMaxRank];
  uint32_t index;
};

inline constexpr int kNoRow = -1;

struct Column {
  IndexedPixel shift;
  int tap;  // In the filter.
  int channel;
  bool present;
};

template <Operation kOperation>
class Im2col {
  static constexpr bool kPhased = kOperation == Operation::kBackwardData;

 public:
  __device__ Im2col(const GemmArguments& a, const int (&phase)[kMaxRank]) : a_(a) {
    columns_ = a.gathered_channels.value;
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      const GemmAxis& axis = a.axes[i];
      const Phase taps = kPhased && phase[i] ? axis.phased.phase(phase[i]) : axis.first_phase;
      origin_[i] = taps.origin;
      taps_[i] = !kPhased || taps.taps == axis.most_taps.value ? axis.most_taps : axis.fewer_taps;
      first_tap_ = first_tap_ * axis.kernel + int(taps.first_tap);
      columns_ *= int(taps.taps);
    }
  }

  __device__ int columns() const { return columns_; }

  // Where the window of a row starts.
  __device__ IndexedPixel pixel(int row) const {
    IndexedPixel pixel;
    int position[kMaxRank];
    const int image = split_row(row, position);
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      pixel.coordinate[i] = position[i] * uint32_t(a_.axes[i].phased.step) + origin_[i];
    }
    return indexed(pixel, image);
  }

  __device__ Column column(int number) const {
    auto [rest, channel] = a_.gathered_channels.divmod(number);
    Column column{.tap = first_tap_, .channel = channel, .present = number < columns_};
    int tap_stride = 1;
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) {
      const auto [outer, tap] = i ? taps_[i].divmod(rest) : FastDivisor::Result{0, rest};
      column.shift.coordinate[i] = tap * uint32_t(a_.axes[i].phased.spacing);
      column.tap += tap * uint32_t(a_.axes[i].phased.tap_step) * tap_stride;
      tap_stride *= a_.axes[i].kernel;
      rest = outer;
    }
    column.shift = indexed(column.shift, 0);
    return column;
  }

  __device__ bool inside(const IndexedPixel& pixel, const Column& column) const {
    bool inside = column.present;
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      inside &= pixel.coordinate[i] + column.shift.coordinate[i] < source_size(i);
    }
    return inside;
  }

  // With a boundary, in place of `inside`: the entry of a row that exists, from `pixel_of_row`.
  __device__ Location locate(const Pixel& row, const Column& column) const {
    const GemmBoundary& boundary = a_.boundary;
    Pixel source{row.image};
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      source.position[i] = row.position[i] * uint32_t(a_.axes[i].phased.step) + origin_[i] +
                           column.shift.coordinate[i];
    }
    Location location(a_.gathered, boundary.gathered, source);
    location.exists &= column.present & (location.is_margin | !boundary.only_margins);
    if (boundary.segments && location.exists) {
      location.exists = share_a_segment(boundary, row, source);
    }
    return location;
  }

  // The pixel of the result that a row of this phase makes, if any.
  __device__ int result_pixel(int row, const int (&phase)[kMaxRank]) const {
    if (row >= a_.pixels) return kNoRow;
    if (!kPhased && !a_.boundary.is_present) return row;
    Pixel place;
    if (a_.boundary.is_present) {
      place = pixel_of_row(a_.boundary, row);
    } else {
      place.image = split_row(row, place.position);
    }
    auto [pixel, position] = place;
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      const PhasedAxis& phased = a_.axes[i].phased;
      const uint32_t coordinate = phase[i] + position[i] * uint32_t(phased.phases);
      if (coordinate >= uint32_t(phased.result_size)) return kNoRow;
      pixel = pixel * int(phased.result_size) + coordinate;
    }
    return pixel;
  }

 private:
  __device__ uint32_t source_size(int axis) const { return a_.axes[axis].phased.source_size; }

  // Returns the image.
  __device__ int split_row(int row, int (&position)[kMaxRank]) const {
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) position[i] = take_digit(row, a_.axes[i].positions);
    return row;
  }

  __device__ IndexedPixel indexed(IndexedPixel pixel, uint32_t image) const {
    pixel.index = image;
#pragma unroll
    for (int i = 0; i < kMaxRank; ++i) {
      pixel.index = pixel.index * source_size(i) + pixel.coordinate[i];
    }
    return pixel;
  }

  const GemmArguments& a_;
  uint32_t origin_[kMaxRank];
  FastDivisor taps_[kMaxRank];
  int first_tap_ = 0;
  int columns_;
};

}  // namespace jaxconv::cuda
