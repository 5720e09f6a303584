#include "cpu/threads.h"

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace jaxconv::cpu {
namespace {

// Going to sleep and being woken takes about this long, so shorter waits spin.
constexpr std::chrono::microseconds kSpinTime(100);

// Helpers own it too, since they may start long after the call has returned.
class Job : public std::enable_shared_from_this<Job> {
 public:
  Job(const Pool& pool, int64_t tasks, const std::function<void(Tasks&)>& work)
      : pool_(pool), work_(work), tasks_(tasks) {
    std::fegetenv(&environment_);
  }

  // Each thread wakes two more, which share the rest of `helpers` between them.
  void work(int64_t helpers) noexcept {
    try {
      for (int64_t team : {(helpers + 1) / 2, helpers / 2}) {
        if (team > 0) pool_.schedule([job = shared_from_this(), team] { job->help(team - 1); });
      }
      work_(tasks_);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      tasks_.cancel();
      error_ = std::current_exception();
    }
  }

  void wait_for_helpers() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (helping_ > 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [&] { return helping_ == 0; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void help(int64_t helpers) noexcept {
    {
      const std::lock_guard lock(mutex_);
      if (tasks_.all_taken()) return;
      ++helping_;
    }
    // Whether subnormals are flushed must not depend on which thread gets a task.
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    work(helpers);
    std::fesetenv(&own);

    const std::lock_guard lock(mutex_);
    if (--helping_ == 0) idle_.notify_one();
  }

  // The caller's: valid while tasks are left or a helper is at work.
  const Pool& pool_;
  const std::function<void(Tasks&)>& work_;

  Tasks tasks_;
  std::fenv_t environment_;
  std::mutex mutex_;
  std::condition_variable idle_;
  std::atomic<int> helping_ = 0;
  std::exception_ptr error_;
};

struct alignas(64) CacheLine {
  static constexpr int64_t kFloats = 16;
  float floats[kFloats];
};

}  // namespace

void Pool::share(int64_t tasks, const std::function<void(Tasks&)>& work) const {
  const int64_t helpers = std::min(threads, tasks) - 1;
  if (helpers <= 0) {
    Tasks all(tasks);
    return work(all);
  }
  const auto job = std::make_shared<Job>(*this, tasks, work);
  job->work(helpers);
  job->wait_for_helpers();
}

float* scratch(Buffer buffer, int64_t floats) {
  thread_local std::vector<CacheLine> buffers[int(Buffer::kCount)];
  std::vector<CacheLine>& lines = buffers[int(buffer)];
  const size_t needed = floats / CacheLine::kFloats + 2;
  if (lines.size() < needed) lines = std::vector<CacheLine>(needed);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace jaxconv::cpu
