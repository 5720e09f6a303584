// How every kernel of an 8-bit layer finishes its sums:
//
//   sums --to float32--> the common epilogue --+--round--> result, or kept_output
//                                              +--requantise--> a result of 8 bits
//
// An int32 sum travels in the bits of a float. An int32 result has no steps, so they reach it as
// they are.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/ptx/bytes.cuh"
#include "cuda/common/quantised.h"
#include "cuda/common/vector.cuh"

namespace jaxconv::cuda {

// Rounded to nearest, as by a division, but without that one's long path for subnormal numbers.
__device__ inline float reciprocal(float x) {
  const float first = reciprocal_approximate(x), second = fmaf(first, fmaf(-x, first, 1.f), first);
  return second == second ? second : first;  // Of zero and infinity.
}

// Where a thread's run of channels lies in a row of the result, of which the first `count` exist.
struct RunPlace {
  int part, column, count;
  int channel = column;  // In the per-channel operands. They differ if the result is reshaped.
};

// The same run in some rows, as EpilogueSteps wants it. If kWhole, each moves in vectors.
template <int kRows, int kRun, bool kWhole, bool kHasFp8>
struct QuantisedFragment {
  // They stay in L1, and load when they are needed.
  struct Channels {
    const void* data;
    Dtype dtype;
    bool is_scale = false;

    __device__ Channels(const void* data, Dtype dtype) : data(data), dtype(dtype) {}
    __device__ Channels(const Channels&, const void* data, Dtype dtype)
        : data(data), dtype(dtype), is_scale(true) {}
  };

  float (&sums)[kRows * kRun];
  const Row* rows;
  const Destination& to;
  const QuantisedSteps& steps;
  const RunPlace& place;

  __device__ void finish() const {
    if (steps.sums_are_int32 && to.epilogue.result_dtype != Dtype::kInt32) {
      transform<kRows * kRun>(sums, [](float bits) { return float(__float_as_int(bits)); });
    }
    EpilogueSteps<Channels>(to.epilogue).finish(*this);
  }

  __device__ void for_each_channel(const Channels& channels, auto step) const {
    Run values;
    for_each_sum(
        channels.is_scale && steps.scale_is_per_image,
        [&](int image) { load_channels(values, channels.data, channels.dtype, image); },
        [&](float& sum, int i) { step(sum, values[i]); });
  }

  __device__ void for_each_element(const void* tensor, auto step) const {
    with_float_type(output_dtype(), [&]<Dtype kDtype>() {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        Run values;
        load<kDtype>(values, address(static_cast<const char*>(tensor), r, size_of(kDtype)));
#pragma unroll
        for (int i = 0; i < kRun; ++i) step(run(r)[i], values[i]);
      }
    });
  }

  __device__ void in_batches(auto body) const { body(*this); }

  __device__ void store() const {
    using enum Dtype;
    if (void* output = requantises() ? steps.kept_output : to.epilogue.result) {
      with_float_type(output_dtype(), [&]<Dtype kDtype>() { store_as<kDtype>(output); });
    }
    if (!requantises()) return;
    in_quanta();
    if (!kHasFp8 || to.epilogue.result_dtype == kInt8) {
      store_as<kInt8>(to.epilogue.result);
    } else if constexpr (kHasFp8) {
      to.epilogue.result_dtype == kFloat8E4M3Fn ? store_as<kFloat8E4M3Fn>(to.epilogue.result)
                                                : store_as<kFloat8E5M2>(to.epilogue.result);
    }
  }

 private:
  using Run = float[kRun];

  __device__ Run& run(int row) const { return reinterpret_cast<Run&>(sums[row * kRun]); }
  __device__ bool requantises() const { return is_quantised(to.epilogue.result_dtype); }
  __device__ Dtype output_dtype() const {
    return requantises() ? steps.output_dtype : to.epilogue.result_dtype;
  }

  // int32 moves as float32 does.
  __device__ static void with_float_type(Dtype dtype, auto body) {
    static_assert(kEveryFloat<Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat32>);
    if (dtype == Dtype::kBfloat16) return body.template operator()<Dtype::kBfloat16>();
    if (dtype == Dtype::kFloat16) return body.template operator()<Dtype::kFloat16>();
    body.template operator()<Dtype::kFloat32>();
  }

  // Calls step(sum, its place in the run), and before that enter(image) wherever the image changes.
  __device__ void for_each_sum(bool is_per_image, auto enter, auto step) const {
    const auto image_of = [&](int row) { return steps.image_pixels.divide(index_of(row)); };
    int image = is_per_image ? image_of(0) : 0;
    enter(image);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r > 0 && is_per_image && image != image_of(r)) enter(image = image_of(r));
#pragma unroll
      for (int i = 0; i < kRun; ++i) step(run(r)[i], i);
    }
  }

  __device__ void in_quanta() const {
    Run factors, zero_points;
    const auto enter = [&](int image) {
      load_channels(factors, steps.quantum, Dtype::kFloat32, image);
      load_channels(zero_points, steps.zero_point, Dtype::kFloat32, image);
      transform<kRun>(factors, [](float quantum) { return reciprocal(quantum); });
    };
    for_each_sum(steps.quantum_is_per_image, enter,
                 [&](float& sum, int i) { sum = fmaf(sum, factors[i], zero_points[i]); });
  }

  // A row that does not exist loads what the result's first one does.
  __device__ int index_of(int row) const { return rows[row].exists ? rows[row].index : 0; }

  __device__ auto* address(auto* tensor, int row, int size) const {
    const int64_t first = place.part * to.part_stride + place.column;
    return row_address(tensor + first * size, index_of(row), uint32_t(to.channels) * size);
  }

  __device__ void load_channels(Run& values, const void* operand, Dtype dtype, int image) const {
    with_float_type(dtype, [&]<Dtype kDtype>() {
      constexpr uint32_t kSize = size_of(kDtype);
      const char* first = static_cast<const char*>(operand) + place.channel * kSize;
      load<kDtype>(values, row_address(first, image, to.channels * kSize));
    });
  }

  template <Dtype kDtype>
  __device__ void load(Run& values, const char* first) const {
    if constexpr (kWhole) {
      load_vector<kDtype>(values, first);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        values[i] = i < place.count ? load_as_float(first, kDtype, i) : 0;
    }
  }

  template <Dtype kDtype>
  __device__ void store_as(void* tensor) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      char* first = address(static_cast<char*>(tensor), r, size_of(kDtype));
      if (rows[r].exists) store_run<kDtype>(first, run(r));
    }
  }

  template <Dtype kDtype>
  __device__ void store_run(char* first, const Run& values) const {
    if constexpr (kWhole) {
      store_vector<kDtype>(first, values);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < place.count) store_rounded(first, kDtype, i, values[i]);
      }
    }
  }

  template <Dtype kDtype>
    requires(is_quantised(kDtype))
  __device__ void store_run(char* first, const Run& values) const {
    Words<kRun / 4> words;
#pragma unroll
    for (int i = 0; i < kRun / 4; ++i) words.word[i] = ptx::to_8_bits<kDtype>(values + 4 * i);
    if constexpr (kWhole) {
      *reinterpret_cast<Words<kRun / 4>*>(first) = words;
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < place.count) first[i] = words.word[i / 4] >> i % 4 * 8;
      }
    }
  }
};

// In place of a Writer, for the int8 kernels that work from plain pointers.
template <int kRun>
struct Int8Writer {
  const Destination& to;
  const QuantisedSteps& steps;
  RunPlace place;

  // sums[i] goes to the result's row `row_of(i)`.
  template <int kRows>
  __device__ void write(float (&sums)[kRows][kRun], auto row_of) const {
    if (place.count <= 0) return;
    auto& flat = reinterpret_cast<float (&)[kRows * kRun]>(sums);
    if (to.aligned) {
      Row rows[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) rows[i] = row_of(i);
      return QuantisedFragment<kRows, kRun, true, false>{flat, rows, to, steps, place}.finish();
    }
    // Ragged runs are rare, so the rows move up to meet one copy of their code.
    int done = 0;
    const auto finish_first = [&] {
      const Row row = row_of(done++);
      if (row.exists)
        QuantisedFragment<1, kRun, false, false>{sums[0], &row, to, steps, place}.finish();
    };
    rotating<kRun, kRows * kRun>(finish_first, flat);
  }
};

}  // namespace jaxconv::cuda
