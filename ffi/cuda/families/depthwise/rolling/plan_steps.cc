#include "cuda/families/depthwise/rolling/plan_steps.h"

#include "core/error.h"

namespace jaxconv::cuda::rolling {
namespace {

using enum Steps::Body;

// Instructions for one value.
constexpr double kPrologueInstructions = 3, kCotangentInstructions = 6, kGateInstructions = 6;
constexpr double kStatisticsInstructions = 5.5, kKeptSumsInstructions = 1.5;
constexpr double kSegmentsInstructions = 1;

double activation_instructions(const Nonlinearity& activation, bool is_slope) {
  using enum Activation;
  const Activation kind = activation.kind;
  if (kind == kNone) return 0;
  return (kind == kRelu || kind == kRelu6 ? 1.5 : 8) * (is_slope ? 2 : 1);
}

// Beyond the common ones.
uint32_t steps_of(Steps::Body body, const Layout& layout) {
  const uint32_t segments = layout.is_series() * kSegmentsStep;
  const uint32_t on_input = kPrologueStep | layout.is_series() * kStateStep | segments;
  if (!layout.has_steps()) return 0;
  switch (body) {
    case kBasic:
      return 0;
    case kOfValue:
      return on_input | kKeptSumsStep | kStatisticsStep;
    case kOfInputGradient:
      return kCotangentStep | segments | layout.has_gate() * kGateStep;
    case kOfWeightGradient:
      return on_input | layout.weights_take_cotangent() * kCotangentStep;
  }
  __builtin_unreachable();
}

Steps::Body body_for(const Problem& problem) {
  const Fusion& fusion = problem.fusion;
  if (!fusion.steps() && fusion.epilogue.activation.kind <= Activation::kGelu) return kBasic;
  if (problem.operation == Operation::kBackwardWeight) return kOfWeightGradient;
  return fusion.input == Place::kResult ? kOfInputGradient : kOfValue;
}

}  // namespace

Steps describe_steps(const Problem& problem, const Layout& layout) {
  const Fusion& fusion = problem.fusion;
  const Steps::Body body = body_for(problem);
  require(body == kBasic || !problem.is_transposed() ||
              (layout.stride() == 1 && body != kOfWeightGradient),
          "cannot fuse these steps of a transposed layer");
  require_steps(fusion, kCommonSteps | steps_of(body, layout));
  require(!fusion.has(kState) || problem.state_frames() < layout.filter_width(),
          "takes a state that is shorter than the filter");
  require(!fusion.has(kOutputScale) || fusion.cotangent_activation.kind == Activation::kNone,
          "cannot take a cotangent back through both statistics and an activation");
  require(body != kOfInputGradient || !fusion.has(kResidual) ||
              (layout.has_gate() && !fusion.has(kGateStep)),
          "has no room for a residual beside these steps");
  require(body == kBasic || problem.batch * problem.output_channels <= kMaxCount,
          "fuses steps for fewer than 2^31 images times channels");

  const auto affine = [&](Fused scale, Nonlinearity activation) {
    return Affine{.image_stride = fusion.per_image[scale] ? int(problem.output_channels) : 0,
                  .activation = activation};
  };
  return {.body = body,
          .has_prologue = fusion.has(kPrologueStep),
          .has_cotangent = fusion.has(kCotangentStep),
          .prologue = affine(kInputScale, fusion.prologue.activation),
          .frames = fusion.has(kState) ? int(problem.state_frames()) : 0,
          .cotangent = affine(kOutputScale, fusion.cotangent_activation)};
}

StepCosts::StepCosts(const Problem& problem) {
  const Fusion& fusion = problem.fusion;
  const Nonlinearity& prologue = fusion.prologue.activation;
  source = fusion.has(kPrologueStep) *
           (kPrologueInstructions + activation_instructions(prologue, false));
  result = fusion.has(kGateStep) * (kGateInstructions + activation_instructions(prologue, true)) +
           fusion.has(kStatisticsStep) * kStatisticsInstructions +
           fusion.has(kKeptSumsStep) * kKeptSumsInstructions +
           fusion.has(kSegmentsStep) * kSegmentsInstructions;
  (problem.operation == Operation::kBackwardWeight ? result : source) +=
      fusion.has(kCotangentStep) *
      (kCotangentInstructions + activation_instructions(fusion.cotangent_activation, true));
}

void Mergings::bind(Steps& steps, const Buffers& buffers) const {
  const auto bind = [&]<class T>(T*& pointer, Fused tensor) {
    pointer = static_cast<T*>(buffers.fused[tensor]);
  };
  bind(steps.prologue.scale, kInputScale), bind(steps.prologue.shift, kInputShift);
  bind(steps.cotangent.scale, kOutputScale), bind(steps.cotangent.shift, kOutputShift);
  bind(steps.state, kState), bind(steps.segments, kSegments);
  bind(steps.saved, kSaved), bind(steps.kept_cotangent, kKeptCotangent);
  bind(steps.gated_input, kInput);
  steps.statistics = statistics.partials(buffers);
  steps.bias_gradient = bias_gradient.partials(buffers);
  steps.gate_sums = gate_sums.partials(buffers);
}

}  // namespace jaxconv::cuda::rolling
