// Plans for backward-weight with im2col loads (kernels/hopper/weight_gradient.cuh).
#include "cuda/hopper/pipeline_plan.h"

namespace jaxconv::cuda {
namespace hopper {
namespace {

class WeightGradientPlan : public PipelinePlan {
 public:
  static Plans offer(const Request& request, const Kernel& kernel) {
    return with_splits(request, WeightGradientPlan(request, kernel));
  }

 private:
  WeightGradientPlan(const Request& request, const Kernel& kernel) : PipelinePlan(request, kernel) {
    const Operand a = layout_.a_across_k(), b = layout_.b_across_k();
    const int chunks = ceil_div(problem_.group_inputs(), a.chunk_width());
    cut_into_tiles(
        {.rows = problem_.taps() * chunks * a.chunk_width(), .columns = problem_.group_outputs()});

    fixed_ = {.input = {.rank = problem_.rank, .group_channels = int(problem_.group_inputs())},
              .dtype = problem_.dtype,
              .steps = int(ceil_div(problem_.output_pixels(), a.rows)),
              .channel_chunks = FastDivisor(chunks),
              .taps = int(problem_.taps())};
    std::array<int64_t, kMaxRank> sizes;
    for (int i = 0; i < kMaxRank; ++i) {
      const Axis& axis = problem_.axes[i];
      check_im2col_reach(problem_.rank, -axis.padding_low, axis.window() - 1);
      sizes[i] = axis.input;
      fixed_.traversal.positions[i] = FastDivisor(axis.output);
      fixed_.traversal.lower[i] = -axis.padding_low;
      fixed_.traversal.step[i] = axis.stride;
      fixed_.kernel[i] = FastDivisor(axis.kernel);
      fixed_.dilation[i] = axis.dilation;
    }
    input_ = TensorMap::im2col(problem_.dtype, problem_.rank, problem_.batch, sizes,
                               problem_.input_channels, fixed_.traversal, a.chunk_width(), a.rows);
    output_gradient_ = TensorMap::tiled(
        problem_.dtype, {problem_.group_outputs(), problem_.groups, problem_.output_pixels(), 1},
        {b.chunk_width(), 1, b.rows / layout_.scheme.cluster, 1});

    work_.steps = fixed_.steps;
    work_.slices = layout_.slices();
    work_.filled = 1;
  }

  TensorMap make_output_map() const override {
    return output_map(problem_.group_inputs(), problem_.taps(), 1);
  }

  void launch_kernel(const Stream& stream, const Buffers& buffers) const override {
    const Driver& driver = stream.context.driver;
    WeightGradientArguments arguments = fixed_;
    arguments.input.map = input_.for_loading(driver, buffers.lhs);
    arguments.output_gradient = output_gradient_.for_loading(driver, buffers.rhs);
    arguments.output = output(driver, buffers);
    arguments.schedule = schedule_;
    stream.launch(*kernels[0], grid(), arguments);
  }

  WeightGradientArguments fixed_;  // What no call changes.
  TensorMap input_, output_gradient_;
};

}  // namespace
}  // namespace hopper

Plans plan_hopper_weight_gradient(const Request& request, const Kernel& kernel) {
  return hopper::WeightGradientPlan::offer(request, kernel);
}

}  // namespace jaxconv::cuda
