// Turns float32 sums into the result, for every forward and backward-data kernel.
#pragma once

#include "cpu/kernels/elements.h"
#include "cpu/kernels/epilogue_steps.h"
#include "cpu/kernels/prefetch.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Epilogue {
 public:
  Epilogue(const Plan& plan, const Buffers& buffers)
      : result_(buffers.result), bias_(scratch(Buffer::kBias, plan.block.outputs)) {
    const Problem& problem = plan.problem;
    const void *const bias = buffers.fused[kBias], *const residual = buffers.fused[kResidual];
    const auto [activation, residual_is_late, norm, epsilon] = problem.fusion.epilogue;
    bias_source_ = {bias, problem.fusion.dtypes[kBias].value_or(Dtype::kFloat32),
                    plan.bias_channels};
    residual_ = {residual, problem.result_dtype, problem.result_elements()};
    activation_ = activation;
    fuses_ = problem.fusion != Fusion{};
    // Microkernels store only floats.
    if (problem.result_dtype == Dtype::kFloat32) floor_ = floor_in_registers(problem.fusion);
  }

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
  bool fits_microkernel(int width) const { return floor_ && channels_.size() % width == 0; }

  // Then this points the first rows of a tile at the result.
  void aim(TileSums& sums, std::span<const int64_t> pixels, bool last_terms) const {
    if (last_terms && fuses_) {
      sums.bias = bias_;
      sums.floor = *floor_;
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
      const auto read_residual = [&] { return load(residual + i); };
      store(to + i, finish(load(sums + i), bias(i), residual, read_residual, activate));
    }
    for (; i < count; i += kLanes) {
      write_some<T>(load(sums + i), bias(i), offset + i * stride,
                    std::min<int64_t>(count - i, kLanes), stride);
    }
  }

  template <class T>
  [[gnu::noinline]] void write_some(Vector value, Vector bias, int64_t offset, int count,
                                    int64_t stride) const {
    const auto read_residual = [&] { return residual_.read_some<T>(offset, count, stride); };
    with_activation(activation_, [&](auto activate) {
      value = finish(value, bias, residual_.data, read_residual, activate);
    });
    store_some(static_cast<T*>(result_) + offset, value, count, stride);
  }

  void* result_;
  Source residual_;  // Has the type and size of the result, even if its data is null.
  Source bias_source_;
  Nonlinearity activation_;
  float* bias_;  // Of the selected channels; zeros if there is none.
  Range channels_;
  bool fuses_;
  std::optional<float> floor_;  // If a microkernel can do it all.
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
