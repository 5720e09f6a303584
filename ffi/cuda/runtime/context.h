// What we keep for each CUDA context, and the way to launch in one.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/kernel.h"

namespace jaxconv::cuda {

class Context {
 public:
  // The one for the calling thread's current CUDA context.
  static Context& current(const Driver& driver);

  Context(const Driver& driver, const Device& device);

  // Loads the kernel on first use.
  CUfunction function(const Kernel& kernel);

  const Driver& driver;
  const Device device;

 private:
  std::mutex loading_;
  std::vector<std::atomic<CUfunction>> functions_;  // In the order of all_kernels().
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool starts_early = false;  // The kernel then waits for the previous one itself: ptx/grid.cuh.
};

// Launching neither allocates nor waits, so a CUDA graph can capture it.
struct Stream {
  Context& context;
  CUstream handle;

  // Every kernel takes one struct, by value.
  template <class Arguments>
  void launch(const Kernel& kernel, const Grid& grid, const Arguments& arguments) const {
    launch_erased(kernel, grid, &arguments);
  }

 private:
  void launch_erased(const Kernel& kernel, const Grid& grid, const void* arguments) const;
};

}  // namespace jaxconv::cuda
