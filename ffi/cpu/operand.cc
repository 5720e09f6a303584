#include "cpu/operand.h"

#include <cstdlib>

#include "core/error.h"

namespace jaxconv::cpu {
namespace {

void take_prologue(Operand& input, const Fusion& fusion) {
  input.role = Operand::Role::kInput;
  input.changes = fusion.has(kInputScale) || fusion.has(kInputResidual) ||
                  fusion.prologue.activation.kind != Activation::kNone;
  input.is_kept = fusion.has(kKeptInput);
}

void take_cotangent_steps(Operand& cotangent, const Fusion& fusion) {
  cotangent.role = Operand::Role::kCotangent;
  cotangent.changes = fusion.has(kSaved);
  cotangent.is_kept = fusion.has(kKeptCotangent);
  cotangent.is_summed = fusion.has(kBiasGradient);
}

// How many positions before and after the layer's input reach its output.
std::pair<int64_t, int64_t> reach(const Axis& axis, bool is_transposed) {
  if (!is_transposed) {
    return {axis.padding_low,
            (axis.output - 1) * axis.stride + axis.window() - axis.padding_low - axis.input};
  }
  return {(axis.window() - 1 - axis.padding_low) / axis.stride,
          (axis.input - 1 + axis.padding_low) / axis.stride - (axis.output - 1)};
}

void take_boundary(Operand& input, Problem& problem) {
  const bool is_transposed = problem.is_transposed();
  input.modes = problem.fusion.pad_modes;
  double elements = double(problem.batch) * input.channels;
  for (int i = 0; i < kMaxRank; ++i) {
    Axis& axis = problem.axes[i];
    const auto [before, after] = reach(axis, is_transposed);
    const bool repeats = input.modes[i] != PadMode::kConstant;
    const bool has_state = problem.fusion.has(kState) && i == kMaxRank - problem.rank;
    if (repeats || has_state) input.low[i] = std::max<int64_t>(before, 0);
    if (repeats) input.high[i] = std::max<int64_t>(after, 0);
    (is_transposed ? axis.output : axis.input) += input.low[i] + input.high[i];
    axis.padding_low += input.low[i] * (is_transposed ? axis.stride : -1);
    elements *= is_transposed ? axis.output : axis.input;
  }
  require(elements < 0x1p56, "cannot fuse margins whose offsets would overflow");
}

}  // namespace

int64_t repeated(int64_t position, int64_t size, PadMode mode) {
  switch (mode) {
    case PadMode::kReflect:
      return size == 1 ? 0 : size - 1 - std::abs(modulo(position, 2 * size - 2) - (size - 1));
    case PadMode::kWrap:
      return modulo(position, size);
    case PadMode::kEdge:
    case PadMode::kConstant:
      break;
  }
  return std::clamp<int64_t>(position, 0, size - 1);
}

Operands add_margins(Problem& problem) {
  const Fusion& fusion = problem.fusion;
  const Operand x{.channels = problem.input_channels, .size = sizes(problem.axes, &Axis::input)};
  const Operand y{.channels = problem.output_channels, .size = sizes(problem.axes, &Axis::output)};
  Operands operands{problem.operation == Operation::kBackwardData ? y : x,
                    problem.operation == Operation::kBackwardWeight ? y : Operand{}};
  auto& [lhs, rhs] = operands;
  if (fusion.input != Place::kResult) {
    Operand& input = fusion.input == Place::kLhs ? lhs : rhs;
    take_prologue(input, fusion);
    take_boundary(input, problem);
  }
  if (fusion.has(kCotangentStep)) {
    take_cotangent_steps(fusion.input == Place::kLhs ? rhs : lhs, fusion);
  }
  return operands;
}

}  // namespace jaxconv::cpu
