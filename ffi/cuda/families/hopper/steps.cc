#include "cuda/families/hopper/steps.h"

#include "core/error.h"
#include "cuda/planning/machine_model.h"
#include "cuda/planning/split.h"

namespace jaxconv::cuda::hopper {
namespace {

uint32_t own_steps(Fuses fuses) {
  switch (fuses) {
    case Fuses::kNoMore:
      return 0;
    case Fuses::kValue:
      return kPrologueStep | kKeptInputStep | kStateStep | kKeptSumsStep | kNormStep |
             kStatisticsStep;
    case Fuses::kInputGradient:
      return kCotangentStep | kGateStep | kKeptInputStep;
    case Fuses::kWeightGradient:
      return kPrologueStep;
  }
  __builtin_unreachable();
}

bool is_input_gradient(const Fusion& fusion) { return fusion.input == Place::kResult; }

const Nonlinearity& activation_on_load(const Fusion& fusion) {
  return is_input_gradient(fusion) ? fusion.cotangent_activation : fusion.prologue.activation;
}

Affine affine_of(const Problem& problem, const Buffers& buffers, Fused scale, Fused shift,
                 int64_t channels) {
  return {static_cast<const float*>(buffers.fused[scale]),
          static_cast<const float*>(buffers.fused[shift]),
          problem.fusion.per_image[scale] ? int(channels) : 0};
}

// What one warp takes for a run, by the instructions that it issues. Nothing here has been timed.
constexpr double kRunCycles = 36;      // Finding it, loading, rounding and storing it.
constexpr double kOperandCycles = 12;  // For each per-channel operand.
constexpr double kTensorCycles = 24;   // For each further tensor that it reads or writes.
constexpr double kSumCycles = 24;      // For each sum over pixels or channels.
constexpr double kBatchCycles = 200;   // The branches and latencies of a batch of runs.

double activation_cycles(const Nonlinearity& activation) {
  switch (activation.kind) {
    case Activation::kNone:
      return 0;
    case Activation::kRelu:
      return kRun;
    case Activation::kRelu6:
    case Activation::kLeakyRelu:
    case Activation::kHardSwish:
      return 3 * kRun;
    case Activation::kSilu:
    case Activation::kGelu:
    case Activation::kElu:
    case Activation::kTanh:
    case Activation::kSigmoid:
    case Activation::kExactGelu:
      return 2 * kRun * kSpecialFunctionCycles;
  }
  __builtin_unreachable();
}

}  // namespace

void require_own_steps(const Problem& problem, const Variant& variant) {
  const Fusion& fusion = problem.fusion;
  const uint32_t own = own_steps(variant.fuses);
  require_steps(fusion, common_steps(problem) | own);
  if (!own) return;
  require(fusion.steps() & own, "is for calls with more steps");
  require(is_input_gradient(fusion) == (variant.fuses == Fuses::kInputGradient),
          "is for a layer's other calls");
  require(fusion.input != Place::kRhs, "fuses no prologue in a transposed layer");
  if (!variant.has_slabs()) return;
  require(problem.groups == 1, "takes one group, not ", problem.groups);
  require(problem.result_dtype == problem.lhs_dtype, "writes only its operands' type");
  require(variant.reads_second() || !fusion.has(kInputResidual), "cannot fuse an input residual");
  const Activation behind = fusion.cotangent_activation.kind;
  require(!fusion.has(kOutputScale) || behind == Activation::kNone || behind == Activation::kRelu,
          "fuses the cotangent of statistics only behind relu or no activation");
}

int pieces_of_image(const Problem& problem, int64_t rows, int size) {
  require(problem.batch == 1 || rows / problem.batch % size == 0,
          "tells images apart only if each fills whole tiles");
  return ceil_div(rows / problem.batch, size);
}

Rework rework_of(const Problem& problem, const Gather& source, int64_t channels) {
  const auto& [d, h, w] = source.axes;
  return {.is_needed = problem.fusion.has(kPrologueStep) || problem.fusion.has(kCotangentStep),
          .images = source.images,
          .sizes = {d.source_size, h.source_size, w.source_size},
          .channels = int(channels),
          .activation = activation_on_load(problem.fusion)};
}

void place_tensors(Rework& rework, const Problem& problem, const Buffers& buffers) {
  if (!rework.is_needed) return;
  require_aligned_channels(buffers);
  if (is_input_gradient(problem.fusion)) {
    rework.affine = affine_of(problem, buffers, kOutputScale, kOutputShift, rework.channels);
    rework.second = buffers.fused[kSaved];
    rework.kept = buffers.fused[kKeptCotangent];
  } else {
    rework.affine = affine_of(problem, buffers, kInputScale, kInputShift, rework.channels);
    rework.second = buffers.fused[kInputResidual];
    rework.kept = buffers.fused[kKeptInput];
  }
}

Normalising norm_of(const Problem& problem, const Buffers& buffers) {
  return {.affine = affine_of(problem, buffers, kNormScale, kNormBias, 0),
          .centres = problem.fusion.epilogue.norm == Norm::kLayer,
          .epsilon = problem.fusion.epilogue.epsilon,
          .per_channel = 1.f / problem.result_channels()};
}

Gate gate_of(const Problem& problem, const Buffers& buffers) {
  if (!problem.fusion.has(kGateStep)) return {};
  return {
      .input = buffers.fused[kInput],
      .input_residual = buffers.fused[kInputResidual],
      .residual_gradient = buffers.fused[kResidualGradient],
      .affine = affine_of(problem, buffers, kInputScale, kInputShift, problem.result_channels()),
      .activation = problem.fusion.prologue.activation};
}

// XLA aligns every buffer so, and an instance is a whole number of runs.
void require_aligned_channels(const Buffers& buffers) {
  require(are_steps_aligned(buffers), "the tensors of the steps must be aligned to 16 bytes");
}

double reworking_cycles(const Fusion& fusion, const Layout& layout) {
  const bool back = is_input_gradient(fusion);
  if (!fusion.has(back ? kCotangentStep : kPrologueStep)) return 0;
  const bool has_second = fusion.has(back ? kSaved : kInputResidual);
  const double run = kRunCycles + kOperandCycles * fusion.has(back ? kOutputScale : kInputScale) +
                     kTensorCycles * has_second + activation_cycles(activation_on_load(fusion));
  const int runs = layout.runs_reworked();
  return ceil_div(layout.passes().count(), runs) *
         (kBatchCycles + has_second * kL2LatencyCycles + runs * run);
}

double finishing_cycles(const Fusion& fusion, const Layout& layout, int runs_at_once) {
  const auto count = [&](auto... tensors) { return (fusion.has(tensors) + ...); };
  const bool gates = fusion.has(kGateStep);
  const int read = count(kResidual) + gates * count(kInput, kInputResidual);
  const double run =
      kRunCycles + kTensorCycles * (read + count(kKeptSums, kResidualGradient, kKeptOutput)) +
      kOperandCycles * (count(kBias, kScale, kNormScale, kResultQuantum, kResultZeroPoint) +
                        2 * gates * count(kInputScale)) +
      kSumCycles * (count(kMean, kVariance, kScaleGradient, kNormScale) +
                    (fusion.epilogue.norm == Norm::kLayer)) +
      activation_cycles(gates ? fusion.prologue.activation : fusion.epilogue.activation);
  const int runs = layout.fragments() * kWarpRows * layout.slab().row_lanes() / 32;
  return runs * run + runs / runs_at_once * (kBatchCycles + (read > 0) * kL2LatencyCycles);
}

}  // namespace jaxconv::cuda::hopper
