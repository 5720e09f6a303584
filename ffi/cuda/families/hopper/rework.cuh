// The steps on load. A fourth warpgroup rewrites A in place, between TMA and wgmma:
//
//   source --TMA--> stage --ld.shared--> runs --steps--> rounded --st.shared--> stage --wgmma-->
//                                   second ---^            +--> kept, and its sum
//
// Padding has landed as zeros, and is left alone.
#pragma once

#include "cuda/common/ptx/shared.cuh"
#include "cuda/families/hopper/column_sums.cuh"
#include "cuda/families/hopper/sight.cuh"

namespace jaxconv::cuda::hopper {

// A thread's share of one load: a run of its channels, in one row of each pass. `Steps` does the
// arithmetic: see value_steps.cuh.
template <Layout kLayout, class Steps>
class Reworker {
  static constexpr Passes kPasses = kLayout.passes();
  static constexpr int kRowLanes = kPasses.row_lanes(), kRuns = kLayout.runs_reworked();

 public:
  __device__ Reworker(const Rework& rework, int first_channel, int warp)
      : rework_(rework),
        channel_(first_channel + ptx::lane_index() % kRowLanes * kRun),
        warp_(warp) {}

  // For a helper warp, before its first tile. The lane that clears a sum is the one that adds to
  // it.
  __device__ static void clear_sums(const Rework& rework, int warp) {
    const int lane = ptx::lane_index();
    if (!rework.sums.data || lane >= kRowLanes) return;
#pragma unroll 1
    for (int channel = lane * kRun; channel < rework.channels; channel += kRowLanes * kRun) {
      store_run(part_of(rework, warp) + channel, {});
    }
  }

  // Each pixel of the source is loaded many times. Just one of those loads `keeps` it.
  __device__ void rewrite(uint32_t rows, const SightOf<kLayout>& sight, int image, bool keeps) {
    constexpr int kPassBytes = kPasses.block_rows() * kPasses.span;
    const uint32_t own = rows + swizzled((warp_ * 32 + ptx::lane_index()) * 16, kPasses.span);
    const bool has_run = channel_ < rework_.channels;
#pragma unroll 1
    for (int first = 0; first < kPasses.count(); first += kRuns) {
      Runs<kRuns> runs{rework_.channels, has_run ? channel_ : 0};
      uint4 bits[kRuns] = {}, second[kRuns] = {};
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const int pixel = sight.pixel(first + i);
        runs.pixels[i] = has_run ? pixel : -1;
        if (runs.is_inside(i)) bits[i] = ptx::load_shared_16(own + (first + i) * kPassBytes);
      }
      if (kLayout.reads_second() && rework_.second) runs.load(rework_.second, second);

      float values[kRuns * kRun];
      runs.unpack(bits, values);
      Steps::template apply<kLayout.reads_second()>(rework_, image, runs, second, values);
      runs.round(values, bits);
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (runs.is_inside(i)) ptx::store_shared_words(own + (first + i) * kPassBytes, bits[i]);
        if (sight.is_halo(first + i)) runs.pixels[i] = -1;
      }

      if (keeps && rework_.kept) runs.store(rework_.kept, bits);
      if (keeps && has_sums()) {
        runs.unpack(bits, values);
        sum_.add(runs, [&](int i) { return values[i]; });
      }
    }
  }

  // After a load that it has kept.
  __device__ void hand_in_sums() {
    if (!has_sums()) return;
    sum_.gather();
    if (ptx::lane_index() >= kRowLanes || channel_ >= rework_.channels) return;
    float* place = part_of(rework_, warp_) + channel_;
    Run total;
    load_vector<Dtype::kFloat32>(total, reinterpret_cast<const char*>(place));
#pragma unroll
    for (int j = 0; j < kRun; ++j) total[j] += sum_.sums[j];
    store_run(place, total);
  }

 private:
  __device__ bool has_sums() const { return Steps::kSums && rework_.sums.data; }

  __device__ static float* part_of(const Rework& rework, int warp) {
    return rework.sums.at(0, blockIdx.x * kWarpgroupWarps + warp, 0);
  }

  const Rework& rework_;
  const int channel_, warp_;
  ColumnSum<kRowLanes> sum_;
};

}  // namespace jaxconv::cuda::hopper
