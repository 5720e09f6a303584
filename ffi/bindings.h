// Each part adds its own submodule to jaxconv._native.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "core/error.h"
#include "core/handler.h"

namespace jaxconv {

namespace nb = nanobind;

void bind_cpu(nb::module_ module);
void bind_cuda(nb::module_ module);
void bind_simulator(nb::module_ module);

// Defines `handlers()`: for each version's target name, what jax.ffi.register_ffi_target takes.
template <class... Stages>
void bind_handlers(nb::module_ module, const char* backend) {
  using Handlers = std::map<std::string, std::map<std::string, nb::object>>;
  module.def("handlers", [backend] {
    Handlers handlers;
    const auto add = [&]<class Version>(Version) {
      handlers[concat("jaxconv_", backend, "_v", Version::kNumber)] = {
          {Stages::kName, nb::capsule(reinterpret_cast<void*>(&handle<Version, Stages>))}...};
    };
    std::apply([&](auto... versions) { (add(versions), ...); }, CallVersions{});
    return handlers;
  });
}

}  // namespace jaxconv
