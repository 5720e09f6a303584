#include <map>
#include <set>

#include "core/error.h"
#include "cuda/planning/bordered.h"
#include "cuda/planning/machine_model.h"

namespace jaxconv::cuda {
namespace {

constexpr size_t kMaxCachedPlans = 4096;

std::mutex mutex;  // Of these two.
std::map<Request, std::shared_ptr<const Plan>> cache;
Successors successors;

bool admits(const Request& request, const Kernel& kernel) {
  if (request.scheme.empty()) return !kernel.is_tf32x3();
  if (request.scheme == kFullFloat32) return kernel.keeps_float32;
  return request.scheme == kernel.scheme_name;
}

// Naming a scheme that keeps float32 asks for that too.
bool must_keep_float32(const Request& request) {
  return is_tf32(request.problem.lhs_dtype) &&
         std::ranges::all_of(all_kernels(), [&](const Kernel& kernel) {
           return kernel.keeps_float32 || !admits(request, kernel);
         });
}

// Gathers plans, and the reasons of the kernels that have none.
class Offers {
 public:
  explicit Offers(const Request& request) : request_(request) {
    if (!has_margins(request.problem)) return;
    attempt("portable", [&] { border_ = plan_border(request, must_keep_float32(request)); });
  }

  void ask(const Kernel& kernel) {
    const auto planner = [&](const Request& request) {
      require(kernel.target.covers(request.device.architecture), "needs sm_",
              kernel.target.architecture, kernel.target.is_specific ? "" : " or later",
              ", but the GPU is sm_", request.device.architecture);
      return planner_of(kernel)(request, kernel);
    };
    attempt(kernel.family, [&] { add(planner(request_)); });
    if (!border_) return;
    attempt(kernel.family, [&] {
      Plans offered = planner(with_zero_padding(request_, *border_));
      for (auto& plan : offered) plan = bordered(request_, plan, *border_);
      add(offered);
    });
  }

  Plans plans;
  std::set<std::string> refusals;

 private:
  void attempt(std::string_view family, auto body) {
    try {
      body();
    } catch (const std::invalid_argument& refusal) {
      refusals.insert(concat("\n  the ", family, " kernel ", refusal.what()));
    }
  }

  // A scheme and a split name one plan: the faster, if the kernel can do with a border or without.
  void add(Plans offered) {
    const auto [split_k, workspace] = std::tie(request_.split_k, request_.workspace_bytes);
    std::erase_if(offered, [&](const auto& plan) {
      return (split_k && split_k != plan->split_k) || plan->workspace_bytes > workspace;
    });
    require(!offered.empty(), "has no plan within ", workspace, " bytes of workspace",
            split_k ? concat(" with split_k=", split_k) : "");
    const size_t earlier = border_ ? plans.size() : 0;
    for (const auto& plan : offered) {
      const auto twin =
          std::find_if(plans.begin(), plans.begin() + earlier, [&](const auto& other) {
            return other->kernels[0] == plan->kernels[0] && other->split_k == plan->split_k;
          });
      if (twin == plans.begin() + earlier) {
        plans.push_back(plan);
      } else if (plan->seconds < (*twin)->seconds) {
        *twin = plan;
      }
    }
  }

  const Request& request_;
  std::optional<Border> border_;
};

Plans ranked(const Request& request) {
  const Problem& problem = request.problem;
  Offers offers(request);
  for (const Kernel& kernel : all_kernels()) {
    if (admits(request, kernel) && kernel.serves(problem)) offers.ask(kernel);
  }
  Plans& plans = offers.plans;
  if (plans.empty()) {
    std::string message = concat(
        "no CUDA kernel", request.scheme.empty() ? "" : " with the tiling ", request.scheme,
        " runs this ", name_of(problem.lhs_dtype), " ", name_of(problem.operation), " convolution");
    for (const std::string& refusal : offers.refusals) message += refusal;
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
  nearest.scheme = must_keep_float32(nearest) ? kFullFloat32 : "";
  return ranked(nearest);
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
