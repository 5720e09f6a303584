#include "cuda/runtime/driver.h"

#include <dlfcn.h>

#include "core/error.h"

namespace jaxconv::cuda {
namespace {

// Some signatures change at 13000; the table holds the older ones.
constexpr int kSignatureVersion = 12000;
constexpr int kOldestDriver = 13000;
constexpr const char* kAdvice =
    "Install NVIDIA driver 580 or newer, or pass implementation=\"xla\".";

template <class Function>
Function find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(concat("the CUDA driver lacks ", name, ". ", kAdvice));
  return reinterpret_cast<Function>(symbol);
}

Driver open_system_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(concat("no CUDA driver (", dlerror(), "). ", kAdvice));

  int version = 0;
  find_symbol<PFN_cuDriverGetVersion_v2020>(library, "cuDriverGetVersion")(&version);
  if (version < kOldestDriver) {
    throw std::runtime_error(concat("the CUDA driver supports CUDA ", version / 1000, ".",
                                    version % 1000 / 10, ", but the kernels need 13.0. ", kAdvice));
  }
  Driver driver(find_symbol<PFN_cuGetProcAddress_v12000>(library, "cuGetProcAddress_v2"));
  driver.check(find_symbol<PFN_cuInit_v2000>(library, "cuInit")(0), "starting the CUDA driver");
  return driver;
}

}  // namespace

Driver::Driver(PFN_cuGetProcAddress_v12000 get_proc_address) {
  auto resolve = [&]<class Function>(const char* name, Function& function) {
    void* address = nullptr;
    get_proc_address(name, &address, kSignatureVersion, CU_GET_PROC_ADDRESS_DEFAULT, nullptr);
    if (!address) throw std::runtime_error(concat("the CUDA driver lacks ", name, ". ", kAdvice));
    function = reinterpret_cast<Function>(address);
  };
#define JAXCONV_RESOLVE(name, version) resolve(#name, name);
  JAXCONV_DRIVER_FUNCTIONS(JAXCONV_RESOLVE)
#undef JAXCONV_RESOLVE
}

void Driver::check(CUresult result, const char* doing) const {
  if (result == CUDA_SUCCESS) return;
  const char* name = "an unknown error";
  cuGetErrorName(result, &name);
  throw std::runtime_error(concat(doing, " failed with ", name, ". Run `jaxconv check` and report ",
                                  "its output; implementation=\"xla\" avoids our kernels."));
}

const Driver& system_driver() {
  static const Driver driver = open_system_driver();
  return driver;
}

}  // namespace jaxconv::cuda
