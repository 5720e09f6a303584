#include "core/call.h"

#include "core/error.h"

namespace jaxconv {
namespace {

template <class T>
T unwrap(ffi::ErrorOr<T> value) {
  require(value.has_value(), "operands and results must be arrays");
  return *value;
}

ffi::DataType xla_type(Dtype dtype) {
  switch (dtype) {
    case Dtype::kBfloat16:
      return ffi::BF16;
    case Dtype::kFloat16:
      return ffi::F16;
    case Dtype::kFloat32:
      return ffi::F32;
    case Dtype::kInt8:
      return ffi::S8;
    case Dtype::kFloat8E4M3Fn:
      return ffi::F8E4M3FN;
    case Dtype::kFloat8E5M2:
      return ffi::F8E5M2;
    case Dtype::kInt32:
      return ffi::S32;
  }
  __builtin_unreachable();
}

Dtype dtype_of(const char* name, ffi::DataType type) {
  for (auto [dtype, _] : kDtypes) {
    if (type == xla_type(dtype)) return dtype;
  }
  std::string names;
  for (const auto& row : kDtypes) {
    names += concat(names.empty() ? "" : &row == &kDtypes.back() ? " or " : ", ", row.name);
  }
  throw std::invalid_argument(concat(name, " must be ", names, ", but is ", type));
}

template <class T>
T* advance(T* pointer, int64_t bytes) {
  // Absent tensors stay null.
  return pointer ? reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + bytes) : nullptr;
}

}  // namespace

Buffers Call::buffers(int64_t instance) const {
  Buffers buffers{.lhs = advance(first.lhs, instance * problem.lhs_bytes()),
                  .rhs = advance(first.rhs, instance * problem.rhs_bytes()),
                  .result = advance(first.result, instance * problem.result_bytes()),
                  .workspace = advance(first.workspace, instance * first.workspace_bytes),
                  .workspace_bytes = first.workspace_bytes};
  for (size_t i = 0; i < kFusedTensors.size(); ++i) {
    buffers.fused[i] = advance(first.fused[i], instance * problem.fused_bytes(Fused(i)));
  }
  return buffers;
}

Call make_call(ffi::RemainingArgs operands, ffi::RemainingRets results, const Params& params,
               const PerFusedTensor<bool>& fused, const StepOptions& options,
               std::string_view scheme, int64_t split_k) {
  size_t operand_count = 2, result_count = 2;
  for (size_t i = 0; i < fused.size(); ++i) {
    (kFusedTensors[i].is_result() ? result_count : operand_count) += fused[i];
  }
  require(operands.size() == operand_count && results.size() == result_count, "the call needs ",
          operand_count, " operands and ", result_count, " results, but has ", operands.size(),
          " and ", results.size());
  require(split_k >= 0, "split_k must not be negative, but is ", split_k);

  const ffi::AnyBuffer workspace = *unwrap(results.get<ffi::AnyBuffer>(result_count - 1));
  require(workspace.element_type() == ffi::U8 && workspace.dimensions().size() == 2,
          "the workspace must be uint8[instances, bytes]");
  Call call{.scheme = scheme,
            .split_k = split_k,
            .instances = workspace.dimensions()[0],
            .first = {.workspace = workspace.untyped_data(),
                      .workspace_bytes = size_t(workspace.dimensions()[1])}};

  size_t operands_taken = 0, results_taken = 0;
  const auto take = [&](const char* name, auto*& data, bool is_result = false) -> Tensor {
    const ffi::AnyBuffer array = is_result ? *unwrap(results.get<ffi::AnyBuffer>(results_taken++))
                                           : unwrap(operands.get<ffi::AnyBuffer>(operands_taken++));
    const std::span<const int64_t> shape = array.dimensions();
    require(!shape.empty() && shape[0] == call.instances, name, " needs a leading axis of ",
            call.instances, " instances, like the workspace");
    data = array.untyped_data();
    return {dtype_of(name, array.element_type()), shape.subspan(1)};
  };
  Tensors tensors{.lhs = take("lhs", call.first.lhs),
                  .rhs = take("rhs", call.first.rhs),
                  .result = take("the result", call.first.result, /*is_result=*/true)};
  for (size_t i = 0; i < fused.size(); ++i) {
    const FusedTensor& row = kFusedTensors[i];
    if (fused[i]) tensors.fused[i] = take(row.name, call.first.fused[i], row.is_result());
  }
  call.problem = make_problem(params, tensors, options);
  return call;
}

}  // namespace jaxconv
