// The ring of stages between producers and consumers. Barriers and their parities stay in here.
#pragma once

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
  static constexpr int kStages = kLayout.stages;
  static constexpr int kCluster = kLayout.cluster;

 public:
  // For the whole block. No thread returns before all the cluster's barriers are ready.
  __device__ Ring() {
    if (threadIdx.x == 0) {
      // Each block fills part of its peers' stages, so it must hear from their warps too.
      constexpr int kReaders =
          kCluster * kLayout.consumer_warps * (kLayout.ping_pong ? 1 : kLayout.consumers);
      for (int i = 0; i < kStages; ++i) {
        ptx::mbarrier_init(stage(i).full, 1);
        ptx::mbarrier_init(stage(i).empty, kReaders);
      }
      for (int i = 0; i < kLayout.consumers; ++i)
        ptx::mbarrier_init(turn(i), kLayout.consumer_warps);
      ptx::fence_mbarrier_init();
    }
    kCluster > 1 ? ptx::cluster_sync() : __syncthreads();
  }

  // For producers. The one that `announces` tells the stage how many bytes to expect from all.
  __device__ Stage next_empty(bool announces) {
    const Stage next = stage(index_);
    ptx::mbarrier_wait(next.empty, parity_ ^ 1);
    if (announces) ptx::mbarrier_arrive_expecting(next.full, kLayout.transaction_bytes);
    advance();
    return next;
  }

  // A block may not exit while its peers can still arrive on its barriers.
  __device__ void drain() {
    if constexpr (kCluster > 1) {
      for (int i = 0; i < kStages; ++i) next_empty(/*announces=*/false);
    }
  }

  __device__ Stage next_full() {
    const Stage next = stage(index_);
    ptx::mbarrier_wait(next.full, parity_);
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
    const uint32_t ahead = index_ + steps;
    index_ = ahead % kStages;
    parity_ ^= ahead / kStages % 2;
  }

  // A parity tells only two laps apart, so a consumer that skipped ahead must not look at the
  // ring until the other one has caught up.
  __device__ void await_turn(int consumer) {
    if constexpr (kLayout.ping_pong) {
      ptx::mbarrier_wait(turn(consumer), turns_ ^ (consumer == 0));
      turns_ ^= 1;
    }
  }

  __device__ static void pass_turn(int consumer) {
    if constexpr (kLayout.ping_pong) {
      __syncwarp();
      if (ptx::lane_index() == 0) ptx::mbarrier_arrive(turn(consumer ^ 1));
    }
  }

 private:
  __device__ static uint32_t barrier(int i) {
    return ptx::shared_base() + kLayout.barriers_start + 8 * i;
  }
  __device__ static uint32_t turn(int consumer) { return barrier(2 * kStages + consumer); }
  __device__ static Stage stage(int i) {
    const uint32_t a = ptx::shared_base() + i * kLayout.stage_bytes;
    return {a, a + kLayout.b_start, barrier(i), barrier(kStages + i)};
  }

  __device__ void advance() {
    if (++index_ == kStages) index_ = 0, parity_ ^= 1;
  }

  uint32_t index_ = 0, parity_ = 0, turns_ = 0;
};

}  // namespace jaxconv::cuda
