#include "cuda/planning/bordered.h"

#include "cuda/planning/machine_model.h"
#include "cuda/planning/split.h"

namespace jaxconv::cuda {
namespace {

class BorderedPlan : public Plan {
 public:
  BorderedPlan(const Request& request, std::shared_ptr<const Plan> inner, const Border& border)
      : Plan(*inner), problem_(request.problem), inner_(inner), border_(border) {
    kernels.push_back(border.plan->kernels[0]);
    seconds += border.plan->seconds;
    issued_flops += border.plan->issued_flops;
    loaded_bytes += border.plan->loaded_bytes;
    if (!border.parts) return;
    const size_t bytes = (1 + border.parts) * part_bytes(problem_);
    kernels.push_back(&auxiliary_kernel("reduce"));
    workspace_bytes = parts_start() + bytes;
    seconds += kLaunchSeconds + memory_seconds(request.device, bytes);
  }

  void launch(const Stream& stream, const Buffers& buffers) const override {
    if (!border_.parts) {
      inner_->launch(stream, buffers);
      return border_.plan->launch(stream, buffers);
    }
    char* parts = static_cast<char*>(buffers.workspace) + parts_start();
    Buffers own = buffers;
    own.result = parts;
    inner_->launch(stream, own);
    own.result = parts + part_bytes(problem_);
    border_.plan->launch(stream, own);
    launch_reduce(stream, problem_, buffers, *kernels.back(), parts, 1 + border_.parts);
  }

 private:
  size_t parts_start() const { return round_up(inner_->workspace_bytes, kWorkspaceAlignment); }

  const Problem problem_;
  const std::shared_ptr<const Plan> inner_;
  const Border border_;
};

}  // namespace

bool has_margins(const Problem& problem) {
  return problem.fusion.has(kPadModesStep) || problem.fusion.has(kStateStep);
}

Request with_zero_padding(const Request& request, const Border& border) {
  Request inner = request;
  inner.problem.fusion.pad_modes = {};
  inner.problem.fusion.dtypes[kState].reset();
  if (border.parts) inner.problem.result_dtype = Dtype::kFloat32;
  return inner;
}

std::shared_ptr<const Plan> bordered(const Request& request, std::shared_ptr<const Plan> inner,
                                     const Border& border) {
  return border.plan ? std::make_shared<BorderedPlan>(request, inner, border) : inner;
}

}  // namespace jaxconv::cuda
