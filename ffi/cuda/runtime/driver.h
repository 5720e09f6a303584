// The CUDA driver API as a table of function pointers. The package links no CUDA library, and
// the simulator can stand in for the driver by filling the same table.
#pragma once

#include <cudaTypedefs.h>

namespace jaxconv::cuda {

// Every function that we call, with the version of its signature.
#define JAXCONV_DRIVER_FUNCTIONS(X) \
  X(cuGetErrorName, 6000)           \
  X(cuDriverGetVersion, 2020)       \
  X(cuDeviceGet, 2000)              \
  X(cuDeviceGetName, 2000)          \
  X(cuDeviceGetAttribute, 2000)     \
  X(cuCtxGetCurrent, 4000)          \
  X(cuCtxGetId, 12000)              \
  X(cuCtxGetDevice, 2000)           \
  X(cuModuleLoadData, 2000)         \
  X(cuModuleGetFunction, 2000)      \
  X(cuFuncSetAttribute, 9000)       \
  X(cuTensorMapEncodeTiled, 12000)  \
  X(cuTensorMapEncodeIm2col, 12000) \
  X(cuLaunchKernelEx, 11060)

struct Driver {
#define JAXCONV_DECLARE(name, version) PFN_##name##_v##version name;
  JAXCONV_DRIVER_FUNCTIONS(JAXCONV_DECLARE)
#undef JAXCONV_DECLARE

  explicit Driver(PFN_cuGetProcAddress_v12000 get_proc_address);

  // Throws std::runtime_error unless `result` is success.
  void check(CUresult result, const char* doing) const;
};

// The machine's driver, opened on first use. Throws std::runtime_error, with advice, if it is
// missing or too old.
const Driver& system_driver();

}  // namespace jaxconv::cuda
