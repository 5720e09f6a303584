// Turns float32 sums into the result: round(activation(sum + bias + residual)).
#pragma once

#include "cpu/kernels/elements.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Within two units in the last place; infinite above 88, and never zero.
JAXCONV_INLINE Vector exponential(Vector x) {
  const Vector clamped = x < -87.0f ? splat(-87) : x;
  // x = n ln 2 + r. Adding kRounder leaves n in the low bits.
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Vector rounded = clamped * 1.44269504f + kRounder;
  const Vector n = rounded - kRounder;
  const Vector r = clamped - n * kLn2High - n * kLn2Low;
  Vector series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + term;
  }
  return x > 88.0f ? splat(INFINITY) : Vector(Bits(series) + (Bits(rounded) << 23));
}

template <Activation kActivation>
JAXCONV_INLINE Vector activate(Vector x) {
  if constexpr (kActivation == Activation::kRelu) return x < 0.0f ? Vector{} : x;  // Passes NaN.
  if constexpr (kActivation == Activation::kSilu) return x / (1.0f + exponential(-x));
  if constexpr (kActivation == Activation::kGelu) {
    // (1 + tanh u) / 2 is the logistic function of 2u.
    constexpr float kTwiceRootOfTwoOverPi = 1.59576912f;
    return x / (1.0f + exponential(-kTwiceRootOfTwoOverPi * x * (1.0f + 0.044715f * x * x)));
  }
  return x;
}

class Epilogue {
 public:
  Epilogue(const Plan& plan, const Buffers& buffers)
      : result_(buffers.result),
        residual_{buffers.residual, plan.problem.result_dtype, plan.problem.result_elements()},
        bias_source_{buffers.bias, plan.problem.bias.value_or(Dtype::kFloat32), plan.bias_channels},
        activation_(plan.problem.activation),
        bias_(scratch(Buffer::kBias, plan.block.outputs)) {}

  // The channels of the result that the next sums belong to.
  void select(Range channels) {
    if (channels == channels_) return;
    channels_ = channels;
    if (!bias_source_.data) return;
    with_type(bias_source_.dtype, [&]<class T>() {
      for (int64_t i = 0; i < channels.size();) {
        const int64_t first = (channels.begin + i) % bias_source_.size;
        store(bias_ + i, bias_source_.read<T>(first));
        i += std::min<int64_t>(kLanes, bias_source_.size - first);
      }
    });
  }

  // Each row of sums holds the selected channels of one pixel.
  void write_pixels(Sums sums, std::span<const int64_t> pixels) const {
    specialise([&]<class T, Activation kActivation>() {
      const Epilogue self = *this;  // A copy that stores cannot alias.
      const int64_t count = channels_.size();
      const float* row = sums.data;
      for (int64_t pixel : pixels) {
        const int64_t first = pixel + self.channels_.begin;
        for (int64_t i = 0; i < count; i += kLanes) {
          Vector value = load(row + i);
          if (self.bias_source_.data) value += load(self.bias_ + i);
          self.write<T, kActivation>(value, first + i, count - i, 1);
        }
        row += sums.pitch;
      }
    });
  }

  // The sums are one channel of `count` pixels, which lie `stride` elements apart.
  void write_channel(const float* sums, int64_t channel, int64_t first_pixel, int64_t count,
                     int64_t stride) const {
    specialise([&]<class T, Activation kActivation>() {
      const Epilogue self = *this;
      const Vector bias = bias_source_.data ? splat(bias_[channel - channels_.begin]) : Vector{};
      for (int64_t i = 0; i < count; i += kLanes) {
        self.write<T, kActivation>(load(sums + i) + bias, first_pixel + i * stride + channel,
                                   count - i, stride);
      }
    });
  }

  // Starts to fetch what write_pixels will touch.
  void prefetch(std::span<const int64_t> pixels) const {
    const int size = size_of(residual_.dtype);
    for (int64_t pixel : pixels) {
      const int64_t end = (pixel + channels_.end) * size;
      for (int64_t byte = (pixel + channels_.begin) * size; byte < end; byte += 64) {
        __builtin_prefetch(static_cast<const char*>(result_) + byte, 1);
        if (residual_.data) __builtin_prefetch(static_cast<const char*>(residual_.data) + byte);
      }
    }
  }

 private:
  void specialise(auto&& body) const {
    with_type(residual_.dtype, [&]<class T>() {
      with_constant<int(Activation::kGelu) + 1>(int(activation_) + 1, [&]<int kNumber>() {
        body.template operator()<T, Activation(kNumber - 1)>();
      });
    });
  }

  // Writes a vector, or the `left` lanes of it that exist.
  template <class T, Activation kActivation>
  [[gnu::always_inline]] void write(Vector value, int64_t offset, int64_t left,
                                    int64_t stride) const {
    const int count = std::min<int64_t>(left, kLanes);
    if (residual_.data) {
      value +=
          stride == 1 ? residual_.read<T>(offset) : residual_.read_some<T>(offset, count, stride);
    }
    value = activate<kActivation>(value);
    T* to = static_cast<T*>(result_) + offset;
    if (left >= kLanes && stride == 1) [[likely]] {
      store(to, value);
    } else {
      store_some(to, value, count, stride);
    }
  }

  void* result_;
  Source residual_;  // Has the type and size of the result, even if its data is null.
  Source bias_source_;
  Activation activation_;
  float* bias_;  // Of the selected channels.
  Range channels_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
