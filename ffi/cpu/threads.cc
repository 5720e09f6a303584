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

#include "cpu/geometry.h"

namespace jaxconv::cpu {
namespace {

// Going to sleep and being woken can take as long as a small layer, so short waits spin.
void spin_while(auto condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  while (condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

// Helpers own it too, since they may start long after the call has returned.
class Job : public std::enable_shared_from_this<Job> {
 public:
  Job(const Pool& pool, int64_t tasks, int64_t threads, const std::function<void(Tasks&)>& work)
      : pool_(pool), work_(work), shares_(threads), is_claimed_(threads) {
    for (size_t i = 0; i < shares_.size(); ++i) {
      const Range share = share_of(tasks, i, shares_.size());
      shares_[i].next = share.begin, shares_[i].end = share.end;
    }
    std::fegetenv(&environment_);
  }

  // Each thread wakes two more, which share the rest of `helpers` between them.
  void work(int64_t helpers) noexcept {
    ++working_;
    try {
      Tasks tasks(shares_, claim_share());
      for (int64_t team : {(helpers + 1) / 2, helpers / 2}) {
        if (team > 0) pool_.schedule([job = shared_from_this(), team] { job->help(team - 1); });
      }
      work_(tasks);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      for (Share& share : shares_) share.next = share.end;
      error_ = std::current_exception();
    }
    --working_;
  }

  void wait_for_helpers() {
    spin_while([&] { return helping_ > 0; });
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [&] { return helping_ == 0; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  // The one that this thread had in its last call, if that is free.
  size_t claim_share() {
    thread_local size_t habit = 0;
    habit %= is_claimed_.size();
    while (is_claimed_[habit].exchange(true)) habit = (habit + 1) % is_claimed_.size();
    return habit;
  }

  void help(int64_t helpers) noexcept {
    {
      const std::lock_guard lock(mutex_);
      if (std::ranges::all_of(shares_, &Share::is_done)) return;
      ++helping_;
    }
    // Whether subnormals are flushed must not depend on which thread gets a task.
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    work(helpers);
    std::fesetenv(&own);

    {
      const std::lock_guard lock(mutex_);
      if (--helping_ == 0) idle_.notify_one();
    }
    // Back in the pool it would soon fall asleep, and then be late for the next layer.
    spin_while([&] { return working_ > 0; });
  }

  // The caller's: valid while tasks are left or a helper is at work.
  const Pool& pool_;
  const std::function<void(Tasks&)>& work_;

  std::vector<Share> shares_;
  std::vector<std::atomic<bool>> is_claimed_;
  std::fenv_t environment_;
  std::mutex mutex_;
  std::condition_variable idle_;
  std::atomic<int> helping_ = 0, working_ = 0;  // The second counts the caller too.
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
    Share share{.end = tasks};
    Tasks all({&share, 1}, 0);
    return work(all);
  }
  const auto job = std::make_shared<Job>(*this, tasks, helpers + 1, work);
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
