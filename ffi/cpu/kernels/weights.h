// The direct macrokernel's right operand: one chunk of w, as panels of output channels.
#pragma once

#include "cpu/kernels/microkernels.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/stack.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// The lines of the next chunk, which the microkernels fetch while they multiply this one.
class NextWeights {
 public:
  NextWeights(const Plan& plan, const void* w)
      : w_{w, plan.problem.rhs_dtype, plan.problem.w_elements()}, channels_(plan.problem) {}

  void clear() { left_ = {}; }

  void select(const Phase& phase, const Chunk& chunk, int64_t group, Range outputs) {
    list_taps(phase, chunk, taps_);
    if (taps_.empty()) return clear();
    const int64_t first = taps_[0] + channels_.weight(group, chunk.inputs.begin, outputs.begin);
    start_ = reinterpret_cast<uintptr_t>(w_.data) + first * size_of(w_.dtype);
    const Point shape{chunk.taps.size(), chunk.inputs.size(), outputs.size()};
    if (shape != shape_) list_lines(shape_ = shape);
    left_ = lines_.all();
  }

  // One of so many equal shares.
  void add_share(int64_t shares, Lines& to) {
    if (left_.next == left_.end) return;
    const int64_t count =
        std::min<int64_t>(ceil_div(lines_.size(), shares), left_.end - left_.next);
    to.add({left_.next, left_.next + count}, start_);
    left_.next += count;
  }

 private:
  // Counted from the chunk's start, so they serve every chunk of this shape.
  void list_lines(const Point& shape) {
    const auto [taps, inputs, outputs] = shape;
    const bool by_input = channels_.output_step == 1;
    lines_.clear();
    for (int64_t tap : taps_) {
      lines_.add_rows(nullptr, w_.dtype, Range{0, by_input ? outputs : inputs} + (tap - taps_[0]),
                      by_input ? inputs : outputs,
                      by_input ? channels_.input_step : channels_.output_step);
    }
  }

  const Source w_;
  const Channels channels_;
  Offsets taps_;
  Point shape_{};
  Lines lines_;
  Queue left_;
  uintptr_t start_ = 0;
};

class WeightPanels {
 public:
  WeightPanels(const Plan& plan, const void* w)
      : w_{w, plan.problem.rhs_dtype, plan.problem.w_elements()},
        channels_(plan.problem),
        forward_(plan.problem.operation == Operation::kForward),
        terms_per_lane_(plan.terms_per_lane()),
        pairs_(plan.pairs),
        by_amx_(plan.by_amx()),
        dot_(plan.kernel.lanes == Lanes::kSum),
        packs_(plan.kernel.packs),
        width_(dot_ ? 1 : kPanelWidth),
        pitch_(spread_pitch(
            round_up(plan.block.taps[2] * plan.block.inputs, by_amx_ ? kStackTerms : 1) * width_ +
            kLanes)),
        data_(packs_ ? scratch(Buffer::kPacked, ceil_div(plan.block.outputs, width_) * pitch_)
                     : nullptr),
        panels_{data_, pitch_} {}

  // `outputs` counts within the group.
  void select(const Phase& phase, const Chunk& chunk, int64_t group, Range outputs) {
    if (chunk.taps.empty()) return;
    list_taps(phase, chunk, taps_);
    for (int64_t& tap : taps_) tap += channels_.weight(group, 0, outputs.begin);
    if (!packs_) {
      const int64_t first = taps_[0] + chunk.inputs.begin * channels_.input_step;
      panels_ = {static_cast<const float*>(w_.data) + first,
                 dot_ ? channels_.output_step : kPanelWidth, channels_.input_step};
    } else if (forward_) {
      pack_forward(chunk.inputs, outputs.size());
    } else {
      pack_backward(chunk.inputs, outputs.size());
    }
    if (by_amx_) zero_spare_terms(data_, pitch_, depth(chunk), outputs.size());
  }

  // The rows of a chunk's panels.
  int64_t depth(const Chunk& chunk) const {
    return ceil_div(chunk.taps.size() * chunk.inputs.size() * terms_per_lane_, pairs_ ? 2 : 1);
  }

  const Panels& panels() const { return panels_; }

 private:
  // A row of w holds the outputs of one term of the sum.
  void pack_forward(Range inputs, int64_t outputs) {
    rows_.clear(), partners_.clear();
    for (int64_t tap : taps_) {
      for (int64_t i = inputs.begin * terms_per_lane_; i < inputs.end * terms_per_lane_; ++i) {
        const bool is_second = pairs_ && partners_.size() < rows_.size();
        (is_second ? partners_ : rows_).push_back(tap + i * channels_.input_step);
      }
    }
    if (pairs_) partners_.resize(rows_.size(), -1);
    const Rows rows{w_, rows_, 0, partners_};
    if (dot_) return pack_transposed(rows, outputs, data_, pitch_);
    pack_panels<kPanelWidth>(rows, outputs, data_, pitch_);
  }

  // A row of w holds one tap's terms for one output, so pairs are already side by side.
  void pack_backward(Range inputs, int64_t outputs) {
    const Source w = terms_per_lane_ == 2 ? w_.as_pairs() : w_;
    for (int64_t first = 0; first < outputs; first += width_) {
      rows_.clear();
      for (int64_t output = first; output < std::min(first + width_, outputs); ++output) {
        rows_.push_back(output * channels_.output_step / terms_per_lane_);
      }
      float* to = data_ + first / width_ * pitch_;
      for (int64_t tap : taps_) {
        const int64_t column = tap / terms_per_lane_ + inputs.begin;
        if (dot_) {
          const Step terms{column, 0, int32_t(inputs.size())};
          pack_steps(w, rows_[0], {&terms, 1}, to);
        } else {
          pack_transposed({w, rows_, column}, inputs.size(), to, kPanelWidth);
        }
        to += inputs.size() * width_;
      }
    }
  }

  const Source w_;
  const Channels channels_;
  const bool forward_;
  const int terms_per_lane_;
  const bool pairs_, by_amx_, dot_, packs_;
  const int width_;  // Of a panel.
  const int64_t pitch_;
  float* const data_;
  Panels panels_;
  Offsets taps_, rows_, partners_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
