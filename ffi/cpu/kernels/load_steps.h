// The prologue or the cotangent's steps (see core/fusion.h), on neighbouring pixels of an operand.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/elements.h"
#include "cpu/kernels/prefetch.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// The same stretch of each of some rows, in elements.
struct Stretches {
  int64_t rows, length;
  int64_t from_pitch, to_pitch;

  // As one long row, if nothing lies between them.
  bool are_adjacent() const { return from_pitch == length && to_pitch == length; }
};

class LoadSteps {
 public:
  LoadSteps(const Problem& problem, const Operand& operand, const void* data,
            const Buffers& buffers)
      : is_prologue_(operand.role == Operand::Role::kInput),
        looks_ahead_(!operand.by_tile),
        dtype_(problem.lhs_dtype),
        channels_(operand.channels),
        data_(data) {
    if (!operand.changes) return;
    const Fusion& fusion = problem.fusion;
    const Fused scale = is_prologue_ ? kInputScale : kOutputScale;
    activation_ = is_prologue_ ? fusion.prologue.activation : fusion.cotangent_activation;
    second_ = buffers.fused[is_prologue_ ? kInputResidual : kSaved];
    scale_ = static_cast<const float*>(buffers.fused[scale]);
    shift_ = static_cast<const float*>(buffers.fused[is_prologue_ ? kInputShift : kOutputShift]);
    image_step_ = fusion.per_image[scale] ? channels_ : 0;
  }

  // The other tensor that they read, if there is one: input_residual or saved.
  const void* second() const { return second_; }

  // Some channels of `count` pixels from `first` on, to rows of `pitch` elements of the same type.
  void apply(int64_t image, int64_t first, int64_t count, Range channels, void* to, int64_t pitch) {
    const Stretches stretches{count, channels.size(), channels_, pitch};
    const int64_t of_image = image * image_step_ + channels.begin;
    const float* scale = scale_ ? scale_ + of_image : nullptr;
    const float* shift = scale_ ? shift_ + of_image : nullptr;
    if (channels_ >= kLanes || count < kLanes || !stretches.are_adjacent()) {
      return apply(first + channels.begin, stretches, scale, shift, to);
    }
    // Narrow pixels would leave most lanes empty, so kLanes of them count as one.
    const int64_t wide = kLanes * channels_, rows = count / kLanes;
    if (scale && scale != repeated_from_) repeat(scale, shift);
    if (scale) scale = repeated_scale_, shift = repeated_shift_;
    apply(first, {rows, wide, wide, wide}, scale, shift, to);
    apply(first + rows * wide, {1, count % kLanes * channels_, wide, wide}, scale, shift,
          static_cast<char*>(to) + rows * wide * size_of(dtype_));
  }

 private:
  void repeat(const float* scale, const float* shift) {
    repeated_from_ = scale;
    for (int64_t i = 0; i < kLanes * channels_; i += channels_) {
      std::copy_n(scale, channels_, repeated_scale_ + i);
      std::copy_n(shift, channels_, repeated_shift_ + i);
    }
  }

  [[gnu::noinline]] void apply(int64_t first, Stretches stretches, const float* scale,
                               const float* shift, void* to) const {
    with_type(dtype_, [&]<class T>() {
      with_activation(activation_, [&](auto activate) {
        const T* const second = static_cast<const T*>(second_);
        const auto affine = [=](Vector value, int64_t i, SomeLanes lanes) {
          return multiply_add(value, lanes.load(scale + i), lanes.load(shift + i));
        };
        const auto prologue = [=](Vector u, int64_t at, int64_t i, SomeLanes lanes) {
          if (scale) u = affine(u, i, lanes);
          return activate(second ? u + lanes.load(second + at) : u);
        };
        const auto cotangent = [=](Vector dy, int64_t at, int64_t i, SomeLanes lanes) {
          if (!second) return dy;
          const Vector saved = lanes.load(second + at);
          return activate.back(scale ? dy + affine(activate(saved), i, lanes) : dy, saved);
        };
        if (is_prologue_) return transform(first, stretches, static_cast<T*>(to), prologue);
        transform(first, stretches, static_cast<T*>(to), cotangent);
      });
    });
  }

  template <class T>
  [[gnu::always_inline]] void transform(int64_t first, Stretches stretches, T* to,
                                        auto steps) const {
    const T* const from = static_cast<const T*>(data_);
    const T* const other = second_ ? static_cast<const T*>(second_) : from;
    const auto [rows, length, from_pitch, to_pitch] = stretches;
    // The hardware's prefetcher stops at each page, and loses track of short stretches.
    constexpr int64_t kBytesAhead = 2048;
    const int64_t rows_ahead = looks_ahead_ && length > 0 ? kBytesAhead / sizeof(T) / length : 0;
    const auto ahead = [&](int64_t pitch) -> uintptr_t {
      return !looks_ahead_ ? 0 : rows_ahead > 0 ? rows_ahead * pitch * sizeof(T) : kBytesAhead;
    };
    const uintptr_t from_ahead = ahead(from_pitch), to_ahead = ahead(to_pitch);
    for (int64_t row = 0; row < rows; ++row, first += from_pitch, to += to_pitch) {
      for (int64_t i = 0; i < length; i += kLanes) {
        const SomeLanes lanes(length - i);
        prefetch(reinterpret_cast<uintptr_t>(from + first + i) + from_ahead);
        prefetch(reinterpret_cast<uintptr_t>(other + first + i) + from_ahead);
        prefetch(reinterpret_cast<uintptr_t>(to + i) + to_ahead);
        lanes.store(to + i, steps(lanes.load(from + first + i), first + i, i, lanes));
      }
    }
  }

  const bool is_prologue_;
  const bool looks_ahead_;  // For tiles, the microkernel does.
  const Dtype dtype_;
  const int64_t channels_;
  const void *data_, *second_ = nullptr;
  Nonlinearity activation_;
  const float *scale_ = nullptr, *shift_ = nullptr;
  int64_t image_step_ = 0;

  const float* repeated_from_ = nullptr;
  float repeated_scale_[kLanes * kLanes], repeated_shift_[kLanes * kLanes];
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
