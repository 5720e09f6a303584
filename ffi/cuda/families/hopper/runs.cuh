// What a thread of a fused kernel works on: the same run of channels, in a few pixels.
#pragma once

#include "cuda/common/ptx/global.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/families/hopper/layout.h"
#include "cuda/families/hopper/step_arguments.h"

namespace jaxconv::cuda::hopper {

using Run = float[kRun];

__device__ inline void load_run(Run& run, const float* first) {
  const float4 low = __ldg(reinterpret_cast<const float4*>(first));
  const float4 high = __ldg(reinterpret_cast<const float4*>(first) + 1);
  run[0] = low.x, run[1] = low.y, run[2] = low.z, run[3] = low.w;
  run[4] = high.x, run[5] = high.y, run[6] = high.z, run[7] = high.w;
}

__device__ inline void store_run(float* first, const Run& run) {
  store_vector<Dtype::kFloat32>(reinterpret_cast<char*>(first), run);
}

// One run of an Affine.
struct AffineRun {
  Run scale, shift;

  __device__ AffineRun(const Affine& affine, int image, int channel) {
    const int64_t first = int64_t(image) * affine.image_pitch + channel;
    load_run(scale, affine.scale + first), load_run(shift, affine.shift + first);
  }

  // Of value `i` of some runs.
  __device__ float operator()(int i, float value) const {
    return fmaf(value, scale[i % kRun], shift[i % kRun]);
  }

  template <int kCount>
  __device__ void apply(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = (*this)(i, values[i]);
  }
};

// Their places in any tensor of so many channels. A run that lies outside
// loads from the first pixel instead, is never stored, and must be left out of every sum.
template <int kRuns>
struct Runs {
  static constexpr int kValues = kRuns * kRun;
  using Values = float[kValues];
  using Bits = uint4[kRuns];

  int channels, channel;
  int pixels[kRuns];  // Negative outside.

  __device__ bool is_inside(int run) const { return pixels[run] >= 0; }

  __device__ void load(const void* tensor, Bits& bits) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      bits[i] = ptx::load_once(address(static_cast<const char*>(tensor), max(pixels[i], 0)));
    }
  }

  __device__ void store(void* tensor, const Bits& bits) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      char* place = address(static_cast<char*>(tensor), pixels[i]);
      if (is_inside(i)) *reinterpret_cast<uint4*>(place) = bits[i];
    }
  }

  // Calls visit(index, value) for each value.
  __device__ static void for_each(const Bits& bits, auto visit) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      Run run;
      load_vector<kFusedDtype>(run, reinterpret_cast<const char*>(&bits[i]));
#pragma unroll
      for (int j = 0; j < kRun; ++j) visit(i * kRun + j, run[j]);
    }
  }

  __device__ static void unpack(const Bits& bits, Values& values) {
    for_each(bits, [&](int i, float value) { values[i] = value; });
  }

  __device__ static void add(const Bits& bits, Values& values) {
    for_each(bits, [&](int i, float value) { values[i] += value; });
  }

  __device__ static void round(const Values& values, Bits& bits) {
    store_vector<kFusedDtype>(reinterpret_cast<char*>(bits), values);
  }

  __device__ void store_rounded(void* tensor, const Values& values) const {
    Bits bits;
    round(values, bits);
    store(tensor, bits);
  }

 private:
  __device__ auto* address(auto* tensor, int pixel) const {
    return row_address(tensor + 2 * uint32_t(channel), pixel, 2 * uint32_t(channels));
  }
};

}  // namespace jaxconv::cuda::hopper
