// jaxconv._native.cuda
#include "bindings.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "cuda/handler.h"
#include "cuda/planning/plan.h"

namespace jaxconv {
namespace {

using namespace nb::literals;
using namespace cuda;

nb::dict describe(const Plan& plan) {
  nb::dict row;
  row["family"] = plan.kernels[0]->family;
  row["scheme"] = plan.kernels[0]->scheme_name;
  row["symbol"] = plan.kernels[0]->symbol;
  row["keeps_float32"] = plan.kernels[0]->keeps_float32;
  row["is_tf32x3"] = plan.kernels[0]->is_tf32x3();
  nb::list symbols;
  for (const Kernel* kernel : plan.kernels) symbols.append(kernel->symbol);
  row["symbols"] = symbols;
  row["split_k"] = plan.split_k;
  row["tiles_per_block"] = plan.tiles_per_block;
  // With room to align it: this is the size to give the call.
  row["workspace_bytes"] =
      plan.workspace_bytes
          ? round_up(plan.workspace_bytes, kWorkspaceAlignment) + kWorkspaceAlignment
          : 0;
  row["seconds"] = plan.seconds;
  row["issued_flops"] = plan.issued_flops;
  row["wave_fill"] = plan.wave_fill;
  row["loaded_bytes"] = plan.loaded_bytes;
  return row;
}

nb::list plans(const Problem& problem, const Device& device, std::string scheme, int64_t split_k) {
  nb::list rows;
  for (const auto& plan :
       rank_plans({.problem = problem, .device = device, .scheme = scheme, .split_k = split_k})) {
    rows.append(describe(*plan));
  }
  return rows;
}

int driver_version() {
  int version;
  system_driver().check(system_driver().cuDriverGetVersion(&version), "querying the driver");
  return version;
}

}  // namespace

void bind_cuda(nb::module_ module) {
  nb::class_<Device>(module, "Device")
      .def(nb::init<int, int, int, int64_t, double, double>(), "architecture"_a,
           "multiprocessors"_a, "shared_bytes"_a, "l2_bytes"_a, "clock_hertz"_a,
           "memory_bytes_per_second"_a)
      .def_ro("architecture", &Device::architecture)
      .def_ro("multiprocessors", &Device::multiprocessors)
      .def_ro("shared_bytes", &Device::shared_bytes)
      .def_ro("l2_bytes", &Device::l2_bytes)
      .def_ro("clock_hertz", &Device::clock_hertz)
      .def_ro("memory_bytes_per_second", &Device::memory_bytes_per_second);

  module.def(
      "local_device", [](int ordinal) { return query_device(system_driver(), ordinal); },
      "ordinal"_a = 0, "Raises RuntimeError, with advice, without a usable driver and GPU.");
  module.attr("FULL_FLOAT32") = kFullFloat32;
  module.def("driver_version", driver_version);
  module.def("fingerprints", fingerprints);
  module.def("set_successors", set_successors, "of_retired"_a);
  module.def("plans", plans, "problem"_a, "device"_a, "scheme"_a = "", "split_k"_a = 0,
             "Every legal plan, the fastest first. Raises ValueError, with reasons, if none is.");
  bind_handlers<Prepare, Execute>(module, "cuda");
}

}  // namespace jaxconv
