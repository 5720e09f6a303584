// A warp's walk down a band. It has stages of its own, so it never waits for another warp.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/families/depthwise/rolling/arguments.h"

namespace jaxconv::cuda::rolling {

// Which rows of the filter have work at a step. A row of results meets the first at one step, the
// second at the next, and so on.
struct BusyRows {
  uint32_t bits;

  __device__ bool operator[](int row) const { return bits & 1 << row; }
};

// `load(stage, step)` starts this lane's copies for a step. It is also called past the last step,
// where it must read nothing.
template <Layout kLayout, class Load>
class Walk {
 public:
  __device__ Walk(const Geometry& geometry, Load load)
      : stage_bytes_(geometry.stage_bytes), load_(load) {
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) start(step);
  }

  // Calls `use(stage, step, busy)` for the steps of so many rows of results, in groups of kUnroll.
  template <int kUnroll>
  __device__ void down(int results, auto use) const {
    constexpr int kPeriod = kLayout.result_step();
    BusyRows busy{0};
#pragma unroll 1
    for (int group = 0; group * kUnroll < kLayout.reach(results, kLayout.filter_height());
         ++group) {
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const uint32_t step = group * kUnroll + i;
        ptx::cp_async_wait<kAhead - 1>();
        __syncwarp();  // All lanes' copies have come, and all have read the stage that is filled
                       // next.
        start(step + kAhead);
        busy.bits = busy.bits << 1 | (step % kPeriod == 0 && step < results * kPeriod);
        use(stage(step), step, busy);
      }
    }
    ptx::cp_async_wait<0>();  // The steps past the last write zeros.
    __syncwarp();
  }

 private:
  static constexpr int kStages = kLayout.scheme.stages, kAhead = kStages - 1;

  __device__ uint32_t stage(uint32_t step) const { return stages_ + step % kStages * stage_bytes_; }

  __device__ void start(uint32_t step) const {
    load_(stage(step), step);
    ptx::cp_async_commit();
  }

  const int& stage_bytes_;
  const Load load_;
  const uint32_t stages_ = unhoisted(ptx::shared_address(ptx::shared_memory()) +
                                     threadIdx.x / 32 * kStages * stage_bytes_);
};

}  // namespace jaxconv::cuda::rolling
