#include "cuda/families/portable/plan_boundary.h"

#include <climits>

#include "core/error.h"
#include "cuda/common/phases.h"
#include "cuda/planning/plan.h"

namespace jaxconv::cuda {
namespace {

ExtendedAxis extended(int64_t size, PadMode mode, int64_t frames) {
  ExtendedAxis axis{.size = uint32_t(size), .frames = int(frames), .repeats = true};
  switch (size == 1 && mode == PadMode::kReflect ? PadMode::kEdge : mode) {
    case PadMode::kConstant:
      axis.repeats = false;
      break;
    case PadMode::kReflect:
      axis.start = size - 2;
      axis.period = FastDivisor(std::min<int64_t>(2 * size - 2, INT_MAX));
      break;
    case PadMode::kEdge:
      axis.start = size - 1;
      break;
    case PadMode::kWrap:
      axis.period = FastDivisor(size);
  }
  return axis;
}

// The positions that rows have along one axis. No margin reaches the inner ones.
struct Positions {
  int64_t begin, inner_begin, inner_end, end;

  Slab::Run all() const { return {FastDivisor(end - begin), int(begin)}; }
  Slab::Run inner() const { return {FastDivisor(inner_end - inner_begin), int(inner_begin)}; }
  Slab::Run outer() const {
    const int gap = inner_end - inner_begin;
    return {FastDivisor(end - begin - gap), int(begin), int(inner_begin), gap};
  }
};

// `before` and `after` say whether the input goes on past that edge.
Positions positions_along(const Problem& problem, const Axis& axis, bool before, bool after) {
  const int64_t count = PhasedAxis(problem.operation, axis).positions;
  if (!before && !after) return {0, 0, count, count};

  const auto [input, output, kernel, stride, dilation, padding] = axis;
  const int64_t reach = axis.window() - 1 - padding;  // The last of x under the first window.
  const int64_t overhang = (output - 1) * stride + reach - (input - 1);
  require(std::max({axis.window(), std::abs(padding), std::abs(overhang)}) < kMaxMargin / 2,
          "takes pad modes and a state with windows and padding below 2^28");
  if (problem.operation == Operation::kBackwardWeight && problem.is_transposed()) {
    const int64_t last = std::max(output - 1, (input - 1 + padding) / stride);
    return {before ? -std::max<int64_t>(0, reach / stride) : 0, 0, output,
            after ? last + 1 : output};
  }

  int64_t first = ceil_div(padding, stride), end = ceil_div(input - reach, stride);
  if (problem.operation == Operation::kBackwardData) {  // A position has `stride` pixels of x.
    const int64_t beyond = output * stride - padding;   // The first that y's far margin reaches.
    first = reach / stride, end = beyond < input ? beyond / stride : count;
  }
  first = before ? std::clamp<int64_t>(first, 0, count) : 0;
  return {0, first, after ? std::clamp(end, first, count) : count, count};
}

}  // namespace

BoundaryRows describe_boundary(const Problem& problem, Coverage coverage) {
  const Fusion& fusion = problem.fusion;
  require(fusion.input != Place::kResult || !fusion.has(kPadModesStep),
          "cannot fold the margins of a gradient");
  const bool to_x = problem.operation == Operation::kBackwardData;
  const bool to_w = problem.operation == Operation::kBackwardWeight;
  const bool extends_dense = to_w && problem.is_transposed();
  GemmBoundary boundary{.is_present = true,
                        .only_margins = coverage == Coverage::kBorder && to_w && !extends_dense,
                        .first_axis = kMaxRank - problem.rank};

  Positions positions[kMaxRank];
  double pixels = problem.batch, state_pixels = problem.batch;
  for (int i = 0; i < kMaxRank; ++i) {
    const Axis& axis = problem.axes[i];
    const PadMode mode = fusion.pad_modes[i];
    const int64_t frames =
        fusion.has(kState) && i == boundary.first_axis ? problem.state_frames() : 0;
    boundary.gathered.axes[i] = {.size = uint32_t(to_x ? axis.output : axis.input)};
    boundary.dense.axes[i] = {.size = uint32_t(axis.output)};
    ExtendedAxis& input = (extends_dense ? boundary.dense : boundary.gathered).axes[i];
    input = extended(input.size, mode, frames);
    positions[i] = positions_along(problem, axis, input.repeats || frames, input.repeats);
    pixels *= positions[i].end - positions[i].begin;
    state_pixels *= i == boundary.first_axis ? frames : input.size;
  }
  require(std::max(pixels, state_pixels) <= kMaxCount, "indexes at most ", kMaxCount,
          " pixels, margins included. Split the batch.");

  int rows = 0, slabs = 0;
  const auto add_slab = [&](auto run_along) {
    Slab& slab = boundary.slabs[slabs++] = {rows, {run_along(0), run_along(1), run_along(2)}};
    const auto& [depth, height, width] = slab.axes;
    rows += problem.batch * depth.count.value * height.count.value * width.count.value;
  };
  if (coverage == Coverage::kWhole) add_slab([&](int i) { return positions[i].all(); });
  // A corner goes with the first axis on which it is outer.
  for (int axis = 0; coverage == Coverage::kBorder && axis < kMaxRank; ++axis) {
    const auto [begin, inner_begin, inner_end, end] = positions[axis];
    if (begin == inner_begin && inner_end == end) continue;
    add_slab([&](int i) {
      const Positions& along = positions[i];
      return i < axis ? along.inner() : i == axis ? along.outer() : along.all();
    });
    if (inner_begin == inner_end) break;
  }
  while (slabs < kMaxRank) boundary.slabs[slabs++].first_row = INT_MAX;
  return {boundary, rows};
}

}  // namespace jaxconv::cuda
