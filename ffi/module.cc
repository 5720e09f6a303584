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

// The steps come as the newest version of the call has them, and `fused` in its order.
void construct_problem(Problem* self, int64_t operation, const Sizes& kernel_size,
                       const Sizes& stride, const Sizes& dilation, const Sizes& padding_low,
                       const Sizes& padding_high, int64_t groups, const Described& lhs,
                       const Described& rhs, const Described& result,
                       const std::vector<Described>& fused, int64_t tensors, int64_t input,
                       const Sizes& pad_modes, const Sizes& activations,
                       const std::vector<float>& slopes, int64_t residual_is_late, int64_t norm,
                       float epsilon, bool reassociates) {
  const CallV2::Steps steps{tensors,          input, pad_modes, activations, slopes,
                            residual_is_late, norm,  epsilon};
  Tensors all{as_tensor(lhs), as_tensor(rhs), as_tensor(result)};
  const PerFusedTensor<bool> present = steps.fused();
  for (size_t i = 0, taken = 0; i < present.size(); ++i) {
    if (present[i]) all.fused[i] = as_tensor(fused.at(taken++));
  }
  new (self) Problem(
      make_problem({operation, kernel_size, stride, dilation, padding_low, padding_high, groups},
                   all, steps.options(kernel_size.size())));
  self->reassociates = reassociates;
}

std::vector<std::string> fused_tensor_names() {
  std::vector<std::string> names;
  for (const FusedTensor& row : kFusedTensors) names.push_back(row.name);
  return names;
}

}  // namespace

NB_MODULE(_native, module) {
  nb::class_<Problem>(module, "Problem", "One instance of a call, checked as the handlers do.")
      .def("__init__", construct_problem, nb::kw_only(), "operation"_a, "kernel_size"_a, "stride"_a,
           "dilation"_a, "padding_low"_a, "padding_high"_a, "groups"_a, "lhs"_a, "rhs"_a,
           "result"_a, "fused"_a, "tensors"_a, "input"_a, "pad_modes"_a, "activations"_a,
           "slopes"_a, "residual_is_late"_a, "norm"_a, "epsilon"_a, "reassociates"_a = false);
  module.def(
      "activation_number",
      [](const std::optional<std::string>& name) {
        return int(activation_named(name.value_or("none")));
      },
      "name"_a.none(), "What a custom call stores for it.");
  module.def("fused_tensors", fused_tensor_names, "Their names, in the order of a call.");

  module.attr("max_exact_terms") = kMaxExactTerms;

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
