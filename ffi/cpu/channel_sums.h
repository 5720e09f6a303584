// A task's share of the sums over pixels, on its way to the slots of partial_sums.h.
#pragma once

#include <span>

#include "cpu/geometry.h"
#include "cpu/partial_sums.h"

namespace jaxconv::cpu {

// Finds the images of pixels. Neighbours nearly always share theirs, which saves a division.
class Images {
 public:
  explicit Images(int64_t elements_of_each) : size_(elements_of_each) {}

  struct Run {
    int64_t image;
    size_t count;
  };

  // The image of the first offset, and how many in a row share it, up to `most`.
  Run first_run(std::span<const int64_t> offsets, size_t most) {
    if (!holds(offsets[0])) image_ = offsets[0] / size_;
    size_t count = 1;
    while (count < std::min(most, offsets.size()) && holds(offsets[count])) ++count;
    return {image_, count};
  }

 private:
  bool holds(int64_t offset) const { return uint64_t(offset - image_ * size_) < uint64_t(size_); }

  const int64_t size_;
  int64_t image_ = 0;
};

// So many pixels are summed in registers, down one vector of channels after another.
inline constexpr size_t kSummedPixels = 8;

class ChannelSums {
 public:
  explicit ChannelSums(const PartialSums& slots) : slots_(slots), layout_(slots.layout()) {}

  explicit operator bool() const { return layout_.rows > 0; }

  // These two enclose the work on a box. They do nothing in a call without such sums.
  void start(const Box& box, Range channels);
  void finish() const;

  // A whole vector can be read and written from any of the channels on.
  float* row(int64_t image, SumsRow row) {
    const int64_t block = layout_.per_image ? image - image_blocks_.begin : 0;
    return sums_ + (block * layout_.rows + row) * pitch_;
  }

 private:
  const PartialSums& slots_;
  const SumsLayout layout_;
  int64_t place_ = 0, pitch_ = 0;
  Range image_blocks_, channels_;
  float* sums_ = nullptr;
};

}  // namespace jaxconv::cpu
