// The steps of the input's gradient, in the fused kernels: those of the cotangent on load, and the
// gate after the multiplication. The classes are the twins of those in value_steps.cuh.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/families/hopper/arguments.h"
#include "cuda/families/hopper/column_sums.cuh"

namespace jaxconv::cuda::hopper {

struct CotangentSteps {
  static constexpr bool kSums = true;

  template <bool kReadsSecond, int kRuns>
  __device__ static void apply(const Rework& rework, int image, const Runs<kRuns>& runs,
                               const uint4 (&saved)[kRuns], float (&values)[kRuns * kRun]) {
    if (!kReadsSecond || !rework.second) return;
    // Registers hold no copy of the activation's output, so with an affine it is relu or none.
    if (rework.affine.scale) {
      const AffineRun affine(rework.affine, image, runs.channel);
      const float least = rework.activation.kind == Activation::kRelu ? 0 : -INFINITY;
      runs.for_each(saved,
                    [&](int i, float value) { values[i] += affine(i, max_or_nan(value, least)); });
    }
    if (rework.activation.kind == Activation::kNone) return;
    float inputs[kRuns * kRun];
    runs.unpack(saved, inputs);
    times_slope(rework.activation, values, inputs);
  }
};

template <int kRowLanes>
class GateSteps {
 public:
  using OnLoad = CotangentSteps;

  __device__ static void for_each_operand(const FusedArguments& a, auto visit) {
    visit(a.output.epilogue.residual), visit(a.gate.input), visit(a.gate.input_residual);
  }

  template <int kRuns>
  __device__ void finish(const FusedArguments& a, const auto& tile, const Runs<kRuns>& runs,
                         float (&sums)[kRuns * kRun]) {
    const Gate& gate = a.gate;
    const void* residual = a.output.epilogue.residual;
    uint4 added[kRuns] = {}, input[kRuns] = {}, input_residual[kRuns] = {};
    if (residual) runs.load(residual, added);
    if (gate.input) runs.load(gate.input, input);
    if (gate.input_residual) runs.load(gate.input_residual, input_residual);

    if (residual) runs.add(added, sums);
    float values[kRuns * kRun];
    if (gate.activation.kind != Activation::kNone) {
      runs.unpack(input, values);
      if (gate.affine.scale) AffineRun(gate.affine, tile.image(), runs.channel).apply(values);
      if (gate.input_residual) runs.add(input_residual, values);
      times_slope(gate.activation, sums, values);
    }
    if (gate.residual_gradient) runs.store_rounded(gate.residual_gradient, sums);
    if (a.tally.partials.data) {
      runs.unpack(input, values);
      of_scale_.add(runs, [&](int i) { return sums[i] * values[i]; });
      of_shift_.add(runs, [&](int i) { return sums[i]; });
    }
    if (gate.affine.scale) {
      const AffineRun affine(gate.affine, tile.image(), runs.channel);
#pragma unroll
      for (int i = 0; i < kRuns * kRun; ++i) sums[i] *= affine.scale[i % kRun];
    }
    runs.store_rounded(a.output.epilogue.result, sums);
  }

  __device__ void hand_in(auto write) {
    of_scale_.gather(), of_shift_.gather();
    write(0, of_scale_.sums), write(1, of_shift_.sums);
    of_scale_ = of_shift_ = {};
  }

 private:
  ColumnSum<kRowLanes> of_scale_, of_shift_;
};

}  // namespace jaxconv::cuda::hopper
