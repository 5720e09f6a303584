// A patch: the pixels of an operand that a box of outputs reads. It is either read where it lies
// or staged, which is to copy it into a thread's buffer, through the operand's steps and margins.
#pragma once

#include <span>

#include "cpu/operand.h"
#include "cpu/parts.h"

namespace jaxconv::cpu {

// Numbers some positions of an axis, in order. A staged patch leaves out the gaps of a large
// dilation or stride, which then shrinks. With two outputs, three taps and a dilation of 9:
//
//   position  0 1 | 9 10 | 18 19
//   slot      0 1 | 2  3 |  4  5      The dilation is now 2.
struct PatchAxis {
  int64_t first;             // The position in slot zero.
  int64_t run, jump;         // Each `run` slots, the position has moved on by `jump`.
  int64_t stride, dilation;  // In slots.
  int64_t lead;              // The slot that the first tap of the first output reads.
  Range slots;               // Those that are not zero padding.

  static PatchAxis staged(const Axis& axis, Range outputs);
  static PatchAxis in_place(const Axis& axis, Range outputs, Range positions);

  int64_t position(int64_t slot) const { return first + slot / run * jump + slot % run; }
  Range slots_of(Range positions) const;
};

// The most pixels that are staged for so many outputs of each image.
double staged_pixels(const Axes& axes, const Point& outputs);

// Neighbouring pixels of one image, from the operand or its state, to a thread's buffer.
struct Copy {
  int64_t image, from, to, pixels;
  bool from_state;
};

class Patch {
 public:
  Patch();
  ~Patch();

  void read_in_place(const Operand& operand, const Phase& phase, const Box& box);
  // In the buffer, pixels are `pitch` elements apart, from `origin` on.
  void stage(const Operand& operand, const Phase& phase, const Box& box, int64_t pitch,
             int64_t origin = 0);

  // The second if the operand needs it, and else the first.
  void locate(const Operand& operand, const Phase& phase, const Box& box, int64_t pitch,
              int64_t origin = 0);

  // The convolution of a part of the box, whose outputs and images count from its corner.
  Phase phase_of(const Part& part) const;

  // Of a pointwise phase: where the pixels of the box are.
  Strides strides_from_corner() const { return phase_of({box_, box_.pixels}).source; }

  bool is_staged() const { return pitch_ > 0; }
  int64_t pitch() const { return pitch_; }
  int64_t end() const { return phase_.source.at({}, box_.images.size()); }  // In the buffer.
  std::span<const Copy> copies() const { return copies_; }

 private:
  // Neighbouring slots that hold neighbouring positions of the operand, or of its state.
  struct Stretch {
    int64_t slot, position, count;
    bool in_state;
  };

  void list_stretches(const Operand& operand, int axis);
  void list_copies(const Operand& operand);

  Phase phase_;  // Its source is the patch.
  Box box_;
  int64_t pitch_ = 0;
  std::array<PatchAxis, kMaxRank> axes_;
  std::array<std::vector<Stretch>, kMaxRank> stretches_;
  std::vector<Copy> copies_;
};

// The patches of a box, for kernels that have too little arithmetic to hide a copy. Where the
// source has margins and no steps, only the pixels at the edge are staged.
class PatchWalker {
 public:
  PatchWalker(const Problem& problem, const Operands& operands, const Buffers& buffers);
  ~PatchWalker();

  void start(const Phase& phase, const Box& box, int64_t channels);
  // Moves on to the next part. False after the last.
  bool next();

  const Part& part() const { return parts_[next_ - 1]; }
  const Patch& patch() const { return patch_; }

 private:
  const Operand& source_;
  const Segments segments_;
  Phase phase_;
  int64_t channels_ = 0;
  Parts parts_, edges_;
  size_t in_place_ = 0, next_ = 0;  // The parts that are read in place come first.
  Patch patch_;
};

}  // namespace jaxconv::cpu
