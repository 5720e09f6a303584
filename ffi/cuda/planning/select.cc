#include <map>
#include <set>

#include "core/error.h"
#include "cuda/planning/machine_model.h"

namespace jaxconv::cuda {
namespace {

constexpr size_t kMaxCachedPlans = 4096;

std::mutex mutex;  // Of these two.
std::map<Request, std::shared_ptr<const Plan>> cache;
Successors successors;

void offer_plans(const Request& request, const Kernel& kernel, Plans& plans) {
  require(kernel.target.covers(request.device.architecture), "needs sm_",
          kernel.target.architecture, kernel.target.is_specific ? "" : " or later",
          ", but the GPU is sm_", request.device.architecture);
  const size_t before = plans.size();
  for (const auto& plan : planner_of(kernel)(request, kernel)) {
    const bool split_fits = request.split_k == 0 || request.split_k == plan->split_k;
    if (split_fits && plan->workspace_bytes <= request.workspace_bytes) plans.push_back(plan);
  }
  require(plans.size() > before, "has no plan within ", request.workspace_bytes,
          " bytes of workspace", request.split_k ? concat(" with split_k=", request.split_k) : "");
}

Plans ranked(const Request& request, bool must_keep_float32 = false) {
  const Problem& problem = request.problem;
  Plans plans;
  std::set<std::string> refusals;
  for (const Kernel& kernel : all_kernels()) {
    if (!request.scheme.empty() && request.scheme != kernel.scheme_name) continue;
    if (!kernel.serves(problem)) continue;
    try {
      require(kernel.keeps_float32 || !must_keep_float32, "would round float32 to tf32");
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

const Kernel* successor_of(const std::string& scheme) {
  std::lock_guard lock(mutex);
  const auto found = successors.find(scheme);
  if (found == successors.end()) return nullptr;
  const auto kernel = std::ranges::find(all_kernels(), found->second, &Kernel::scheme_name);
  return kernel == all_kernels().end() ? nullptr : &*kernel;
}

}  // namespace

const Kernel& auxiliary_kernel(std::string_view family) {
  return *std::ranges::find(all_kernels(), family, &Kernel::family);
}

void set_successors(const Successors& of_retired) {
  std::lock_guard lock(mutex);
  successors = of_retired;
  cache.clear();
}

Plans rank_plans(const Request& request) {
  const Kernel* successor = successor_of(request.scheme);
  if (!successor) return ranked(request);

  Request nearest = request;
  nearest.scheme = successor->scheme_name;
  for (int64_t split_k : {request.split_k, int64_t{0}}) {
    nearest.split_k = split_k;
    try {
      return ranked(nearest);
    } catch (const std::invalid_argument&) {
    }
  }
  // Naming such a scheme is how a call asks for all the bits of float32.
  nearest.scheme.clear();
  return ranked(nearest, successor->keeps_float32 && is_tf32(request.problem.lhs_dtype));
}

std::shared_ptr<const Plan> select_plan(const Request& request) {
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
