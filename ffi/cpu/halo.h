// A halo tile: the part of the source that a block of outputs reads through a block of taps,
// padding included.
#pragma once

#include "cpu/operand.h"
#include "cpu/tile.h"

namespace jaxconv::cpu {

struct Chain {
  int length;
  std::array<int64_t, kMaxChain> taps;
};

// Orders the positions along one axis so that, whatever the stride and the dilation, output i
// finds the input of a tap in slot(tap) + i. With stride 2, three taps and four outputs:
//
//   position  0 2 4 6 8 | 1 3 5 7 9      tap 0 starts in slot 0, tap 2 in 1, tap 1 in 5
//
// Taps share a segment where their inputs overlap, and the gaps that a large dilation leaves are
// cut out, so the size is at most about outputs * taps.
class HaloAxis {
 public:
  HaloAxis() = default;
  HaloAxis(const Axis& axis, int64_t outputs, int64_t taps);

  int64_t size() const { return segments_ * segment_size_; }
  int64_t slot(int64_t tap) const { return tap % period_ * segment_size_ + tap / period_ * shift_; }

  // Each slot's position times `step`, or kOutside. The axis has the same stride and dilation.
  void list(const Axis& axis, PadMode mode, int64_t step, Streaks& streaks) const;

  // Links the taps whose slots are `distance` apart. Shorter chains come first.
  std::vector<Chain> chains(int64_t taps, int64_t distance) const;

  // Stays negative when offsets along the other axes are added.
  static constexpr int64_t kOutside = -(int64_t{1} << 60);

 private:
  int64_t period_;  // Taps this far apart share a segment,
  int64_t shift_;   // in which they start this many slots apart.
  int64_t segments_, segment_size_;
  int64_t unbroken_;  // So many slots in a row are one stride apart.
};

class Halo {
 public:
  void shape(const Axes& axes, const Point& outputs, const Point& taps, int64_t images = 1);

  int64_t size() const { return slots_.image_step; }
  // Output `pixel` finds the input of `tap` in slot tap_slot(tap) + pixel_slot(pixel).
  int64_t pixel_slot(const Point& pixel) const { return slots_.at(pixel); }
  int64_t tap_slot(const Point& tap) const {
    return slots_.at({axes_[0].slot(tap[0]), axes_[1].slot(tap[1]), axes_[2].slot(tap[2])});
  }

  const HaloAxis& row() const { return axes_[2]; }

  // Where each slot lies in the source, for the first outputs, taps and images of a phase. The
  // images are innermost.
  void list(const Phase& phase, Offsets& offsets, const PadModes& modes = {});
  void list(const Phase& phase, Streaks& streaks, const PadModes& modes = {});  // For one image.

 private:
  void list_along(int axis, const Phase& phase, const PadModes& modes);

  std::array<HaloAxis, kMaxRank> axes_;
  Strides slots_;
  std::array<Offsets, kMaxRank> along_;
  Streaks streaks_;  // Along one axis.
};

}  // namespace jaxconv::cpu
