#pragma once

#include "cuda/families/hopper/pipeline_plan.h"
#include "cuda/planning/machine_model.h"

namespace jaxconv::cuda::hopper {

// Of forward and backward-data. The fused kernels' plan builds on it.
class ConvolvePlan : public PipelinePlan {
 public:
  static Plans offer(const Request& request, const Kernel& kernel, const Variant& variant) {
    return with_splits(request, ConvolvePlan(request, kernel, variant));
  }

 protected:
  ConvolvePlan(const Request& request, const Kernel& kernel, const Variant& variant);

  int k_block_channels() const { return kKBlockBytes / size_of(problem_.lhs_dtype); }
  int block_channels() const { return layout_.k_blocks() * k_block_channels(); }
  int blocks() const { return ceil_div(depth_, block_channels()); }
  double mean_taps(const Gather& gather) const;

  // Whether all tiles have the same steps, and all a block's tiles the same weights.
  void find_what_repeats();

  // All but the maps of the way out. It writes in place, since maps must be aligned.
  void describe_product(ConvolveArguments& arguments, const Driver& driver, const Buffers& buffers,
                        const void* weights) const;

  // wgmma reads only 16-bit types across K.
  bool transposes() const {
    return problem_.operation == Operation::kForward && size_of(problem_.rhs_dtype) != 2;
  }
  const void* prepare_weights(const Stream& stream, const Buffers& buffers) const;

  Gather gather_;
  int64_t depth_;  // Channels of a group in the reduction.

 private:
  bool k_contiguous() const { return problem_.operation != Operation::kForward || transposes(); }
  bool prepares_weights() const { return transposes() || layout_.limbs > 1; }
  void describe_weights(const Device& device, int64_t columns);

  int steps_of(int phase) const;
  double steps_after_first_lap() const;

  TensorMap map_of_tiles() const;
  TensorMap map_of_phases();
  int encode_output_maps(const Driver& driver, const void* tensor, CUtensorMap* maps) const;

  void complete(const Request& request) override;
  void launch_kernel(const Stream& stream, const Buffers& buffers) const override;

  bool knows_steps_ = false, weights_stay_ = false;
  TensorMap input_, weights_;
};

}  // namespace jaxconv::cuda::hopper
