// Sharing work with XLA's thread pool, and the memory that each thread keeps.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

namespace jaxconv::cpu {

// Consecutive tasks, which one thread begins on.
struct alignas(64) Share {
  std::atomic<int64_t> next = 0;
  int64_t end = 0;

  bool is_done() const { return next.load(std::memory_order_relaxed) >= end; }
};

// A thread's way through a call's tasks: its own share, and then what is left of the others.
// Neighbouring tasks share data, and so do the same shares of one layer and the next.
class Tasks {
 public:
  Tasks(std::span<Share> shares, size_t own) : shares_(shares), own_(own) {}

  std::optional<int64_t> next() {
    for (; visited_ < shares_.size(); ++visited_) {
      if (current().is_done()) continue;
      const int64_t task = current().next.fetch_add(1, std::memory_order_relaxed);
      if (task < current().end) return task;
    }
    return std::nullopt;
  }

  // What `next` will give, unless another thread takes it first.
  std::optional<int64_t> upcoming() const {
    const int64_t task = current().next.load(std::memory_order_relaxed);
    return task < current().end ? std::optional(task) : std::nullopt;
  }

 private:
  Share& current() const { return shares_[(own_ + visited_) % shares_.size()]; }

  const std::span<Share> shares_;
  const size_t own_;
  size_t visited_ = 0;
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
  kStack,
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
