// The ring of stages between producers and consumers. Barriers and their parities stay in here.
#pragma once

#include "cuda/common/fast_divisor.h"
#include "cuda/common/ptx/cluster.cuh"
#include "cuda/common/ptx/mbarrier.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/ptx/warp.cuh"
#include "cuda/common/ring.h"

namespace jaxconv::cuda {

struct Stage {
  uint32_t a, b;         // The operands.
  uint32_t full, empty;  // The barriers.
};

// Every thread has its own cursor into the ring.
template <RingLayout kLayout>
class Ring {
  static constexpr int kMost = kLayout.most_stages;
  static constexpr int kCluster = kLayout.cluster;

 public:
  // For the whole block. No thread returns before all the cluster's barriers are ready.
  __device__ explicit Ring(const FastDivisor& stages) : stages_(stages) {
    if (threadIdx.x == 0) {
      // Each block fills part of its peers' stages, so it must hear from their warps too.
      constexpr int kReaders =
          kCluster * kLayout.consumer_warps * (kLayout.ping_pong ? 1 : kLayout.consumers);
      for (int i = 0; i < kMost; ++i) {
        ptx::mbarrier_init(stage(i).full, 1);
        ptx::mbarrier_init(stage(i).empty, kReaders);
        if (kLayout.helper_warps) ptx::mbarrier_init(ready(stage(i)), kLayout.helper_warps);
      }
      for (int i = 0; i < kLayout.consumers; ++i)
        ptx::mbarrier_init(turn(i), kLayout.consumer_warps);
      ptx::fence_mbarrier_init();
    }
    kCluster > 1 ? ptx::cluster_sync() : __syncthreads();
  }

  // For producers. One of them announces the bytes that all will bring, and the others none.
  __device__ Stage next_empty(int announced_bytes, bool announces = true) {
    const Stage next = stage(index_);
    ptx::mbarrier_wait(next.empty, parity_ ^ 1);
    if (announces) ptx::mbarrier_arrive_expecting(next.full, announced_bytes);
    advance();
    return next;
  }
  __device__ Stage next_empty() { return next_empty(0, false); }

  // Whether the next stage has been filled before.
  __device__ bool has_lapped() const { return has_lapped_; }

  // After the last step: returns when all the cluster's warps have released every stage.
  __device__ void drain() {
#pragma unroll 1
    for (int i = 0; i < stages_.value; ++i) next_empty();
  }

  // For helpers: `rework` gets the next stage once it has landed.
  __device__ void rework_next(auto rework) {
    const Stage next = stage(index_);
    ptx::mbarrier_wait(next.full, parity_);
    rework(next);
    __syncwarp();
    if (ptx::lane_index() == 0) ptx::mbarrier_arrive(ready(next));
    advance();
  }

  __device__ Stage next_full() {
    const Stage next = stage(index_);
    ptx::mbarrier_wait(next.full, parity_);
    if (kLayout.helper_warps) ptx::mbarrier_wait(ready(next), parity_);
    advance();
    return next;
  }

  // Each warp answers for itself, or a slow one could miss a whole lap.
  __device__ static void release(const Stage& used) {
    const int lane = threadIdx.x % 32;
    if (lane >= kCluster) return;
    if constexpr (kCluster > 1) {
      ptx::mbarrier_arrive_remote(ptx::address_in_block(used.empty, lane));
    } else {
      ptx::mbarrier_arrive(used.empty);
    }
  }

  // Passes over the stages of the other consumer's tile.
  __device__ void skip(int steps) {
    const auto [laps, index] = stages_.divmod(index_ + steps);
    index_ = index;
    parity_ ^= laps & 1;
  }

  // A parity tells only two laps apart, so a consumer that skipped ahead must not look at the
  // ring until the other one has caught up.
  __device__ void await_turn(int consumer) {
    if constexpr (kLayout.take_turns) {
      ptx::mbarrier_wait(turn(consumer), turns_ ^ (consumer == 0));
      turns_ ^= 1;
    }
  }

  __device__ static void pass_turn(int consumer) {
    if constexpr (kLayout.take_turns) {
      __syncwarp();
      if (ptx::lane_index() == 0) ptx::mbarrier_arrive(turn(consumer ^ 1));
    }
  }

 private:
  __device__ static uint32_t barrier(int i) {
    return ptx::shared_base() + kLayout.barriers_start + 8 * i;
  }
  __device__ static uint32_t turn(int consumer) { return barrier(3 * kMost + consumer); }
  __device__ static uint32_t ready(const Stage& stage) { return stage.empty + 8 * kMost; }
  __device__ static Stage stage(int i) {
    const uint32_t a = ptx::shared_base() + i * kLayout.stage_bytes;
    return {a, a + kLayout.b_start, barrier(i), barrier(kMost + i)};
  }

  __device__ void advance() {
    if (++index_ == stages_.value) index_ = 0, parity_ ^= 1, has_lapped_ = true;
  }

  const FastDivisor& stages_;
  uint32_t index_ = 0, parity_ = 0, turns_ = 0;
  bool has_lapped_ = false;
};

}  // namespace jaxconv::cuda
