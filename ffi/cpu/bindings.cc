// jaxconv._native.cpu
#include "bindings.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <chrono>

#include "core/error.h"
#include "cpu/handler.h"

namespace jaxconv {
namespace {

using namespace nb::literals;
using namespace cpu;

nb::dict describe_plan(const Problem& problem, bool any_host) {
  const Machine nominal = nominal_machine();
  const Plan plan = any_host ? make_plan({problem, nominal, nominal.cores}) : plan_for(problem);
  nb::dict row;
  row["kernel"] = plan.kernel.name;
  row["blocking"] = plan.describe_blocking();
  row["isa"] = plan.isa.name;
  row["workspace_bytes"] = plan.workspace_bytes();
  row["tasks"] = plan.count_tasks();
  row["threads"] = plan.threads;
  row["evenness"] = plan.evenness();
  row["cycles"] = plan.cycles;
  return row;
}

nb::list instruction_set_names() {
  nb::list names;
  for (const InstructionSet& set : instruction_sets()) names.append(set.name);
  return names;
}

nb::list kernel_names(std::string_view dtype) {
  nb::list names;
  for (const Kernel& kernel : kKernels) {
    if (kernel.takes_int8() == (dtype_named(dtype) == Dtype::kInt8)) names.append(kernel.name);
  }
  return names;
}

void configure_for_tests(std::string_view isa, std::string_view kernel, int64_t l1_bytes,
                         int64_t l2_bytes, int64_t cores, int64_t wake_cycles, bool widens) {
  Settings settings{this_machine(), std::string(kernel)};
  if (!isa.empty()) settings.machine.isa = choose_instruction_set(isa);
  if (widens) settings.machine.isa.bytes = false;
  if (l1_bytes > 0) settings.machine.l1_bytes = l1_bytes;
  if (l2_bytes > 0) settings.machine.l2_bytes = l2_bytes;
  if (cores > 0) settings.machine.cores = cores;
  if (wake_cycles > 0) settings.machine.wake_cycles = wake_cycles;
  require(kernel.empty() || std::ranges::count(kKernels, kernel, &Kernel::name),
          "no CPU kernel is called '", kernel, "'; kernels() lists them");
  configure(settings);
}

// The best of many short runs, since any of them may be interrupted.
double fma_peak(std::string_view dtype) {
  using Clock = std::chrono::steady_clock;
  const InstructionSet isa = this_machine().isa;
  const bool pairs = dtype == name_of(Dtype::kBfloat16) && isa.may_use_pairs();
  double best = 0;
  for (int run = 0; run < 50; ++run) {
    const auto start = Clock::now();
    const double operations = dtype == name_of(Dtype::kInt8)
                                  ? isa.variant->spin_int8(500'000, isa.int8_products())
                                  : isa.variant->spin(500'000, pairs, pairs && isa.amx);
    best = std::max(best, operations / std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

}  // namespace

void bind_cpu(nb::module_ module) {
  bind_handlers<Execute>(module, "cpu");
  module.def("plan", describe_plan, "problem"_a, "any_host"_a = false);
  module.def("cap_instruction_set", cap_instruction_set, "cap"_a);
  module.def("kernels", kernel_names, "dtype"_a = "float32");
  module.def("instruction_sets", instruction_set_names,
             "Those that this processor runs, the widest first.");
  module.def(
      "instruction_set", [] { return this_machine().isa.name; },
      "The one in use. Raises ValueError if JAXCONV_CPU_ISA names none.");
  module.def("fma_peak", fma_peak, "dtype"_a = "float32", nb::call_guard<nb::gil_scoped_release>(),
             "Measures the FLOP/s of the calling thread on operands of this type, in about 50 ms.");
  module.def("limit_threads", limit_threads, "most"_a, "Process-wide. Zero lifts the limit.");
  module.def("configure", configure_for_tests, "isa"_a = "", "kernel"_a = "", "l1_bytes"_a = 0,
             "l2_bytes"_a = 0, "cores"_a = 0, "wake_cycles"_a = 0, "widens"_a = false,
             "Process-wide, for tests. Omitted arguments return to their defaults.");
}

}  // namespace jaxconv
