// What is fused into a convolution, apart from any kernel. A step whose tensors are absent is left
// out. The layer computes its output from its input, as forward or as backward-data:
//
//   prologue    u = input * input_scale + input_shift + input_residual
//               a = kept_input = round(prologue.activation(u))
//   boundary    a goes on past its edges, by the pad modes or the state, or else as zeros
//               s = convolve(a, w), without the terms that join two segments
//   epilogue    z = s * scale + bias + residual;  kept_sums = round(z)
//               output = round(activation(norm(z) * norm_scale + norm_bias) + late residual)
//   statistics  mean and variance of the rounded output
//
// Its two gradients are calls too. They take dy, the output's cotangent, and may fuse:
//
//   cotangent   g = dy + activation(saved) * output_scale + output_shift
//               dz = kept_cotangent = round(g * activation'(saved));  bias_gradient = sum(dz)
//
// The weight gradient multiplies dz by a, for which it applies prologue and boundary again. The
// input's gradient multiplies dz by w, and takes those sums back through the prologue:
//
//   gate        du = (sums + residual) * prologue.activation'(u);  residual_gradient = round(du)
//               result = round(du * input_scale)
//               scale_gradient = sum(du * input);  shift_gradient = sum(du)
//
// A quantised layer has w in 8 bits, and is only ever a value. Sums of int8 are exact:
//
//   quantise    q = to_8_bits(input * (1 / input_quantum) + input_zero_point), or the input itself
//   zero point  a = q - input_zero_point
//   requantise  result = to_8_bits(output * (1 / result_quantum) + result_zero_point)
//               kept_output = round(output)
//   peak        the largest magnitude of the rounded output, or NaN if it has one
//
// to_8_bits rounds to nearest even and saturates; in int8, NaN becomes zero. The zero point of the
// input is an int8, held in a float. An int32 result is s itself, which wraps as in lax.
//
// All other arithmetic is float32. A planner names the steps that it knows with `require_steps`,
// and lowering runs the others apart.
#pragma once

#include <array>
#include <compare>
#include <optional>

#include "core/types.h"

namespace jaxconv {

// An operand or a result that a call has only if it fuses the step that needs it.
struct FusedTensor {
  enum class Role { kOperand, kResult };
  // Whose shape it follows: the layer's input or output, or the call's result.
  enum class Of { kInput, kOutput, kResult };
  enum class Shape {
    kPerChannel,        // [channels], of any dtype.
    kFloatPerChannel,   // float32[channels].
    kFloatPerImage,     // float32[batch, channels], or [channels] for the whole batch.
    kWhole,             // The same shape and dtype, before any requantising. Never the same memory.
    kFrames,            // Like kWhole, but of any length along the first spatial axis.
    kFloatPerPosition,  // float32[batch, first spatial axis].
  };

  const char* name;
  Role role;
  Of of;
  Shape shape;

  bool is_result() const { return role == Role::kResult; }
};

// Checking a call and finding its buffers both follow from these rows. A call has its arrays in
// this order, so a new row goes at the end.
// clang-format off
#define JAXCONV_FUSED_TENSORS(ROW)                                                  \
  ROW(kBias,             "bias",              kOperand, kResult, kPerChannel)       \
  ROW(kResidual,         "residual",          kOperand, kResult, kWhole)            \
  ROW(kScale,            "scale",             kOperand, kResult, kFloatPerImage)    \
  ROW(kNormScale,        "norm_scale",        kOperand, kResult, kFloatPerChannel)  \
  ROW(kNormBias,         "norm_bias",         kOperand, kResult, kFloatPerChannel)  \
  ROW(kInputScale,       "input_scale",       kOperand, kInput,  kFloatPerImage)    \
  ROW(kInputShift,       "input_shift",       kOperand, kInput,  kFloatPerImage)    \
  ROW(kInputResidual,    "input_residual",    kOperand, kInput,  kWhole)            \
  ROW(kState,            "state",             kOperand, kInput,  kFrames)           \
  ROW(kSegments,         "segments",          kOperand, kInput,  kFloatPerPosition) \
  ROW(kInput,            "input",             kOperand, kInput,  kWhole)            \
  ROW(kSaved,            "saved",             kOperand, kOutput, kWhole)            \
  ROW(kOutputScale,      "output_scale",      kOperand, kOutput, kFloatPerImage)    \
  ROW(kOutputShift,      "output_shift",      kOperand, kOutput, kFloatPerImage)    \
  ROW(kKeptInput,        "kept_input",        kResult,  kInput,  kWhole)            \
  ROW(kKeptSums,         "kept_sums",         kResult,  kResult, kWhole)            \
  ROW(kMean,             "mean",              kResult,  kResult, kFloatPerImage)    \
  ROW(kVariance,         "variance",          kResult,  kResult, kFloatPerImage)    \
  ROW(kKeptCotangent,    "kept_cotangent",    kResult,  kOutput, kWhole)            \
  ROW(kBiasGradient,     "bias_gradient",     kResult,  kOutput, kFloatPerChannel)  \
  ROW(kResidualGradient, "residual_gradient", kResult,  kInput,  kWhole)            \
  ROW(kScaleGradient,    "scale_gradient",    kResult,  kInput,  kFloatPerImage)    \
  ROW(kShiftGradient,    "shift_gradient",    kResult,  kInput,  kFloatPerImage)    \
  ROW(kInputQuantum,     "input_quantum",     kOperand, kInput,  kFloatPerImage)    \
  ROW(kInputZeroPoint,   "input_zero_point",  kOperand, kInput,  kFloatPerChannel)  \
  ROW(kResultQuantum,    "result_quantum",    kOperand, kResult, kFloatPerImage)    \
  ROW(kResultZeroPoint,  "result_zero_point", kOperand, kResult, kFloatPerImage)    \
  ROW(kKeptOutput,       "kept_output",       kResult,  kResult, kWhole)            \
  ROW(kPeak,             "peak",              kResult,  kResult, kFloatPerImage)
// clang-format on

#define JAXCONV_ROW(enumerator, ...) enumerator,
enum Fused { JAXCONV_FUSED_TENSORS(JAXCONV_ROW) };
#undef JAXCONV_ROW

#define JAXCONV_ROW(enumerator, name, role, of, shape) \
  FusedTensor{name, FusedTensor::Role::role, FusedTensor::Of::of, FusedTensor::Shape::shape},
inline constexpr std::array kFusedTensors = {JAXCONV_FUSED_TENSORS(JAXCONV_ROW)};
#undef JAXCONV_ROW

// Indexed by Fused.
template <class T>
using PerFusedTensor = std::array<T, kFusedTensors.size()>;

// Exported programs store the numbers of these three.
enum class Place : int32_t { kLhs, kRhs, kResult };
enum class PadMode : int32_t { kConstant, kReflect, kEdge, kWrap };  // As in jnp.pad.
enum class Norm : int32_t { kNone, kRms, kLayer };                   // Over a pixel's channels.

// What a kernel may or may not fuse. Every kernel has the bias, the residual and the activations.
enum Step : uint32_t {
  kPrologueStep = 1 << 0,
  kKeptInputStep = 1 << 1,  // kept_input or input_residual, in a prologue or a gate.
  kPadModesStep = 1 << 2,
  kStateStep = 1 << 3,
  kSegmentsStep = 1 << 4,
  kScaleStep = 1 << 5,
  kLateResidualStep = 1 << 6,
  kKeptSumsStep = 1 << 7,
  kNormStep = 1 << 8,
  kStatisticsStep = 1 << 9,
  kCotangentStep = 1 << 10,
  kGateStep = 1 << 11,
  kImageScaleStep = 1 << 12,  // The scale differs from image to image.
  kQuantiseStep = 1 << 13,
  kZeroPointStep = 1 << 14,
  kRequantiseStep = 1 << 15,
  kPeakStep = 1 << 16,
};

// What a call says of its steps, beyond what a tensor's presence implies.
struct StepOptions {
  struct Prologue {
    Nonlinearity activation;

    auto operator<=>(const Prologue&) const = default;
  };

  struct Epilogue {
    Nonlinearity activation;
    bool residual_is_late = false;
    Norm norm = Norm::kNone;
    float epsilon = 0;  // Added to the norm's mean square.

    auto operator<=>(const Epilogue&) const = default;
  };

  // Where the call has the layer's input. It is the result of the input's gradient, and rhs in the
  // weight gradient of a transposed layer. The output's cotangent is the operand that is left.
  Place input = Place::kLhs;
  Prologue prologue;
  std::array<PadMode, kMaxRank> pad_modes{};  // Of the input, for each of Problem::axes.
  Nonlinearity cotangent_activation;          // The layer's own, in a gradient.
  Epilogue epilogue;

  auto operator<=>(const StepOptions&) const = default;
};

struct Fusion : StepOptions {
  PerFusedTensor<std::optional<Dtype>> dtypes;  // Empty for a tensor that is absent.
  PerFusedTensor<bool> per_image{};             // Of those that are kFloatPerImage.

  bool has(Fused tensor) const { return dtypes[tensor].has_value(); }
  bool has(Step step) const { return steps() & step; }
  uint32_t steps() const;

  auto operator<=>(const Fusion&) const = default;
};

// Throws std::invalid_argument, naming a step of the fusion that is not among `known`.
void require_steps(const Fusion& fusion, uint32_t known);

}  // namespace jaxconv
