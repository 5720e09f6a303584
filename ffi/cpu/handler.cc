#include "cpu/handler.h"

#include <map>
#include <mutex>

#include "cpu/threads.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jaxconv::cpu {
namespace {

class Planner {
 public:
  // Never destroyed: XLA's threads may outlive the static objects.
  static Planner& instance() {
    static Planner* const planner = new Planner;
    return *planner;
  }

  void configure(const Settings& settings) {
    const std::lock_guard lock(mutex_);
    settings_ = settings;
    plans_.clear();
  }

  void cap_instruction_set(std::string_view cap) {
    const std::lock_guard lock(mutex_);
    if (cap == cap_) return;
    cap_ = cap;
    settings_.reset();
    plans_.clear();
  }

  Machine this_machine() {
    const std::lock_guard lock(mutex_);
    return detect_machine(cap_);
  }

  Plan plan(const Problem& problem, std::optional<int64_t> threads) {
    const std::lock_guard lock(mutex_);
    if (!settings_) settings_ = {detect_machine(cap_)};
    const std::pair key(problem, threads.value_or(settings_->machine.cores));
    if (const auto known = plans_.find(key); known != plans_.end()) return known->second;
    if (plans_.size() >= kMaxPlans) plans_.clear();
    return plans_[key] = make_plan({problem, settings_->machine, key.second, settings_->kernel});
  }

 private:
  static constexpr size_t kMaxPlans = 1024;

  std::mutex mutex_;
  std::string cap_;
  std::optional<Settings> settings_;
  std::map<std::pair<Problem, int64_t>, Plan> plans_;
};

// A large result is often fresh memory, and faulting it in 4 KiB at a time can take longer than
// the convolution. NumPy gives the same advice for arrays of this size.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = round_up(start, kHugePage), end = (start + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

std::atomic<int64_t> thread_limit = 0;

}  // namespace

void configure(const Settings& settings) { Planner::instance().configure(settings); }

void cap_instruction_set(std::string_view cap) { Planner::instance().cap_instruction_set(cap); }

Machine this_machine() { return Planner::instance().this_machine(); }

void limit_threads(int64_t most) { thread_limit = most; }

Plan plan_for(const Problem& problem, std::optional<int64_t> threads) {
  return Planner::instance().plan(problem, threads);
}

void Execute::run(const Call& call, ffi::ThreadPool xla_pool) {
  prefer_huge_pages(call.first.result, call.instances * call.problem.result_bytes());
  for (size_t i = 0; i < kFusedTensors.size(); ++i) {
    if (!kFusedTensors[i].is_result()) continue;
    prefer_huge_pages(call.first.fused[i], call.instances * call.problem.fused_bytes(Fused(i)));
  }
  const int64_t available = std::max<int64_t>(xla_pool.num_threads(), 1), limit = thread_limit;
  const int64_t threads = limit > 0 ? std::min(available, limit) : available;
  const auto convolve = [&](const Plan& plan, int64_t instance) {
    const Pool pool{plan.threads, [&](auto task) { xla_pool.Schedule(std::move(task)); }};
    plan.isa.variant->convolve(plan, call.buffers(instance), pool);
  };
  const Plan plan = plan_for(call.problem, threads);
  for (int64_t instance = 0; instance < call.instances; ++instance) {
    try {
      convolve(plan, instance);
    } catch (NotFinite) {
      Problem as_written = call.problem;
      as_written.reassociates = false;
      convolve(plan_for(as_written, threads), instance);
    }
  }
}

}  // namespace jaxconv::cpu
