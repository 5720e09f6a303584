// jaxconv._native: the handlers, and the questions that lowering asks before it emits a call.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "build_facts.h"
#include "core/error.h"
#include "core/problem.h"

namespace jaxconv {
namespace {

using namespace nb::literals;
using Sizes = std::vector<int64_t>;
using Described = std::pair<std::string, Sizes>;  // The name of a dtype, and a shape.

Tensor as_tensor(const Described& described) {
  return {dtype_named(described.first), described.second};
}

void construct_problem(Problem* self, int64_t operation, const Sizes& kernel_size,
                       const Sizes& stride, const Sizes& dilation, const Sizes& padding_low,
                       const Sizes& padding_high, int64_t groups, const Described& lhs,
                       const Described& rhs, const Described& result,
                       const std::optional<Described>& bias, bool residual,
                       const std::optional<std::string>& activation) {
  Tensors tensors{as_tensor(lhs), as_tensor(rhs), as_tensor(result)};
  if (bias) tensors.fused[kBias] = as_tensor(*bias);
  if (residual) tensors.fused[kResidual] = tensors.result;
  new (self) Problem(
      make_problem({operation, kernel_size, stride, dilation, padding_low, padding_high, groups},
                   tensors, {activation_named(activation.value_or("none"))}));
}

}  // namespace

NB_MODULE(_native, module) {
  nb::class_<Problem>(module, "Problem", "One instance of a call, checked as the handlers do.")
      .def("__init__", construct_problem, nb::kw_only(), "operation"_a, "kernel_size"_a, "stride"_a,
           "dilation"_a, "padding_low"_a, "padding_high"_a, "groups"_a, "lhs"_a, "rhs"_a,
           "result"_a, "bias"_a = nb::none(), "residual"_a = false, "activation"_a = nb::none());
  module.def(
      "activation_number",
      [](const std::optional<std::string>& name) {
        return int(activation_named(name.value_or("none")));
      },
      "name"_a.none(), "What a custom call stores for it.");

  bind_cpu(module.def_submodule("cpu"));
#ifdef JAXCONV_WHY_NO_CUDA
  module.attr("has_cuda") = false;
  module.attr("why_no_cuda") = JAXCONV_WHY_NO_CUDA;
#else
  bind_cuda(module.def_submodule("cuda"));
  bind_simulator(module.def_submodule("simulator"));
  module.attr("has_cuda") = true;
  module.attr("why_no_cuda") = nb::none();
#endif
}

}  // namespace jaxconv
