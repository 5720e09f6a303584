// Turns float32 sums into the result: round(activation(sum + bias + residual)).
#pragma once

#include "cpu/kernels/elements.h"
#include "cpu/kernels/prefetch.h"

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

// SiLU is x times the logistic function of x. GELU's (1 + tanh u) / 2 is that function of 2u.
JAXCONV_INLINE Vector smooth_activation(bool silu, Vector x) {
  constexpr float kTwiceRootOfTwoOverPi = 1.59576912f;
  const Vector gate = silu ? x : kTwiceRootOfTwoOverPi * x * (1.0f + 0.044715f * x * x);
  return x / (1.0f + exponential(-gate));
}

inline bool is_smooth(Activation activation) {
  return activation == Activation::kSilu || activation == Activation::kGelu;
}

// The other activations only raise a value to this.
inline float floor_of(Activation activation) {
  return activation == Activation::kRelu ? 0 : -INFINITY;
}

// Calls body(activate), so that its loops need not ask which activation they have.
JAXCONV_INLINE void with_activation(Activation activation, auto&& body) {
  if (is_smooth(activation)) {
    return body([=](Vector x) { return smooth_activation(activation == Activation::kSilu, x); });
  }
  body([floor = splat(floor_of(activation))](Vector x) { return at_least(x, floor); });
}

class Epilogue {
 public:
  Epilogue(const Plan& plan, const Buffers& buffers)
      : result_(buffers.result),
        residual_{buffers.fused[kResidual], plan.problem.result_dtype,
                  plan.problem.result_elements()},
        bias_source_{buffers.fused[kBias],
                     plan.problem.fusion.dtypes[kBias].value_or(Dtype::kFloat32),
                     plan.bias_channels},
        activation_(plan.problem.fusion.epilogue.activation),
        bias_(scratch(Buffer::kBias, plan.block.outputs)) {}

  // The channels of the result that the next sums belong to.
  void select(Range channels) {
    if (channels == channels_) return;
    channels_ = channels;
    if (!bias_source_.data) {
      std::fill_n(bias_, channels.size(), 0.0f);
      return;
    }
    with_type(bias_source_.dtype, [&]<class T>() {
      for (int64_t i = 0; i < channels.size();) {
        const int64_t first = (channels.begin + i) % bias_source_.size;
        store(bias_ + i, bias_source_.read<T>(first));
        i += std::min<int64_t>(kLanes, bias_source_.size - first);
      }
    });
  }

  // Each row of sums holds some of the selected channels of one pixel.
  [[gnu::noinline]] void write_pixels(Sums sums, std::span<const int64_t> pixels,
                                      Range columns) const {
    with_type(residual_.dtype, [&]<class T>() {
      with_activation(activation_, [&](auto activate) {
        const float* bias = bias_ + columns.begin;
        for (int64_t pixel : pixels) {
          write<T>(
              sums.data, pixel + channels_.begin + columns.begin, columns.size(), 1,
              [=](int64_t i) { return load(bias + i); }, activate);
          sums.data += sums.pitch;
        }
      });
    });
  }

  // The sums are one channel of `count` pixels, which lie `stride` elements apart.
  [[gnu::noinline]] void write_channel(const float* sums, int64_t channel, int64_t first_pixel,
                                       int64_t count, int64_t stride) const {
    const Vector bias = splat(bias_[channel - channels_.begin]);
    with_type(residual_.dtype, [&]<class T>() {
      with_activation(activation_, [&](auto activate) {
        write<T>(
            sums, first_pixel + channel, count, stride, [=](int64_t) { return bias; }, activate);
      });
    });
  }

  // Whether a microkernel that stores `width` columns at a time can do all this by itself.
  bool fits_microkernel(int width) const {
    return residual_.dtype == Dtype::kFloat32 && !residual_.data && !is_smooth(activation_) &&
           channels_.size() % width == 0;
  }

  // Then this points the first rows of a tile at the result.
  void aim(TileSums& sums, std::span<const int64_t> pixels, bool last_terms) const {
    if (last_terms && (bias_source_.data || activation_ != Activation::kNone)) {
      sums.bias = bias_;
      sums.floor = floor_of(activation_);
    }
    float* const first = static_cast<float*>(result_) + channels_.begin;
    JAXCONV_UNROLL
    for (size_t r = 0; r < kTileRows; ++r) {
      if (r < pixels.size()) sums.rows[r] = first + pixels[r];
    }
  }

  // What write_pixels will touch.
  void list_lines(std::span<const int64_t> pixels, Lines& lines) const {
    lines.add(result_, residual_.dtype, pixels, channels_);
    if (residual_.data) lines.add(residual_.data, residual_.dtype, pixels, channels_);
  }

  // Starts to fetch what write_pixels will touch.
  void prefetch(std::span<const int64_t> pixels, Range columns) const {
    JAXCONV_ISA::prefetch(result_, residual_.dtype, pixels, columns + channels_.begin);
    if (!residual_.data) return;
    JAXCONV_ISA::prefetch(residual_.data, residual_.dtype, pixels, columns + channels_.begin);
  }

 private:
  template <class T>
  [[gnu::always_inline]] void write(const float* sums, int64_t offset, int64_t count,
                                    int64_t stride, auto bias, auto activate) const {
    T* const to = static_cast<T*>(result_) + offset;
    const T* const residual =
        residual_.data ? static_cast<const T*>(residual_.data) + offset : nullptr;

    int64_t i = 0;
    for (; stride == 1 && i + kLanes <= count; i += kLanes) {
      Vector value = load(sums + i) + bias(i);
      if (residual) value += load(residual + i);
      store(to + i, activate(value));
    }
    for (; i < count; i += kLanes) {
      write_some<T>(load(sums + i) + bias(i), offset + i * stride,
                    std::min<int64_t>(count - i, kLanes), stride);
    }
  }

  template <class T>
  [[gnu::noinline]] void write_some(Vector value, int64_t offset, int count, int64_t stride) const {
    if (residual_.data) value += residual_.read_some<T>(offset, count, stride);
    with_activation(activation_, [&](auto activate) { value = activate(value); });
    store_some(static_cast<T*>(result_) + offset, value, count, stride);
  }

  void* result_;
  Source residual_;  // Has the type and size of the result, even if its data is null.
  Source bias_source_;
  Activation activation_;
  float* bias_;  // Of the selected channels; zeros if there is none.
  Range channels_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
