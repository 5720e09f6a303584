// The epilogue of an input's gradient, which takes the sums back through the layer's prologue.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/elements.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Gate {
 public:
  Gate(const Problem& problem, const Buffers& buffers)
      : buffers_(buffers),
        dtype_(problem.result_dtype),
        activation_(problem.fusion.prologue.activation),
        image_step_(problem.fusion.per_image[kInputScale] ? problem.result_channels() : 0) {}

  // Each row of sums holds some columns of one pixel of the image. They count from `channel`.
  [[gnu::noinline]] void write(Sums sums, int64_t image, std::span<const int64_t> pixels,
                               int64_t channel, Range columns, ChannelSums& totals) const {
    with_type(dtype_, [&]<class T>() {
      with_activation(activation_, [&](auto activate) {
        write<T>(sums, image, pixels, channel, columns, totals, activate);
      });
    });
  }

 private:
  template <class T>
  [[gnu::always_inline]] void write(Sums sums, int64_t image, std::span<const int64_t> pixels,
                                    int64_t channel, Range columns, ChannelSums& totals,
                                    auto activate) const {
    const auto fused = [&](Fused tensor) { return static_cast<T*>(buffers_.fused[tensor]); };
    const T *const input = fused(kInput), *const input_residual = fused(kInputResidual);
    const T* const residual = fused(kResidual);
    T *const result = static_cast<T*>(buffers_.result), *const kept = fused(kResidualGradient);
    const auto* const scales = static_cast<const float*>(buffers_.fused[kInputScale]);
    const auto* const shifts = static_cast<const float*>(buffers_.fused[kInputShift]);

    for (int64_t i = columns.begin; i < columns.end; i += kLanes) {
      const SomeLanes lanes(columns.end - i);
      const int64_t column = channel + i, of_image = image * image_step_ + column;
      const Vector scale = scales ? lanes.load(scales + of_image) : splat(1);
      const Vector shift = scales ? lanes.load(shifts + of_image) : Vector{};
      const float* row = sums.data + (i - columns.begin);
      Vector shift_gradient{}, scale_gradient{};
      for (int64_t pixel : pixels) {
        const int64_t at = pixel + column;
        const Vector x = lanes.load(input + at);
        Vector u = multiply_add(x, scale, shift), du = load(row);
        if (input_residual) u += lanes.load(input_residual + at);
        if (residual) du += lanes.load(residual + at);
        du = activate.back(du, u);
        if (kept) lanes.store(kept + at, du);
        lanes.store(result + at, du * scale);
        shift_gradient += du;
        scale_gradient = multiply_add(du, x, scale_gradient);
        row += sums.pitch;
      }
      if (!totals) continue;
      add_to(totals.row(image, kFirstSum) + i, lanes.keep(shift_gradient));
      add_to(totals.row(image, kSecondSum) + i, lanes.keep(scale_gradient));
    }
  }

  const Buffers& buffers_;
  const Dtype dtype_;
  const Nonlinearity activation_;
  const int64_t image_step_;  // In the scale and the shift.
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
