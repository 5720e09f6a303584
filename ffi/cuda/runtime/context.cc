#include "cuda/runtime/context.h"

#include <climits>
#include <map>

#include "core/error.h"

namespace jaxconv::cuda {

Context& Context::current(const Driver& driver) {
  CUcontext handle = nullptr;
  driver.check(driver.cuCtxGetCurrent(&handle), "finding the CUDA context");
  // Handles are reused after a context dies; identifiers are not.
  unsigned long long identifier;
  driver.check(driver.cuCtxGetId(handle, &identifier), "identifying the CUDA context");

  static std::mutex mutex;
  static std::map<std::pair<const Driver*, unsigned long long>, Context> contexts;
  std::lock_guard lock(mutex);
  auto found = contexts.find({&driver, identifier});
  if (found == contexts.end()) {
    CUdevice ordinal;
    driver.check(driver.cuCtxGetDevice(&ordinal), "finding the context's GPU");
    found =
        contexts.try_emplace({&driver, identifier}, driver, query_device(driver, ordinal)).first;
  }
  return found->second;
}

Context::Context(const Driver& driver, const Device& device)
    : driver(driver), device(device), functions_(all_kernels().size()) {}

CUfunction Context::function(const Kernel& kernel) {
  std::atomic<CUfunction>& slot = functions_[&kernel - all_kernels().data()];
  if (CUfunction loaded = slot) return loaded;

  std::lock_guard lock(loading_);
  if (CUfunction loaded = slot) return loaded;
  CUmodule module;
  CUfunction function;
  driver.check(driver.cuModuleLoadData(&module, kernel.fatbin), "loading a kernel");
  driver.check(driver.cuModuleGetFunction(&function, module, kernel.symbol), "finding a kernel");
  // All our shared memory is dynamic, so every kernel may have the device's limit.
  driver.check(driver.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                         device.shared_bytes),
               "raising a kernel's shared-memory limit");
  return slot = function;
}

void Stream::launch_erased(const Kernel& kernel, const Grid& grid, const void* arguments) const {
  require(grid.blocks <= INT_MAX, kernel.symbol, " would need ", grid.blocks,
          " blocks, more than a grid holds. Split the batch.");
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  if (grid.starts_early) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  const CUlaunchConfig config{.gridDimX = unsigned(grid.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = unsigned(grid.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = unsigned(grid.shared_bytes),
                              .hStream = handle,
                              .attrs = attributes,
                              .numAttrs = count};
  void* parameters[] = {const_cast<void*>(arguments)};
  context.driver.check(
      context.driver.cuLaunchKernelEx(&config, context.function(kernel), parameters, nullptr),
      kernel.symbol);
}

}  // namespace jaxconv::cuda
