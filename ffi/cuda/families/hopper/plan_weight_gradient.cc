// Plans for backward-weight (weight_gradient.cuh).
#include "core/error.h"
#include "cuda/families/hopper/gather.h"
#include "cuda/families/hopper/pipeline_plan.h"
#include "cuda/families/hopper/steps.h"

namespace jaxconv::cuda {
namespace hopper {
namespace {

class WeightGradientPlan : public PipelinePlan {
 public:
  static Plans offer(const Request& request, const Kernel& kernel, const Variant& variant) {
    return with_splits(request, WeightGradientPlan(request, kernel, variant));
  }

 private:
  WeightGradientPlan(const Request& request, const Kernel& kernel, const Variant& variant)
      : PipelinePlan(request, kernel, variant) {
    require(size_of(problem_.lhs_dtype) == layout_.across_k_bytes(), "takes only ",
            8 * layout_.across_k_bytes(), "-bit operands");
    // x is read just as in the forward pass.
    Problem forward = problem_;
    forward.operation = Operation::kForward;
    const Gather gather = make_gather(forward, layout_);
    const Operand a = layout_.a_across_k();
    input_ = map_of(gather, layout_, problem_, problem_.input_channels, a.chunk_width(), a.rows);
    output_gradient_ = layout_.has_halo() ? map_of_regions() : map_of_runs();

    const int chunks = ceil_div(problem_.group_inputs(), a.chunk_width());
    const int64_t loaded_rows =
        gather.taps_for(0, 0, 1).total() * int64_t{chunks} * a.chunk_width();
    cut_into_tiles({.rows = round_up(loaded_rows, layout_.tap_rows()) * layout_.m_taps,
                    .columns = problem_.group_outputs()});
    fixed_ = {.input = {.rank = im2col_rank(), .group_channels = int(problem_.group_inputs())},
              .dtype = problem_.lhs_dtype,
              .steps = int(ceil_div(problem_.output_pixels(), layout_.step_pixels())),
              .channel_chunks = FastDivisor(chunks),
              .traversal = gather.traversal};
    for (int i = 0; i < kMaxRank; ++i) {
      fixed_.kernel[i] = FastDivisor(gather.axes[i].taps[0].count);
      fixed_.dilation[i] = gather.axes[i].spacing.value;
    }
    work_.k_blocks = layout_.k_blocks();
    if (layout_.series) stop_at_end_of_series(gather.traversal);
    work_.steps = fixed_.steps;
    describe_rows(problem_.group_inputs(), a.chunk_width());
    if (layout_.fuses == Fuses::kWeightGradient) take_prologue(gather);
  }

  void take_prologue(const Gather& gather) {
    fixed_.rework = rework_of(original_, gather, problem_.input_channels);
    fixed_.image_steps = FastDivisor(fixed_.steps);
    if (original_.fusion.per_image[kInputScale]) {
      fixed_.image_steps =
          FastDivisor(pieces_of_image(original_, problem_.output_pixels(), layout_.step_pixels()));
    }
    work_.reworking = layout_.a_across_k().chunks * reworking_cycles(original_.fusion, layout_);
  }

  // Of a region, in one wgmma.
  int k_block_lines() const { return kKBlockBytes / size_of(problem_.lhs_dtype) / kRegionWidth; }

  void stop_at_end_of_series(const Traversal& regions) {
    const int down = regions.positions[1].value, across = regions.positions[2].value;
    fixed_.steps = down * across;
    fixed_.whole_steps = fixed_.steps - across;
    const int last_lines = problem_.axes[1].output - (down - 1) * layout_.region_height();
    fixed_.last_k_blocks = last_lines / k_block_lines();
    work_.k_blocks = double(problem_.axes[1].output) / k_block_lines() / down;
  }

  TensorMap map_of_runs() const {
    const Operand b = layout_.b_across_k();
    return TensorMap::tiled(
        problem_.lhs_dtype,
        {problem_.group_outputs(), problem_.groups, problem_.output_pixels(), 1},
        {b.chunk_width(), 1, b.rows / layout_.scheme.cluster, 1});
  }

  TensorMap map_of_regions() const {
    const auto& [d, h, w] = problem_.axes;
    // Where a region overhung dy, its zeros would meet real pixels of x, which may be NaN. Beside
    // the last series, x is zero too.
    const int channels = layout_.b_across_k().chunk_width();
    if (layout_.series) {
      require(h.output % k_block_lines() == 0, "needs an output of even length, not ", h.output);
      return TensorMap::tiled(problem_.lhs_dtype,
                              {problem_.output_channels, h.output, w.output, 1, 1},
                              {channels, 1, kRegionWidth, 1, 1});
    }
    require(h.output % layout_.region_height() == 0 && w.output % kRegionWidth == 0,
            "needs an output made of ", layout_.region_height(), " x ", kRegionWidth, " regions");
    return TensorMap::tiled(
        problem_.lhs_dtype,
        {problem_.output_channels, w.output, h.output, d.output, problem_.batch},
        {channels, kRegionWidth, layout_.region_height(), 1, 1});
  }

  void complete(const Request&) override {
    output_map_ = output_map(problem_.group_inputs(), problem_.taps(), 1);
  }

  void launch_kernel(const Stream& stream, const Buffers& buffers) const override {
    const Driver& driver = stream.context.driver;
    WeightGradientArguments arguments = fixed_;
    input_.encode_operand(arguments.input.map, driver, buffers.lhs, layout_.limbs);
    output_gradient_.encode_operand(arguments.output_gradient, driver, buffers.rhs, layout_.limbs);
    arguments.output = output(buffers);
    output_map_.encode_result(arguments.result, driver, arguments.output.epilogue.result);
    arguments.buffering = buffering_;
    arguments.schedule = schedule_;
    place_tensors(arguments.rework, original_, buffers);
    stream.launch(*kernels[0], grid(), arguments);
  }

  WeightGradientArguments fixed_;  // What no call changes.
  TensorMap input_, output_gradient_;
};

}  // namespace
}  // namespace hopper

Plans plan_hopper_weights(const Request& request, const Kernel& kernel) {
  return hopper::WeightGradientPlan::offer(request, kernel, {});
}

Plans plan_hopper_tf32_weights(const Request& request, const Kernel& kernel) {
  return hopper::WeightGradientPlan::offer(request, kernel, hopper::kTf32Weights);
}

Plans plan_hopper_tf32x3_weights(const Request& request, const Kernel& kernel) {
  return hopper::WeightGradientPlan::offer(request, kernel, hopper::kTf32x3Weights);
}

Plans plan_hopper_halo_weights(const Request& request, const Kernel& kernel) {
  return hopper::WeightGradientPlan::offer(request, kernel, hopper::kImageWeightHalo);
}

Plans plan_hopper_series_weights(const Request& request, const Kernel& kernel) {
  return hopper::WeightGradientPlan::offer(request, kernel, hopper::kSeriesWeightHalo);
}

Plans plan_hopper_fused_weights(const Request& request, const Kernel& kernel) {
  return hopper::WeightGradientPlan::offer(request, kernel, hopper::kFusedWeights);
}

Plans plan_hopper_fused_halo_weights(const Request& request, const Kernel& kernel) {
  return hopper::WeightGradientPlan::offer(request, kernel, hopper::kFusedWeightsHalo);
}

}  // namespace jaxconv::cuda
