// The steps before the multiplication. Each works on a thread's pixels of one row, in registers.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/families/depthwise/rolling/strip.cuh"

namespace jaxconv::cuda::rolling {

template <int kPixels, int kRun>
__device__ inline auto& flat(float (&pixels)[kPixels][kRun]) {
  return reinterpret_cast<float (&)[kPixels * kRun]>(pixels);
}

// Rounds the pixels whose bit is set, and makes the others zero.
template <int kPixels, int kRun>
__device__ inline void round_or_clear(float (&pixels)[kPixels][kRun], Dtype dtype, uint32_t bits) {
  with_dtype(dtype, [&]<Dtype kDtype>() {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      Words<kRun * size_of(kDtype) / 4> words;
      store_vector<kDtype>(reinterpret_cast<char*>(&words), pixels[i]);
#pragma unroll
      for (uint32_t& word : words.word) word = bits & 1 << i ? word : 0;
      load_vector<kDtype>(pixels[i], reinterpret_cast<const char*>(&words));
    }
  });
}

// A thread's channels of an Affine.
template <int kRun>
struct AffineRun {
  ChannelRun<kRun> scale, shift;

  // A thread without work reads the first ones.
  __device__ static int first_of(const Affine& affine, const Images& images, const Place& place) {
    return place.image < images.count ? place.image * affine.image_stride + place.channel : 0;
  }

  __device__ AffineRun(const Affine& affine, int first)
      : scale(affine.scale, Dtype::kFloat32, kRun, {first}),
        shift(scale, affine.shift, Dtype::kFloat32) {}

  __device__ AffineRun(const Affine& affine, const Images& images, const Place& place)
      : AffineRun(affine, first_of(affine, images, place)) {}

  template <int kCount>
  __device__ void apply(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = fmaf(values[i], scale.values[i % kRun], shift.values[i % kRun]);
    }
  }
};

// The layer's input: its prologue, after which padding is zero again, and then the state.
template <Layout kLayout, int kPixels = kLayout.row_sources(), int kRun = kLayout.run()>
class InputRows {
 public:
  __device__ InputRows(const Steps& steps, const Images& images, const Place& place)
      : steps_(steps),
        images_(images),
        strip_(nullptr, images, place),
        affine_(steps.prologue, images, place) {
    if (kLayout.is_series() && steps.state && place.columns.first < 0 &&
        place.image < images.count) {
      state_ = steps.state + int64_t(place.image) * steps.frames * images.pixel_bytes +
               place.channel * int64_t(float_size(images.dtype));
    }
  }

  __device__ void apply(float (&pixels)[kPixels][kRun], int row) const {
    if (steps_.has_prologue) {
      if (steps_.prologue.scale) affine_.apply(flat(pixels));
      activate(steps_.prologue.activation, flat(pixels));
      round_or_clear(pixels, images_.dtype, strip_.pixels_in(row));
    }
    if (row == 0 && state_) read_state(pixels);
  }

 private:
  // It is shorter than the filter, so it is the start of a series' first row.
  __device__ void read_state(float (&pixels)[kPixels][kRun]) const {
    __builtin_assume(__isGlobal(state_));
    with_dtype(images_.dtype, [&]<Dtype kDtype>() {
#pragma unroll
      for (int i = 0; i < kLayout.filter_width() - 1; ++i) {
        if (i < steps_.frames) {
          load_vector<kDtype>(pixels[i], row_address(state_, i, images_.pixel_bytes));
        }
      }
    });
  }

  const Steps& steps_;
  const Images& images_;
  const Strip<kLayout, kPixels, const char> strip_;
  const AffineRun<kRun> affine_;
  const char* state_ = nullptr;  // Unless this thread has that row.
};

// The output's cotangent, on its way back to the sums.
template <Layout kLayout, int kPixels, int kRun = kLayout.run()>
class CotangentRows {
 public:
  __device__ CotangentRows(const Steps& steps, const Images& images, const Place& place)
      : steps_(steps),
        images_(images),
        kept_(steps.kept_cotangent, images, place),
        first_factor_(AffineRun<kRun>::first_of(steps.cotangent, images, place)) {}

  // `saved` is that tensor's row in shared memory. Several threads may load a pixel, but just the
  // one that owns it keeps it, and adds it to its sums.
  __device__ void apply(float (&pixels)[kPixels][kRun], int row, uint32_t saved, uint32_t owned,
                        float (&sums)[kRun]) const {
    if (!steps_.has_cotangent) return;
    if (steps_.saved) {
      take_back(flat(pixels), saved);
      round_or_clear(pixels, images_.dtype, kept_.pixels_in(row));
    }
    if (steps_.kept_cotangent) kept_.store(images_.dtype, flat(pixels), row, owned);
#pragma unroll
    for (int i = 0; i < kPixels * kRun; ++i) {
      if (owned & 1 << i / kRun) sums[i % kRun] += flat(pixels)[i];
    }
  }

 private:
  __device__ void take_back(float (&cotangents)[kPixels * kRun], uint32_t row) const {
    float saved[kPixels][kRun];
    with_dtype(images_.dtype, [&]<Dtype kDtype>() { read_row<kLayout, kDtype>(saved, row); });
    if (!steps_.cotangent.scale) {
      return times_slope(steps_.cotangent.activation, cotangents, flat(saved));
    }
    AffineRun<kRun>(steps_.cotangent, unhoisted(first_factor_)).apply(flat(saved));
#pragma unroll
    for (int i = 0; i < kPixels * kRun; ++i) cotangents[i] += flat(saved)[i];
  }

  const Steps& steps_;
  const Images& images_;
  const Strip<kLayout, kPixels, char> kept_;
  const int first_factor_;  // They load anew for each row, which saves their registers.
};

// Which terms of a row count: a bit for each of its positions, tap after tap.
struct Terms {
  uint32_t bits = ~0u;

  __device__ bool has(int position, int tap) const { return bits & 1u << (8 * tap + position); }

  // Calls body(terms), in code of its own for the usual row, which has them all.
  __device__ void visit(auto body) const { bits == ~0u ? body(Terms{}) : body(*this); }
};

// Finds the terms that lie within one segment, row after row of a series.
template <Layout kLayout>
class Segments {
  static constexpr int kPositions = kLayout.positions(), kTaps = kLayout.filter_width();
  static_assert(!kLayout.is_series() || (kPositions == 8 && kTaps == 4), "Terms has 32 bits");

 public:
  __device__ Segments(const Steps& steps, const Geometry& g, const Places& places)
      : steps_(steps),
        g_(g),
        image_(min(places.result.image, g.result.count - 1)),
        first_(places.result.columns.first) {
    if (kLayout.is_series() && steps.segments) load_ends();
  }

  __device__ Terms next_row() {
    if (!kLayout.is_series() || !steps_.segments) return {};
    // The numbers never fall, so a row lies in one segment if its ends do.
    const Terms terms = ends_[0] == ends_[1] ? Terms{} : compare_all();
    first_ += kPositions;
    load_ends();
    return terms;
  }

 private:
  __device__ int origin() const { return g_.strips.source_origin; }

  // The state is in segment zero.
  __device__ float number_at(int offset) const {
    const int position = first_ + offset, size = g_.result.width;
    const float* numbers = steps_.segments + int64_t(image_) * size;
    return position < 0 ? 0.f : __ldg(numbers + min(position, size - 1));
  }

  __device__ void load_ends() {
    ends_[0] = number_at(min(0, origin()));
    ends_[1] = number_at(kPositions - 1 + max(0, origin() + kTaps - 1));
  }

  __device__ Terms compare_all() const {
    float sources[kLayout.row_sources()];
#pragma unroll
    for (int j = 0; j < kLayout.row_sources(); ++j) sources[j] = number_at(origin() + j);
    Terms terms{0};
#pragma unroll
    for (int i = 0; i < kPositions; ++i) {
      const float own = number_at(i);
#pragma unroll
      for (int t = 0; t < kTaps; ++t) terms.bits |= uint32_t(sources[i + t] == own) << (8 * t + i);
    }
    return terms;
  }

  const Steps& steps_;
  const Geometry& g_;
  const int image_;
  int first_;  // Of the row's results.
  float ends_[2] = {};
};

}  // namespace jaxconv::cuda::rolling
