#include "core/fusion.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/problem.h"

namespace jaxconv {
namespace {

// In the order of their bits.
constexpr std::array kStepNames = {"a prologue",
                                   "a kept or added input",
                                   "pad modes",
                                   "a state",
                                   "segments",
                                   "a scale",
                                   "a late residual",
                                   "kept sums",
                                   "a norm",
                                   "statistics",
                                   "a cotangent",
                                   "a gate",
                                   "a scale for each image",
                                   "quantising",
                                   "a zero point",
                                   "requantising",
                                   "a peak"};
static_assert(kPeakStep == 1 << (kStepNames.size() - 1));

}  // namespace

uint32_t Fusion::steps() const {
  // A tensor or an option that implied no step would be ignored by every kernel.
  static_assert(kFusedTensors.size() == kPeak + 1, "say which step a new tensor implies");
  [[maybe_unused]] const auto& [activation, residual_is_late, norm, epsilon] = epilogue;
  const auto any = [&](auto... tensors) { return (has(tensors) || ...); };
  const bool changes_input = prologue.activation.kind != Activation::kNone ||
                             any(kInputScale, kInputResidual, kKeptInput, kResidualGradient);
  return (input == Place::kResult ? kGateStep : kPrologueStep) * changes_input |
         kKeptInputStep * any(kKeptInput, kInputResidual, kResidualGradient) |
         kPadModesStep * (pad_modes != decltype(pad_modes){}) | kStateStep * has(kState) |
         kSegmentsStep * has(kSegments) | kScaleStep * has(kScale) |
         kLateResidualStep * residual_is_late | kKeptSumsStep * has(kKeptSums) |
         kNormStep * (norm != Norm::kNone) | kStatisticsStep * has(kMean) |
         kCotangentStep * any(kSaved, kKeptCotangent, kBiasGradient) |
         kImageScaleStep * per_image[kScale] | kQuantiseStep * has(kInputQuantum) |
         kZeroPointStep * has(kInputZeroPoint) | kRequantiseStep * has(kResultQuantum) |
         kPeakStep * has(kPeak);
}

void require_steps(const Fusion& fusion, uint32_t known) {
  if (const uint32_t unknown = fusion.steps() & ~known) {
    require(false, "cannot fuse ", kStepNames[std::countr_zero(unknown)]);
  }
}

void check_steps(const Problem& problem) {
  const Fusion& fusion = problem.fusion;
  const auto name = [](Fused tensor) { return kFusedTensors[tensor].name; };
  const auto needs = [&](Fused tensor, Fused other) {
    require(!fusion.has(tensor) || fusion.has(other), name(tensor), " needs ", name(other));
    require(!fusion.has(tensor) || fusion.per_image[tensor] == fusion.per_image[other],
            name(tensor), " needs the shape of ", name(other));
  };
  for (auto [one, other] : {std::pair{kInputScale, kInputShift},
                            {kNormScale, kNormBias},
                            {kOutputScale, kOutputShift},
                            {kMean, kVariance},
                            {kResultQuantum, kResultZeroPoint},
                            {kScaleGradient, kShiftGradient}}) {
    needs(one, other), needs(other, one);
  }
  needs(kScaleGradient, kInputScale);
  needs(kResidualGradient, kInputResidual);

  const bool to_weights = problem.operation == Operation::kBackwardWeight;
  const bool to_input = fusion.input == Place::kResult;
  const auto only_if = [&](bool allowed, const char* call, auto... tensors) {
    for (Fused tensor : {tensors...}) {
      require(allowed || !fusion.has(tensor), call, " takes no ", name(tensor));
    }
  };
  require(fusion.input != (to_weights ? Place::kResult : Place::kRhs), "the input cannot be w");
  require(!to_weights || (fusion.epilogue == Fusion::Epilogue{} && !fusion.has(kResidual) &&
                          !fusion.has(kBias)),
          "backward-weight takes no bias, residual or activation");
  require(!to_input || fusion.epilogue == Fusion::Epilogue{}, "a gradient takes no epilogue");
  only_if(!to_weights && !to_input, "a gradient", kBias, kScale, kNormScale, kKeptInput, kKeptSums,
          kMean, kInputQuantum, kInputZeroPoint, kResultQuantum, kPeak);
  only_if(to_weights || to_input, "a layer's value", kSaved, kKeptCotangent, kBiasGradient);
  only_if(!to_input, "the input's gradient", kState);
  only_if(to_input, "a call that reads the input", kInput, kResidualGradient, kScaleGradient);

  require(fusion.has(kInput) == fusion.has(kGateStep), "a gate needs the input, and nothing else");
  require(fusion.has(kSaved) ==
              (fusion.has(kOutputScale) || fusion.cotangent_activation.kind != Activation::kNone),
          "saved goes with output_scale or with the cotangent's activation");
  require(fusion.has(kNormScale) == fusion.has(kNormStep), "norm_scale goes with a norm");
  require(fusion.has(kResidual) || !fusion.epilogue.residual_is_late, "no residual can be late");

  require(fusion.has(kResultQuantum) || !fusion.has(kKeptOutput), "kept_output needs a quantum");

  const Axis& first = problem.first_axis();
  const bool is_plain = fusion.pad_modes[kMaxRank - problem.rank] == PadMode::kConstant;
  require(is_plain || !(fusion.has(kState) || fusion.has(kSegments)),
          "a state and segments need the constant pad mode on the first axis");
  require(!fusion.has(kSegments) || (first.stride == 1 && first.input == first.output),
          "segments need as many outputs as inputs, and a stride of 1, on the first axis");
}

}  // namespace jaxconv
