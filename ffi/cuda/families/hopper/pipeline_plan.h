// What the plans of all Hopper kernels share: the schedule, the output, the launch.
#pragma once

#include "cuda/families/hopper/arguments.h"
#include "cuda/families/hopper/cost.h"
#include "cuda/families/hopper/reshape.h"
#include "cuda/runtime/tensor_map.h"

namespace jaxconv::cuda::hopper {

// The product, for each group and phase.
struct Matrices {
  int64_t rows;  // Or regions.
  int64_t columns;
  int64_t phases = 1;
};

class PipelinePlan : public Plan {
 public:
  void launch(const Stream& stream, const Buffers& buffers) const final;

 protected:
  // Throws std::invalid_argument unless TMA can address the tensors.
  PipelinePlan(const Request& request, const Kernel& kernel, const Variant& variant);

  // For the constructor of each plan, which then sets `work_`.
  void cut_into_tiles(const Matrices& matrices);

  // Sets the shares of slow rows in `work_`, when a group's `channels` load `width` at a time.
  void describe_rows(int64_t channels, int width);

  // One copy of `whole` for each split worth offering.
  template <class Derived>
  static Plans with_splits(const Request& request, const Derived& whole) {
    Plans plans;
    for (int splits : whole.splits_for(request)) {
      auto plan = std::make_shared<Derived>(whole);
      plan->split_into(request, splits);
      plans.push_back(plan);
    }
    return plans;
  }

  // The result, or the split sums, in boxes `width` wide. The split's parts extend `z`.
  TensorMap output_map(int64_t x, int64_t y, int64_t z, int width = kWarpRows) const;
  Output output(const Buffers& buffers) const;
  Grid grid(bool starts_early = false) const;

  // Called once the split is known, to set `output_map_` and whatever else depends on it.
  virtual void complete(const Request& request) = 0;
  virtual void launch_kernel(const Stream& stream, const Buffers& buffers) const = 0;

  Problem original_;
  Problem problem_;  // Reshaped for TMA.
  Layout layout_;
  Schedule schedule_;
  Buffering buffering_;
  Work work_;
  Route route_ = Route::kTiled;
  TensorMap output_map_;
  int clusters_;
  size_t own_workspace_bytes_ = 0;  // Follows the split sums.
  double own_seconds_ = 0;

  int im2col_rank() const { return is_matrix_product(problem_) ? 0 : problem_.rank; }
  void* own_workspace(const Buffers& buffers) const;
  Dtype written_dtype() const { return split_k > 1 ? Dtype::kFloat32 : problem_.result_dtype; }

 private:
  std::vector<int> splits_for(const Request& request) const;
  void split_into(const Request& request, int splits);
};

}  // namespace jaxconv::cuda::hopper
