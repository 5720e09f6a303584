// The simulator from outside: a CUDA driver, and the few things that a real one lacks.
#pragma once

#include <cudaTypedefs.h>

#include "simulator/chip.h"
#include "simulator/launch.h"

namespace jaxconv::simulator {

// cuGetProcAddress. Launches run at once, on the calling thread.
CUresult get_proc_address(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status);

// Why the calling thread's last driver call failed, if one has since this was last asked.
std::string take_fault();

// These are process-wide.
void configure(const Settings& settings);
cuda::Device posed_device();
// By name, the PTX that runs in place of a kernel's own. For tests that plant faults.
void substitute_kernels(const std::map<std::string, std::string>& ptx);
Counters counters();
void reset_counters();

// While it lives, the calling thread's kernels may use `buffers`, and its settings stay the same.
class BorrowedBuffers {
 public:
  explicit BorrowedBuffers(std::vector<Buffer> buffers);
  ~BorrowedBuffers();

  const std::vector<Buffer> buffers;
  const Settings settings;
};

}  // namespace jaxconv::simulator
