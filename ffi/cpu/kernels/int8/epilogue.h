// Turns int32 sums into the result. The steps are those of core/fusion.h:
//
//   sums - padding's sums --+--> int32 result
//                           +--scale, bias, residual, activation--+--> float result or kept_output
//                                                                 +--> peak
//                                                                 +--requantise--> int8 result
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/int8/products.h"

namespace jaxconv::cpu::JAXCONV_ISA::int8 {

// Some pixels of a box, and some of the selected channels.
struct Strip {
  std::span<const Int8Pixels::Place> places;
  std::span<const int64_t> results;
  Range columns;
};

// Those of a strip, from its first column on.
struct StripSums {
  const char* rows;
  int64_t pitch;
  const char* of_padding;
};

[[gnu::noinline]] inline void activate_all(Nonlinearity activation, Vector* values, int count) {
  with_activation(activation, [&](auto activate) JAXCONV_INLINED {
    for (int v = 0; v < count; ++v) values[v] = activate(values[v]);
  });
}

class Epilogue {
 public:
  Epilogue(const Plan& plan, const Buffers& buffers, PeakLock& peak_lock)
      : fusion_(plan.problem.fusion),
        buffers_(buffers),
        peak_lock_(peak_lock),
        dtype_(plan.problem.output_dtype()),
        period_(plan.bias_channels),
        pitch_(round_up(plan.block.outputs, kLanes) + kLanes),
        image_pitch_(fusion_.per_image[kScale] || fusion_.per_image[kResultQuantum] ||
                             fusion_.per_image[kPeak]
                         ? kCountRows * pitch_
                         : 0),
        rows_(scratch(Buffer::kAffines, kCountRows * pitch_ + plan.block.images * image_pitch_)),
        output_(fusion_.has(kResultQuantum) ? buffers.fused[kKeptOutput] : buffers.result),
        requantised_(fusion_.has(kResultQuantum) ? static_cast<int8_t*>(buffers.result) : nullptr) {
    if (dtype_ == Dtype::kInt32) return;
    with_type(dtype_, [&]<class T>() { write_ = &Epilogue::write_floats<T>; });
  }

  // The images and channels of the next sums, and where their box starts in the result.
  void select(Range images, Range channels, int64_t corner) {
    first_ = corner + channels.begin;
    if (!image_pitch_) images = {0, 1};
    if (dtype_ == Dtype::kInt32 || (images == images_ && channels == channels_)) return;
    finish();
    images_ = images, channels_ = channels;
    for (int64_t image = images.begin; image < images.end; ++image) {
      read(kScale, image, 1, kScales), read(kBias, image, 0, kBiases);
      if (fusion_.has(kPeak)) std::fill_n(row(image, kPeaks), pitch_, 0);
      if (!requantised_) continue;
      read(kResultQuantum, image, 1, kInverses), read(kResultZeroPoint, image, 0, kZeroPoints);
      float* const inverses = row(image, kInverses);
      for (int64_t i = 0; i < channels.size(); i += kLanes) {
        store(inverses + i, 1.0f / load(inverses + i));
      }
    }
  }

  // It asks for the rest of the lines ahead as it goes.
  void write(const Strip& strip, StripSums sums, Queue ahead) const {
    (this->*write_)(strip, sums, ahead);
  }

  // For each element, in all the tensors that `write` touches.
  int64_t bytes() const {
    return (fusion_.has(kResidual) + bool(output_)) * size_of(dtype_) + bool(requantised_);
  }

  // What `write` will touch.
  void list_lines(const Strip& strip, Lines& lines) const {
    const Range elements = strip.columns + first_;
    for (const void* tensor : {buffers_.fused[kResidual], output_}) {
      if (tensor) lines.add(tensor, dtype_, strip.results, elements);
    }
    if (requantised_) lines.add(requantised_, Dtype::kInt8, strip.results, elements);
  }

  // Adds the peaks of the selected images to the call's. Rounding keeps their order, so it can wait
  // until now.
  [[gnu::noinline]] void finish() const {
    if (!fusion_.has(kPeak) || images_.empty()) return;
    peak_lock_.lock();
    for (int64_t image = images_.begin; image < images_.end; ++image) {
      float* const peaks = static_cast<float*>(buffers_.fused[kPeak]) + start_of(kPeak, image);
      for (int64_t i = 0; i < channels_.size(); i += kLanes) {
        Vector own = load(row(image, kPeaks) + i);
        with_type(dtype_, [&]<class T>() {
          T rounded[kLanes];
          store(rounded, own), own = load(rounded);
        });
        const SomeLanes lanes(channels_.size() - i);
        float* const to = peaks + channels_.begin + i;
        lanes.store(to, higher_peak(lanes.load(to), own));
      }
    }
    peak_lock_.unlock();
  }

 private:
  // What each image has for the selected channels.
  enum Row { kScales, kBiases, kInverses, kZeroPoints, kPeaks, kCountRows };

  float* row(int64_t image, Row which) const {
    return rows_ + (image - images_.begin) * image_pitch_ + which * pitch_;
  }

  int64_t start_of(Fused tensor, int64_t image) const {
    return fusion_.per_image[tensor] ? image * period_ : 0;
  }

  [[gnu::noinline]] void read(Fused tensor, int64_t image, float otherwise, Row to) const {
    if (!fusion_.has(tensor)) {
      std::fill_n(row(image, to), pitch_, otherwise);
      return;
    }
    const auto* const values = static_cast<const float*>(buffers_.fused[tensor]);
    read_repeating({values + start_of(tensor, image), *fusion_.dtypes[tensor], period_}, channels_,
                   row(image, to));
  }

  // As integers, magnitudes keep their order, and NaN is above them all.
  [[gnu::always_inline]] static Vector higher_peak(Vector peak, Vector value) {
    const Ints a = Ints(peak), b = Ints(magnitude(value));
    return Vector(a < b ? b : a);
  }

  [[gnu::always_inline]] static Words exact(const char* sums, const char* padding_sums,
                                            int64_t column) {
    const int64_t byte = column * kWordBytes;
    return load_as<Words>(sums + byte) - load_as<Words>(padding_sums + byte);
  }

  void write_int32(const Strip& strip, StripSums sums, Queue ahead) const {
    const int64_t lines_for_pixel = ceil_div(ahead.end - ahead.next, std::ssize(strip.places));
    const int64_t count = strip.columns.size();
    float* const first = static_cast<float*>(output_) + first_ + strip.columns.begin;
    for (size_t p = 0; p < strip.places.size(); ++p) {
      const char* const own = sums.rows + strip.places[p].row * sums.pitch;
      float* const to = first + strip.results[p];
      for (int64_t i = 0; i < count; i += kLanes) {
        SomeLanes(count - i).store(to + i, Vector(exact(own, sums.of_padding, i)));
      }
      ahead.ask(lines_for_pixel);
    }
  }

  template <class T>
  void write_floats(const Strip& strip, StripSums sums, Queue ahead) const {
    const int64_t lines_for_pixel = ceil_div(ahead.end - ahead.next, std::ssize(strip.places));
    const T* const residual = static_cast<const T*>(buffers_.fused[kResidual]);
    T* const output = static_cast<T*>(output_);
    int8_t* const requantised = requantised_;
    const Nonlinearity activation = fusion_.epilogue.activation;
    const bool late = fusion_.epilogue.residual_is_late, early = residual && !late;
    const bool has_peak = fusion_.has(kPeak);
    const int64_t count = strip.columns.size(), first = first_ + strip.columns.begin;
    const int64_t pitch = pitch_, image_pitch = image_pitch_;
    float* const first_rows = rows_ + strip.columns.begin;

    for (size_t p = 0; p < strip.places.size(); ++p) {
      const char* const own = sums.rows + strip.places[p].row * sums.pitch;
      float* const rows = first_rows + strip.places[p].image * image_pitch;
      const int64_t pixel = first + strip.results[p];

      // Each step is asked for once in kVectors vectors, which hides the asking.
      const auto write_some = [&]<int kVectors>(int64_t column, int64_t size) JAXCONV_INLINED {
        const SomeLanes lanes(size);
        Vector values[kVectors];
        const auto each = [&](auto step) JAXCONV_INLINED {
          JAXCONV_UNROLL
          for (int v = 0; v < kVectors; ++v) step(values[v], column + v * kLanes);
        };
        const auto add_residual = [&](Vector& x, int64_t i)
                                      JAXCONV_INLINED { x += lanes.load(residual + pixel + i); };
        each([&](Vector& x, int64_t i) JAXCONV_INLINED {
          x = multiply_add(__builtin_convertvector(Ints(exact(own, sums.of_padding, i)), Vector),
                           load(rows + kScales * pitch + i), load(rows + kBiases * pitch + i));
        });
        if (early) each(add_residual);
        if (activation.kind == Activation::kRelu) {
          each([](Vector& x, int64_t) JAXCONV_INLINED { x = at_least(x, Vector{}); });
        } else if (activation.kind != Activation::kNone) {
          // A copy, or the values would have to live in memory for the other steps too.
          Vector copy[kVectors];
          each([&](Vector& x, int64_t i) JAXCONV_INLINED { copy[(i - column) / kLanes] = x; });
          activate_all(activation, copy, kVectors);
          each([&](Vector& x, int64_t i) JAXCONV_INLINED { x = copy[(i - column) / kLanes]; });
        }
        if (late) each(add_residual);
        if (output) {
          each([&](Vector& x, int64_t i) JAXCONV_INLINED { lanes.store(output + pixel + i, x); });
        }
        if (has_peak) {
          each([&](Vector& x, int64_t i) JAXCONV_INLINED {
            float* const peak = rows + kPeaks * pitch + i;
            store(peak, higher_peak(load(peak), x));
          });
        }
        if (requantised) {
          each([&](Vector& x, int64_t i) JAXCONV_INLINED {
            x = multiply_add(x, load(rows + kInverses * pitch + i),
                             load(rows + kZeroPoints * pitch + i));
          });
          store_first_bytes(requantised + pixel + column, to_int8(values), size);
        }
      };
      int64_t i = 0;
      for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
        write_some.template operator()<4>(i, 4 * kLanes);
      }
      for (; i < count; i += kLanes) {
        write_some.template operator()<1>(i, std::min<int64_t>(count - i, kLanes));
      }
      ahead.ask(lines_for_pixel);
    }
  }

  const Fusion& fusion_;
  const Buffers& buffers_;
  PeakLock& peak_lock_;
  const Dtype dtype_;
  const int64_t period_;  // After so many channels, the per-channel tensors repeat.
  const int64_t pitch_, image_pitch_;
  float* const rows_;
  void* const output_;
  int8_t* const requantised_;
  void (Epilogue::*write_)(const Strip&, StripSums, Queue) const = &Epilogue::write_int32;

  Range images_, channels_;
  int64_t first_ = 0;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA::int8
