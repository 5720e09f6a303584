#include "cuda/families/hopper/reshape.h"

#include "core/error.h"
#include "cuda/runtime/tensor_map.h"

namespace jaxconv::cuda::hopper {
namespace {

bool windows_tile(const Axis& axis) {
  return axis.kernel == axis.stride && axis.window() == axis.kernel && axis.padding_low == 0 &&
         axis.input == axis.output * axis.stride;
}

void remove_needless_strides(Problem& problem) {
  // Along the outermost axis, each window can be an image of its own...
  Axis& outer = problem.axes[kMaxRank - problem.rank];
  if (outer.stride > kMaxTraversalStep && windows_tile(outer)) {
    problem.batch *= outer.output;
    outer.input = outer.kernel, outer.output = 1;
  }
  // ...and a single window takes no stride.
  for (Axis& axis : problem.axes) {
    if (axis.output == 1) axis.stride = 1;
  }
}

}  // namespace

bool is_matrix_product(const Problem& problem) {
  return std::ranges::all_of(
      problem.axes, [](const Axis& axis) { return axis.kernel == 1 && windows_tile(axis); });
}

Problem reshaped_for_tma(Problem problem) {
  if (windows_tile(problem.axes.back())) fold_width_into_channels(problem);
  if (problem.operation != Operation::kBackwardData) remove_needless_strides(problem);
  if (is_matrix_product(problem)) {
    problem.batch = problem.input_pixels();
    problem.axes = {};
  }
  return problem;
}

Problem as_one_image(Problem problem) {
  require(problem.rank == 1, "takes one spatial axis, not ", problem.rank);
  problem.axes = {Axis{}, problem.axes[2], {.input = problem.batch, .output = problem.batch}};
  problem.rank = 2, problem.batch = 1;
  return problem;
}

}  // namespace jaxconv::cuda::hopper
