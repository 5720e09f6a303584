// Sharing work with XLA's thread pool, and the memory that each thread keeps.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

namespace jaxconv::cpu {

// The numbers below `count`. Each goes to the first thread that asks.
class Tasks {
 public:
  explicit Tasks(int64_t count) : count_(count) {}

  std::optional<int64_t> next() {
    const int64_t task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_ ? std::optional(task) : std::nullopt;
  }
  bool all_taken() const { return next_.load(std::memory_order_relaxed) >= count_; }
  void cancel() { next_.store(count_, std::memory_order_relaxed); }

 private:
  const int64_t count_;
  std::atomic<int64_t> next_ = 0;
};

struct Pool {
  int64_t threads = 1;  // The caller counts as one.
  std::function<void(std::function<void()>)> schedule;

  // Calls `work` on this thread and on any others that turn up while tasks are left, and throws
  // what any of them threw.
  //
  // A handler often runs on a thread of the pool, and so may every other thread's: a helper might
  // never start. So the caller can do all the tasks alone, and waits only for helpers at work.
  void share(int64_t tasks, const std::function<void(Tasks&)>& work) const;
};

enum class Buffer {
  kSource,
  kPacked,
  kSums,
  kPoints,
  kAffines,
  kLhsPatch,
  kRhsPatch,
  kCotangentSums,
  kResultSums,
  kCount
};

// One of this thread's buffers, aligned to a cache line and with a vector to spare at its end.
// It is valid until the thread asks for the same buffer again. Plans keep the sizes near the
// cache's.
float* scratch(Buffer buffer, int64_t floats);

}  // namespace jaxconv::cpu
