// Sums over pixels, for each channel. Each box of pixels leaves its own in a slot, and the slots
// are added up in their order, so the bits do not depend on which thread took which box.
#pragma once

#include <vector>

#include "core/problem.h"

namespace jaxconv::cpu {

struct Pool;

// The rows of a slot, each with a float for each channel. Plain sums have only the first two.
enum SumsRow {
  kFirstSum,   // Of the values; in statistics, of their distances from the centre.
  kSecondSum,  // Of their products with the input; in statistics, of the squares of the distances.
  kCentre,
  kCount,
};

struct SumsLayout {
  int64_t rows = 0;  // Zero if the call has no such sums.
  int64_t channels = 0;
  int64_t places = 0;  // Boxes that cover one image.
  int64_t images = 1;  // That share a slot.
  int64_t image_blocks = 0;
  bool per_image = false;

  int64_t floats() const { return image_blocks * places * rows * channels; }
};

// The slots, in the workspace if it has room and otherwise on the heap.
class PartialSums {
 public:
  // Takes its room from the front of the workspace.
  PartialSums(const SumsLayout& layout, Buffers& buffers);

  const SumsLayout& layout() const { return layout_; }
  float* slot(int64_t image_block, int64_t place) const {
    return data_ + (image_block * layout_.places + place) * layout_.rows * layout_.channels;
  }

  // Each writes results of the call. `second` is null if the slots have one row.
  void add_up(void* first, void* second, const Pool& pool) const;
  void merge_statistics(void* mean, void* variance, const Pool& pool) const;

 private:
  void for_each_total(const Pool& pool, auto body) const;

  SumsLayout layout_;
  std::vector<float> heap_;
  float* data_;
};

// What the tasks of a call sum.
struct CallSums {
  PartialSums of_cotangent;  // The bias gradient.
  PartialSums of_result;     // Statistics, or the sums of a gate.

  // Adds them up into the call's results.
  void write(const Buffers& buffers, const Pool& pool) const;
};

// How many floats a workspace holds. One that is not aligned for them holds none.
int64_t workspace_floats(const Buffers& buffers);

}  // namespace jaxconv::cpu
