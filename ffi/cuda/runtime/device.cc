#include "cuda/runtime/device.h"

#include "cuda/runtime/driver.h"

namespace jaxconv::cuda {

Device query_device(const Driver& driver, int ordinal) {
  CUdevice device;
  driver.check(driver.cuDeviceGet(&device, ordinal), "finding the GPU");
  auto ask = [&](CUdevice_attribute attribute) {
    int value;
    driver.check(driver.cuDeviceGetAttribute(&value, attribute, device), "querying the GPU");
    return value;
  };
  const double transfers_per_second = 2e3 * ask(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  return {.architecture = 10 * ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                          ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .multiprocessors = ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .shared_bytes = ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
          .l2_bytes = ask(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
          .clock_hertz = 1e3 * ask(CU_DEVICE_ATTRIBUTE_CLOCK_RATE),
          .memory_bytes_per_second =
              transfers_per_second * ask(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8};
}

}  // namespace jaxconv::cuda
