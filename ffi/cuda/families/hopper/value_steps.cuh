// The steps of a layer's value, in the fused kernels: the prologue on load, and after the
// multiplication the common epilogue, with kept sums, a norm and statistics.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/families/hopper/arguments.h"
#include "cuda/families/hopper/column_sums.cuh"

namespace jaxconv::cuda::hopper {

struct PrologueSteps {
  static constexpr bool kSums = false;

  template <bool kReadsSecond, int kRuns>
  __device__ static void apply(const Rework& rework, int image, const Runs<kRuns>& runs,
                               const uint4 (&second)[kRuns], float (&values)[kRuns * kRun]) {
    if (rework.affine.scale) AffineRun(rework.affine, image, runs.channel).apply(values);
    if (kReadsSecond && rework.second) runs.add(second, values);
    activate(rework.activation, values);
  }
};

// A run of a per-channel operand. It stays in L1, which saves registers.
struct ChannelsInCache {
  const void* data;
  Dtype dtype;
  int channel;

  __device__ ChannelsInCache(const void* data, Dtype dtype, int channel)
      : data(data), dtype(dtype), channel(channel) {}
  __device__ ChannelsInCache(const ChannelsInCache& like, const void* data, Dtype dtype)
      : ChannelsInCache(data, dtype, like.channel) {}

  __device__ void load(Run& run) const {
    if (dtype == Dtype::kFloat32) return load_run(run, static_cast<const float*>(data) + channel);
    const uint16_t* first = static_cast<const uint16_t*>(data) + channel;
    const uint4 bits = __ldg(reinterpret_cast<const uint4*>(first));
    static_assert(kEveryFloat<Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat32>);
    dtype == Dtype::kFloat16
        ? load_vector<Dtype::kFloat16>(run, reinterpret_cast<const char*>(&bits))
        : load_vector<Dtype::kBfloat16>(run, reinterpret_cast<const char*>(&bits));
  }
};

// As EpilogueSteps wants them.
template <int kRuns>
struct RunsFragment {
  float (&sums)[kRuns * kRun];
  uint4 (&rounded)[kRuns];
  const Runs<kRuns>& runs;
  void* result;

  __device__ void for_each_channel(const ChannelsInCache& channels, auto step) const {
    Run run;
    channels.load(run);
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) step(sums[i], run[i % kRun]);
  }

  __device__ void for_each_element(const void* tensor, auto step) const {
    uint4 bits[kRuns];
    runs.load(tensor, bits);
    runs.for_each(bits, [&](int i, float value) { step(sums[i], value); });
  }

  __device__ void in_batches(auto body) const { body(*this); }

  __device__ void store() const {
    runs.round(sums, rounded);
    runs.store(result, rounded);
  }
};

// A row of the tile lies in `kRowLanes` neighbouring lanes.
template <int kRowLanes>
class ValueSteps {
 public:
  using OnLoad = PrologueSteps;

  // Those that are laid out like the result.
  __device__ static void for_each_operand(const FusedArguments& a, auto visit) {
    visit(a.output.epilogue.residual);
  }

  template <int kRuns>
  __device__ void finish(const FusedArguments& a, const auto&, const Runs<kRuns>& runs,
                         float (&sums)[kRuns * kRun]) {
    const Epilogue& epilogue = a.output.epilogue;
    uint4 rounded[kRuns];
    const EpilogueSteps<ChannelsInCache> common(epilogue, runs.channel);
    common.finish(RunsFragment<kRuns>{sums, rounded, runs, epilogue.result}, [&](auto&&) {
      if (epilogue.kept_sums) runs.store_rounded(epilogue.kept_sums, sums);
      if (a.norm.affine.scale) normalise(a.norm, runs, sums);
    });
    if (!a.tally.partials.data) return;
    runs.unpack(rounded, sums);
    moments_.add(runs, sums);
  }

  // Calls write(index, run) for each value of a part, and starts the next part.
  __device__ void hand_in(auto write) {
    moments_.gather();
    const float n = moments_.count;
    write(0, {n, n, n, n, n, n, n, n}), write(1, moments_.means), write(2, moments_.squares);
    moments_ = {};
  }

 private:
  template <int kRuns>
  __device__ static void normalise(const Normalising& norm, const Runs<kRuns>& runs,
                                   float (&sums)[kRuns * kRun]) {
    float means[kRuns];
    if (norm.centres) {
      average(norm, runs, means, [&](int i) { return sums[i]; });
#pragma unroll
      for (int i = 0; i < kRuns * kRun; ++i) sums[i] -= means[i / kRun];
    }
    average(norm, runs, means, [&](int i) { return sums[i] * sums[i]; });
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) sums[i] *= rsqrtf(means[i / kRun] + norm.epsilon);
    AffineRun(norm.affine, 0, runs.channel).apply(sums);
  }

  // Of term(i), over all the channels of each run's pixel.
  template <int kRuns>
  __device__ static void average(const Normalising& norm, const Runs<kRuns>& runs,
                                 float (&means)[kRuns], auto term) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kRun; ++j) sum += term(run * kRun + j);
      means[run] = runs.is_inside(run) ? sum * norm.per_channel : 0;
    }
#pragma unroll
    for (int distance = 1; distance < kRowLanes; distance *= 2) {
#pragma unroll
      for (float& mean : means) mean += __shfl_xor_sync(~0u, mean, distance);
    }
  }

  ColumnMoments<kRowLanes> moments_;
};

}  // namespace jaxconv::cuda::hopper
