// jaxconv._native.simulator, and the XLA handler that runs the CUDA path in the simulator.
#include "bindings.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <cfenv>
#include <chrono>
#include <cstring>

#include "cuda/handler.h"
#include "cuda/planning/plan.h"
#include "simulator/driver.h"

namespace jaxconv {
namespace {

using namespace nb::literals;
using namespace simulator;

std::vector<Buffer> buffers_of(const Call& call) {
  std::vector<Buffer> buffers;
  auto add = [&](const char* name, const void* data, int64_t instance_bytes, bool writable) {
    const uint64_t bytes = call.instances * instance_bytes;
    if (bytes) buffers.push_back({name, uint64_t(data), bytes, writable});
  };
  add("lhs", call.first.lhs, call.problem.lhs_bytes(), false);
  add("rhs", call.first.rhs, call.problem.rhs_bytes(), false);
  for (size_t i = 0; i < kFusedTensors.size(); ++i) {
    const FusedTensor& row = kFusedTensors[i];
    add(row.name, call.first.fused[i], call.problem.fused_bytes(Fused(i)), row.is_result());
  }
  add("the result", call.first.result, call.problem.result_bytes(), true);
  add("the workspace", call.first.workspace, call.first.workspace_bytes, true);
  return buffers;
}

// The last blocks of a grid write near the end. Pages that nobody touches cost no memory.
void poison_results(const BorrowedBuffers& borrowed) {
  constexpr uint64_t kTailBytes = 128 << 20;
  for (const Buffer& buffer : borrowed.buffers) {
    if (!buffer.writable) continue;
    const uint64_t bytes =
        std::min(buffer.bytes, borrowed.settings.last_blocks ? kTailBytes : UINT64_MAX);
    std::memset(reinterpret_cast<void*>(buffer.address + buffer.bytes - bytes), kPoison, bytes);
  }
}

// XLA's threads flush subnormal numbers to zero, and a GPU does not.
struct IeeeArithmetic {
  IeeeArithmetic() { std::fegetenv(&before), std::fesetenv(FE_DFL_ENV); }
  ~IeeeArithmetic() { std::fesetenv(&before); }

  std::fenv_t before;
};

struct Simulate : DefaultStage {
  static void run(const Call& call) try {
    const IeeeArithmetic arithmetic;
    take_fault();
    static const cuda::Driver driver(get_proc_address);
    const BorrowedBuffers borrowed(buffers_of(call));
    poison_results(borrowed);
    cuda::prepare(driver, call);
    cuda::execute(driver, nullptr, call);
  } catch (const std::exception&) {
    // The host code sees only an error code, as it would from a GPU.
    const std::string fault = take_fault();
    if (fault.empty()) throw;
    throw ffi::Error::Internal("jaxconv simulator: " + fault);
  }
};

CUresult return_at_once(auto...) { return CUDA_SUCCESS; }

// For each call of the CUDA handler, from a decoded problem on. Nothing is launched.
double host_seconds(const Problem& problem, int calls) {
  static const cuda::Driver driver = [] {
    cuda::Driver idle(get_proc_address);
    idle.cuModuleLoadData = return_at_once;
    idle.cuModuleGetFunction = [](CUfunction* function, CUmodule, const char* name) {
      *function = reinterpret_cast<CUfunction>(const_cast<char*>(name));
      return CUDA_SUCCESS;
    };
    idle.cuFuncSetAttribute = return_at_once;
    idle.cuTensorMapEncodeTiled = return_at_once;
    idle.cuTensorMapEncodeIm2col = return_at_once;
    idle.cuLaunchKernelEx = return_at_once;
    return idle;
  }();
  const Call call{
      .problem = problem, .instances = 1, .first = {.workspace_bytes = cuda::kMaxWorkspaceBytes}};
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) cuda::execute(driver, nullptr, call);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
}

nb::dict describe_counters() {
  const Counters totals = counters();
  int64_t conflicts = 0;
  for (const auto& [place, count] : totals.bank_conflicts) conflicts += count;
  nb::dict result;
  result["launches"] = totals.launches;
  result["matrix_flops"] = totals.matrix_flops;
  result["loaded_bytes"] = totals.tma_bytes + totals.cp_async_bytes + totals.plain_load_bytes;
  result["tma_bytes"] = totals.tma_bytes;
  result["tma_fill_bytes"] = totals.fill_bytes;
  result["tma_stored_bytes"] = totals.tma_stored_bytes;
  result["cp_async_bytes"] = totals.cp_async_bytes;
  result["plain_load_bytes"] = totals.plain_load_bytes;
  result["bank_conflicts"] = conflicts;
  result["bank_conflicts_by_line"] = totals.bank_conflicts;
  result["executed"] = totals.executed;
  return result;
}

}  // namespace

void bind_simulator(nb::module_ module) {
  const Settings defaults;
  bind_handlers<Simulate>(module, "simulator");
  module.def("device", posed_device);
  module.def(
      "configure",
      [](int architecture, int multiprocessors, uint64_t seed, int64_t last_blocks, bool guess,
         bool profile) {
        configure({architecture, multiprocessors, seed, last_blocks, guess, profile});
      },
      "architecture"_a = defaults.architecture, "multiprocessors"_a = defaults.multiprocessors,
      "seed"_a = defaults.seed, "last_blocks"_a = defaults.last_blocks,
      "unconfirmed"_a = defaults.unconfirmed, "profile"_a = defaults.profile,
      "For the whole process. Omitted arguments return to their defaults.");
  module.def("substitute_kernels", substitute_kernels, "ptx"_a,
             "By name, the PTX that runs in place of a kernel's own. An empty dict restores all.");
  module.def("host_seconds", host_seconds, "problem"_a, "calls"_a);
  module.def("counters", describe_counters);
  module.def("reset_counters", reset_counters);
  module.def(
      "entry_point", [] { return reinterpret_cast<uintptr_t>(get_proc_address); },
      "The address of the simulator's cuGetProcAddress.");
  module.def("take_fault", take_fault, "Why this thread's last driver call failed.");
}

}  // namespace jaxconv
