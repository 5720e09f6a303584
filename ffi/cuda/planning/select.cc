#include <map>
#include <set>

#include "core/error.h"
#include "cuda/planning/plan.h"

namespace jaxconv::cuda {
namespace {

constexpr size_t kMaxCachedPlans = 4096;

void offer_plans(const Request& request, const Kernel& kernel, Plans& plans) {
  const int architecture = request.device.architecture;
  require(kernel.hopper_only ? architecture == 90 : architecture >= 80, "needs ",
          kernel.hopper_only ? "sm_90" : "sm_80 or later", ", but the GPU is sm_", architecture);
  const size_t before = plans.size();
  for (const auto& plan : planner_of(kernel)(request, kernel)) {
    const bool split_fits = request.split_k == 0 || request.split_k == plan->split_k;
    if (split_fits && plan->workspace_bytes <= request.workspace_bytes) plans.push_back(plan);
  }
  require(plans.size() > before, "has no plan within ", request.workspace_bytes,
          " bytes of workspace", request.split_k ? concat(" with split_k=", request.split_k) : "");
}

}  // namespace

const Kernel& auxiliary_kernel(std::string_view family) {
  return *std::ranges::find(all_kernels(), family, &Kernel::family);
}

Plans rank_plans(const Request& request) {
  const Problem& problem = request.problem;
  Plans plans;
  std::set<std::string> refusals;
  for (const Kernel& kernel : all_kernels()) {
    if (!request.scheme.empty() && request.scheme != kernel.scheme_name) continue;
    if (!kernel.serves(problem.operation, problem.lhs_dtype)) continue;
    try {
      offer_plans(request, kernel, plans);
    } catch (const std::invalid_argument& refusal) {
      refusals.insert(concat("\n  the ", kernel.family, " kernel ", refusal.what()));
    }
  }
  if (plans.empty()) {
    std::string message = concat(
        "no CUDA kernel", request.scheme.empty() ? "" : " with the tiling ", request.scheme,
        " runs this ", name_of(problem.lhs_dtype), " ", name_of(problem.operation), " convolution");
    for (const std::string& refusal : refusals) message += refusal;
    throw std::invalid_argument(message);
  }
  // Stable, so that ties fall the same way on every run.
  std::ranges::stable_sort(plans, {}, [](const auto& plan) { return plan->seconds; });
  return plans;
}

std::shared_ptr<const Plan> select_plan(const Request& request) {
  static std::mutex mutex;
  static std::map<Request, std::shared_ptr<const Plan>> cache;
  std::unique_lock lock(mutex);
  if (auto found = cache.find(request); found != cache.end()) return found->second;
  // Planning can take milliseconds, during which other GPUs' threads must go on launching.
  lock.unlock();
  auto plan = rank_plans(request).front();
  lock.lock();
  if (cache.size() == kMaxCachedPlans) cache.clear();
  return cache[request] = plan;
}

}  // namespace jaxconv::cuda
