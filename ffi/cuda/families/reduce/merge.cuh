// The second launch of sums over pixels: merges the parts of common/partials.h in a fixed order.
#pragma once

#include "cuda/common/moments.cuh"
#include "cuda/common/partials.h"
#include "cuda/common/ptx/grid.cuh"
#include "cuda/common/ptx/shared_pointer.cuh"

namespace jaxconv::cuda {

struct Merge {
  using Arguments = MergeArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerMultiprocessor = 2;

  __device__ static void run(const Arguments& a) {
    a.partials.values == Partials::kMoments ? merge_as<OfMoments>(a) : merge_as<OfSums>(a);
  }

 private:
  struct OfMoments : Moments {
    __device__ static OfMoments read(const float* first, const Partials& all) {
      return {{first[0], first[all.channels], first[2 * all.channels]}};
    }
    __device__ float result(int i) const { return i ? __fdividef(squares, count) : mean; }
  };

  struct OfSums {
    float sums[2] = {};

    __device__ static OfSums read(const float* first, const Partials& all) {
      return {{first[0], all.values > 1 ? first[all.channels] : 0}};
    }
    __device__ void merge(const OfSums& other) {
      sums[0] += other.sums[0], sums[1] += other.sums[1];
    }
    __device__ float result(int i) const { return sums[i]; }
  };

  // A block is rows of `width` threads. Each row takes its share of the parts, and then half of the
  // rows hand theirs to the other half, until one is left.
  template <class Part>
  __device__ static void merge_as(const Arguments& a) {
    const Partials& all = a.partials;
    const int blocks = ceil_div(all.channels, a.width), image = blockIdx.x / blocks;
    const int channel = blockIdx.x % blocks * a.width + threadIdx.x % a.width;
    Part own;
    if (channel < all.channels) own = share_of<Part>(a, image, channel);

    Part* handed = reinterpret_cast<Part*>(ptx::shared_memory());
    for (int half = kThreads / 2; half >= a.width; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) handed[threadIdx.x] = own;
      __syncthreads();
      if (threadIdx.x < half) own.merge(handed[threadIdx.x + half]);
    }
    if (threadIdx.x >= a.width || channel >= all.channels) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (a.results[i]) a.results[i][int64_t(image) * all.channels + channel] = own.result(i);
    }
  }

  template <class Part>
  __device__ static Part share_of(const Arguments& a, int image, int channel) {
    constexpr int kAtOnce = 8;  // Their loads are in flight together.
    const Partials& all = a.partials;
    const int rows = kThreads / a.width;
    Part total;
#pragma unroll 1
    for (int first = threadIdx.x / a.width; first < all.parts; first += kAtOnce * rows) {
      Part parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int part = first + i * rows;
        if (part < all.parts) parts[i] = Part::read(all.at(image, part, 0) + channel, all);
      }
#pragma unroll
      for (int i = 1; i < kAtOnce; ++i) parts[0].merge(parts[i]);
      total.merge(parts[0]);
    }
    return total;
  }
};

// From sm_90 on, it is launched while the kernel that writes the parts still runs.
struct DependentMerge : Merge {
  __device__ static void run(const Arguments& a) {
    ptx::wait_for_previous_kernel();
    Merge::run(a);
  }
};

}  // namespace jaxconv::cuda
