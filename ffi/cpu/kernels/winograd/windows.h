// The windows of quads in a source, as points.
#pragma once

#include "cpu/kernels/winograd/transforms.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Windows {
 public:
  explicit Windows(const Plan& plan)
      : taps_(plan.block.taps[2]), zeros_(std::max(plan.block.inputs, plan.block.outputs)) {}

  // Valid for all the parts of a patch, since they have the same strides.
  void select(const Loaded& loaded, const Phase& phase, Range channels) {
    source_ = loaded.source;
    channels_ = channels + -loaded.first_channel;
    step_ = phase.source.step;
    step_[0] *= phase.axes[0].dilation;
    const int side = quad_window(taps_);
    unseen_.clear();
    for (int h = 0; h < side; ++h) {
      const int64_t first = h * step_[1] + (side - kQuadSide) * step_[2];
      unseen_.add_rows(source_.data, source_.dtype, channels_ + first, kQuadSide, step_[2]);
    }
  }

  // Under one tap in depth. It writes up to a vector past the channels.
  void transform(const Quad& quad, int64_t tap, Points to) const {
    const bool is_inside = quad.depth_taps.begin <= tap && tap < quad.depth_taps.end;
    const Place window{source_, quad.source + tap * step_[0] + channels_.begin, step_,
                       is_inside ? quad.positions : 0u};
    if (taps_ == 3) return to_points<WindowToPoints, 4, 4>(window, zeros(), channels_.size(), to);
    to_points<WindowToPoints, 3, 3>(window, zeros(), channels_.size(), to);
  }

  // What that will read, and has not read for the quad before. It need not exist.
  void list_lines(const Quad& quad, int64_t tap, Lines& lines) const {
    lines.add(unseen_.all(), (quad.source + tap * step_[0]) * size_of(source_.dtype));
  }

  // A row of them, of any type.
  const void* zeros() const { return zeros_.data(); }

 private:
  const int taps_;
  const std::vector<float> zeros_;
  Source source_{};
  Range channels_;
  Point step_{};
  Lines unseen_;  // Of a quad at the start of the source.
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
