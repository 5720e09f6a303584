// Plans for backward-weight (kernels/hopper/weight_gradient.cuh).
#include "cuda/hopper/gather.h"
#include "cuda/hopper/pipeline_plan.h"
#include "error.h"

namespace jaxconv::cuda {
namespace hopper {
namespace {

class WeightGradientPlan : public PipelinePlan {
 public:
  static Plans offer(const Request& request, const Kernel& kernel, int m_taps) {
    return with_splits(request, WeightGradientPlan(request, kernel, m_taps));
  }

 private:
  WeightGradientPlan(const Request& request, const Kernel& kernel, int m_taps)
      : PipelinePlan(request, kernel, {.scheme = kernel.scheme, .m_taps = m_taps}) {
    // x is read just as in the forward pass.
    Problem forward = problem_;
    forward.operation = Operation::kForward;
    const Gather gather = make_gather(forward, layout_);
    const Operand a = layout_.a_across_k();
    input_ = map_of(gather, layout_, problem_, problem_.input_channels, a.chunk_width(), a.rows);
    output_gradient_ = layout_.has_halo() ? map_of_patches() : map_of_runs();

    const int chunks = ceil_div(problem_.group_inputs(), a.chunk_width());
    const int64_t loaded_rows = problem_.taps() / m_taps * chunks * a.chunk_width();
    cut_into_tiles({.rows = round_up(loaded_rows, kFragmentRows) * m_taps,
                    .columns = problem_.group_outputs()});
    fixed_ = {.input = {.rank = problem_.rank, .group_channels = int(problem_.group_inputs())},
              .dtype = problem_.dtype,
              .steps = int(ceil_div(problem_.output_pixels(), layout_.scheme.stage.k)),
              .channel_chunks = FastDivisor(chunks),
              .traversal = gather.traversal};
    for (int i = 0; i < kMaxRank; ++i) {
      fixed_.kernel[i] = FastDivisor(gather.axes[i].taps[0].count);
      fixed_.dilation[i] = problem_.axes[i].dilation;
    }
    work_.steps = fixed_.steps;
    work_.slices = layout_.slices();
    work_.overhanging = overhanging(problem_.group_inputs(), a.chunk_width());
  }

  TensorMap map_of_runs() const {
    const Operand b = layout_.b_across_k();
    return TensorMap::tiled(
        problem_.dtype, {problem_.group_outputs(), problem_.groups, problem_.output_pixels(), 1},
        {b.chunk_width(), 1, b.rows / layout_.scheme.cluster, 1});
  }

  TensorMap map_of_patches() const {
    const auto& [d, h, w] = problem_.axes;
    // Where a patch overhung dy, its zeros would meet real pixels of x, which may be NaN.
    require(h.output % layout_.patch_height() == 0 && w.output % kPatchWidth == 0,
            "needs an output made of ", layout_.patch_height(), " x ", kPatchWidth, " patches");
    return TensorMap::tiled(
        problem_.dtype, {problem_.output_channels, w.output, h.output, d.output, problem_.batch},
        {layout_.b_across_k().chunk_width(), kPatchWidth, layout_.patch_height(), 1, 1});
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

Plans plan_hopper_weights(const Request& request, const Kernel& kernel) {
  return hopper::WeightGradientPlan::offer(request, kernel, 1);
}

Plans plan_hopper_halo_weights(const Request& request, const Kernel& kernel) {
  return hopper::WeightGradientPlan::offer(request, kernel, hopper::kHaloTaps);
}

}  // namespace jaxconv::cuda
