// Sums over pixels, of a thread's run of channels. They stay in registers from tile to tile. The
// lanes of a warp that lie `kRowLanes` apart have the same channels.
#pragma once

#include "cuda/common/moments.cuh"
#include "cuda/families/hopper/runs.cuh"

namespace jaxconv::cuda::hopper {

template <int kRowLanes>
struct ColumnSum {
  Run sums = {};

  // `term(i)` is that of value i.
  template <int kRuns>
  __device__ void add(const Runs<kRuns>& runs, auto term) {
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) {
      const float value = term(i);
      if (runs.is_inside(i / kRun)) sums[i % kRun] += value;
    }
  }

  // For the whole warp. Each lane then has the total.
  __device__ void gather() {
#pragma unroll
    for (int distance = kRowLanes; distance < 32; distance *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, distance);
    }
  }
};

template <int kRowLanes>
struct ColumnMoments {
  float count = 0;
  Run means = {}, squares = {};

  // The sums are of distances from the mean so far, so they are small.
  template <int kRuns>
  __device__ void add(const Runs<kRuns>& runs, const float (&values)[kRuns * kRun]) {
    if (count == 0) {
#pragma unroll
      for (int i = 0; i < kRuns * kRun; ++i) {
        if (runs.is_inside(i / kRun)) means[i % kRun] = values[i];
      }
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) count += runs.is_inside(run);
    const float share = reciprocal_approximate(fmaxf(count, 1));
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      float sum = 0, square = 0;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const float distance = values[run * kRun + j] - means[j];
        if (runs.is_inside(run)) sum += distance, square = fmaf(distance, distance, square);
      }
      const float moved = sum * share;
      means[j] += moved;
      squares[j] += fmaf(-sum, moved, square);
    }
  }

  // For the whole warp. Its first row of lanes then has the total.
  __device__ void gather() {
#pragma unroll 1
    for (int distance = kRowLanes; distance < 32; distance *= 2) {
      const auto other = [&](float own) { return __shfl_xor_sync(~0u, own, distance); };
      const float others = other(count);
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        Moments moments{count, means[j], squares[j]};
        moments.merge({others, other(means[j]), other(squares[j])});
        means[j] = moments.mean, squares[j] = moments.squares;
      }
      count += others;
    }
  }
};

}  // namespace jaxconv::cuda::hopper
