// Each part adds its own submodule to jaxconv._native.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxconv {

namespace nb = nanobind;

void bind_cpu(nb::module_ module);
void bind_cuda(nb::module_ module);
void bind_simulator(nb::module_ module);

// In the form that jax.ffi.register_ffi_target takes.
template <class Handler>
nb::capsule handler_capsule(Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

}  // namespace jaxconv
