// The blocks of pixels that a weight gradient sums over, and where x and dy have them.
#pragma once

#include "cpu/halo.h"
#include "cpu/patch.h"
#include "cpu/plan.h"

namespace jaxconv::cpu {

// Some pixels of dy, and the rows of x and dy that they multiply.
struct PixelBlock {
  struct Located {
    Patch patch;
    Offsets rows;  // None if the plan takes this operand in streaks.
    Streaks streaks;
  };

  int64_t images;
  Axes axes;  // The outputs count from the corner of the block.
  Halo halo;
  // The second of each holds the partners, if there are pairs.
  std::array<Located, 2> x, dy;
};

class PixelBlocks {
 public:
  PixelBlocks(const Plan& plan, const Buffers& buffers);
  ~PixelBlocks();

  // Starts on one split, for a task that reads so many channels of each operand.
  void start(int64_t split, const Ranges& taps, int64_t x_channels, int64_t dy_channels);

  // Null after the last. The one before it stays valid, so that a caller can look ahead.
  const PixelBlock* next();

 private:
  void locate(const Part& part, int member, PixelBlock& block) const;

  const Plan& plan_;
  const Phase whole_;
  const Boxes boxes_;
  const Segments segments_;

  Phase phase_;  // Under the task's taps.
  int64_t x_channels_ = 0, dy_channels_ = 0;
  Range boxes_left_;
  Parts parts_;  // Of the last box that was taken.
  size_t next_part_ = 0;
  std::array<PixelBlock, 2> blocks_;
  int newest_ = 0;
};

}  // namespace jaxconv::cpu
