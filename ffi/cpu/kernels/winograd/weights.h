// One chunk of w as points. Each panel of outputs holds a matrix for each point, one after another.
#pragma once

#include "cpu/kernels/pack.h"
#include "cpu/kernels/winograd/transforms.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class WeightPoints {
 public:
  WeightPoints(const Plan& plan, const void* w)
      : w_{w, plan.problem.rhs_dtype, plan.problem.w_elements()},
        channels_(plan.problem),
        forward_(plan.problem.operation == Operation::kForward),
        taps_(plan.block.taps[2]),
        point_pitch_(spread_pitch(plan.block.taps[0] * plan.block.inputs * kPanelWidth)),
        panel_pitch_(spread_pitch(quad_points(taps_) * point_pitch_)),
        data_(scratch(Buffer::kPacked, ceil_div(plan.block.outputs, kPanelWidth) * panel_pitch_)) {}

  // The chunk's taps are those in depth. `outputs` counts within the group.
  void pack(const Phase& phase, const Chunk& chunk, int64_t group, Range outputs) {
    Points to{data_, point_pitch_};
    for (int64_t d = chunk.taps.begin; d < chunk.taps.end; ++d) {
      const int64_t first =
          phase.weights.at({d, 0, 0}) + channels_.weight(group, chunk.inputs.begin, outputs.begin);
      if (forward_) {
        transform_rows({w_, first, phase.weights.step}, channels_.input_step, chunk.inputs.size(),
                       outputs.size(), to);
      } else {
        transform_columns({w_, first, phase.weights.step}, chunk.inputs.size(), outputs.size(), to);
      }
      to = to + chunk.inputs.size() * kPanelWidth;
    }
  }

  Panels panels(int point) const { return {data_ + point * point_pitch_, panel_pitch_}; }

 private:
  // A row of w holds the outputs of one input.
  void transform_rows(Place taps, int64_t row_step, int64_t inputs, int64_t outputs,
                      Points to) const {
    const auto transform =
        taps_ == 3 ? to_points<TapsToPoints, 3, 4> : to_points<TapsToPoints, 2, 3>;
    for (int64_t input = 0; input < inputs; ++input, taps.first += row_step) {
      transform(taps, nullptr, outputs, to + input * kPanelWidth, panel_pitch_);
    }
  }

  // A row of w holds the inputs of one output, so squares of it are transposed first.
  void transform_columns(const Place& taps, int64_t inputs, int64_t outputs, Points to) {
    constexpr int64_t kSquare = kLanes * kLanes;
    alignas(kCacheLine) float squares[3 * 3 * kSquare];
    const Point step{0, taps_ * kSquare, kSquare};
    const Place transposed{{squares, Dtype::kFloat32, std::ssize(squares)}, 0, step};
    for (size_t output = 0; output < size_t(outputs); output += kLanes) {
      offsets_.resize(std::min<int64_t>(outputs - output, kLanes));
      for (size_t i = 0; i < offsets_.size(); ++i)
        offsets_[i] = (output + i) * channels_.output_step;
      const Points column = to + (output / kPanelWidth * panel_pitch_ + output % kPanelWidth);
      for (int64_t input = 0; input < inputs; input += kLanes) {
        const int64_t count = std::min<int64_t>(inputs - input, kLanes);
        for (int tap = 0; tap < taps_ * taps_; ++tap) {
          const int64_t first =
              taps.first + tap / taps_ * taps.step[1] + tap % taps_ * taps.step[2];
          pack_transposed({w_, offsets_, first + input}, count, squares + tap * kSquare, kLanes);
        }
        transform_rows(transposed, kLanes, count, kLanes, column + input * kPanelWidth);
      }
    }
  }

  const Source w_;
  const Channels channels_;
  const bool forward_;
  const int taps_;  // Along the height, and along the width.
  const int64_t point_pitch_, panel_pitch_;
  float* const data_;
  Offsets offsets_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
