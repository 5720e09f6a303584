#include "cuda/handler.h"

#include <bit>

#include "cuda/planning/plan.h"

namespace jaxconv::cuda {
namespace {

uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

Buffers with_aligned_workspace(Buffers buffers) {
  const uintptr_t start = address(buffers.workspace);
  const size_t skipped =
      std::min<size_t>(round_up(start, kWorkspaceAlignment) - start, buffers.workspace_bytes);
  buffers.workspace = reinterpret_cast<void*>(start + skipped);
  buffers.workspace_bytes -= skipped;
  return buffers;
}

// The plan decides the order of the sums, so it must not depend on where the workspace lies:
// the budget is what is left after the worst case of rounding its address up.
std::shared_ptr<const Plan> plan_for(const Context& context, const Call& call,
                                     const Buffers& buffers) {
  uintptr_t addresses = address(buffers.lhs) | address(buffers.rhs) | address(buffers.result);
  // What has the shape of one of those is read or written in the same vectors.
  for (size_t i = 0; i < kFusedTensors.size(); ++i) {
    const FusedTensor::Shape shape = kFusedTensors[i].shape;
    if (shape == FusedTensor::Shape::kWhole || shape == FusedTensor::Shape::kFrames)
      addresses |= address(buffers.fused[i]);
  }
  const size_t workspace = call.first.workspace_bytes;
  return select_plan({.problem = call.problem,
                      .device = context.device,
                      .alignment = 1 << std::countr_zero(addresses | 16),
                      .workspace_bytes = workspace - std::min(workspace, kWorkspaceAlignment),
                      .scheme = std::string(call.scheme),
                      .split_k = call.split_k});
}

}  // namespace

void prepare(const Driver& driver, const Call& call) {
  Context& context = Context::current(driver);
  // XLA has not placed the buffers yet; stand in aligned addresses.
  Call placed = call;
  void* aligned = reinterpret_cast<void*>(kWorkspaceAlignment);
  placed.first = {.lhs = aligned,
                  .rhs = aligned,
                  .result = aligned,
                  .workspace_bytes = call.first.workspace_bytes};
  for (int64_t instance = 0; instance < call.instances; ++instance) {
    const auto plan = plan_for(context, placed, placed.buffers(instance));
    for (const Kernel* kernel : plan->kernels) context.function(*kernel);
  }
}

void execute(const Driver& driver, CUstream stream, const Call& call) {
  Context& context = Context::current(driver);
  for (int64_t instance = 0; instance < call.instances; ++instance) {
    const Buffers buffers = with_aligned_workspace(call.buffers(instance));
    plan_for(context, call, buffers)->launch({context, stream}, buffers);
  }
}

}  // namespace jaxconv::cuda
