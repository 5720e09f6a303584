// Forward and backward-data are the same gather. On one axis, position i of a phase is
//
//   result[phase + i * phases] = sum over t < taps of
//       source[i * step + origin + t * spacing] * w[first_tap + t * tap_step]
//
// Forward has one phase. Backward-data has one for each remainder of the stride, made of just the
// taps that reach those positions, so no inserted zero is ever multiplied.
#pragma once

#include "core/types.h"

namespace jaxconv::cuda {

struct Phase {
  int64_t origin;
  int64_t taps;  // May be zero; the phase's results are then zero.
  int64_t first_tap;
};

struct PhasedAxis {
  int64_t source_size, result_size;
  int64_t phases;
  int64_t positions;  // Of phase 0. The last position of a later phase may lie past the result.
  int64_t step, spacing, tap_step;

  // `axis` is an Axis of problem.h.
  constexpr PhasedAxis(Operation operation, const auto& axis)
      : backward_(operation == Operation::kBackwardData),
        kernel_(axis.kernel),
        dilation_(axis.dilation),
        padding_(axis.padding_low) {
    int64_t common = axis.stride;
    for (int64_t other = axis.dilation; other != 0;) {
      const int64_t rest = common % other;
      common = other, other = rest;
    }
    source_size = backward_ ? axis.output : axis.input;
    result_size = backward_ ? axis.input : axis.output;
    phases = backward_ ? axis.stride : 1;
    positions = ceil_div(result_size, phases);
    step = backward_ ? 1 : axis.stride;
    spacing = backward_ ? axis.dilation / common : axis.dilation;
    tap_step = backward_ ? -axis.stride / common : 1;
  }

  JAXCONV_HOST_DEVICE constexpr Phase phase(int64_t index) const {
    if (!backward_) return {-padding_, kernel_, 0};
    // Later taps read earlier positions, so walking the source forwards starts at the last tap.
    for (int64_t tap = kernel_ - 1; tap >= 0 && tap >= kernel_ + tap_step; --tap) {
      const int64_t reach = index + padding_ - tap * dilation_;
      if (reach % phases == 0) return {reach / phases, tap / -tap_step + 1, tap};
    }
    return {0, 0, 0};
  }

 private:
  bool backward_;
  int64_t kernel_, dilation_, padding_;
};

}  // namespace jaxconv::cuda
