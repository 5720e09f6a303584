// Cuts a box of outputs into parts, each of which is a plain convolution with zero padding.
#pragma once

#include "cpu/operand.h"

namespace jaxconv::cpu {

struct Part {
  Box box;
  Ranges sources{kAll, kAll, kAll};  // The positions that it may read. All others count as padding.
};

using Parts = std::vector<Part>;

class Segments {
 public:
  Segments(const Problem& problem, const Operands& operands, const Buffers& buffers);

  // One part for each segment of each image. Without segments, the box is the only one.
  void cut(const Box& box, Parts& parts) const;

 private:
  const float* numbers_;
  int axis_;
  int64_t length_;
  int64_t source_frames_, output_frames_;  // Of the state, on the side that has it.
};

// Cuts off the outputs whose windows reach a margin, and adds them to `edges`. What is left may be
// empty.
Part peel(Part part, const Operand& source, const Axes& axes, Parts& edges);

}  // namespace jaxconv::cpu
