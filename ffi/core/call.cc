#include "core/call.h"

#include "core/error.h"

namespace jaxconv {
namespace {

std::span<const int64_t> as_span(ffi::Span<const int64_t> values) {
  return {values.begin(), values.size()};
}

template <class T>
T unwrap(ffi::ErrorOr<T> value) {
  require(value.has_value(), "operands and results must be arrays");
  return *value;
}

Dtype dtype_of(const char* name, ffi::DataType type) {
  if (type == ffi::BF16) return Dtype::kBfloat16;
  if (type == ffi::F16) return Dtype::kFloat16;
  require(type == ffi::F32, name, " must be bfloat16, float16 or float32, but is ", type);
  return Dtype::kFloat32;
}

Tensor one_instance(const char* name, const ffi::AnyBuffer& buffer, int64_t instances) {
  const auto shape = as_span(buffer.dimensions());
  require(!shape.empty() && shape[0] == instances, name, " needs a leading axis of ", instances,
          " instances, like the workspace");
  return {dtype_of(name, buffer.element_type()), shape.subspan(1)};
}

template <class T>
T* advance(T* pointer, int64_t bytes) {
  // Absent operands stay null.
  return pointer ? reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + bytes) : nullptr;
}

}  // namespace

Buffers Call::buffers(int64_t instance) const {
  const auto step = [&](auto* data, Dtype dtype, int64_t elements) {
    return advance(data, instance * size_of(dtype) * elements);
  };
  Buffers buffers{.lhs = step(first.lhs, problem.lhs_dtype, problem.lhs_elements()),
                  .rhs = step(first.rhs, problem.rhs_dtype, problem.rhs_elements()),
                  .result = step(first.result, problem.result_dtype, problem.result_elements()),
                  .workspace = advance(first.workspace, instance * first.workspace_bytes),
                  .workspace_bytes = first.workspace_bytes};
  for (size_t i = 0; i < kFusedTensors.size(); ++i) {
    if (const auto dtype = problem.fusion.dtypes[i]) {
      buffers.fused[i] = step(first.fused[i], *dtype, problem.elements(kFusedTensors[i].shape));
    }
  }
  return buffers;
}

Call decode_call(ffi::RemainingArgs operands, ffi::RemainingRets results,
                 const ParamsAttribute& params, const OptionsAttribute& options) {
  const size_t expected = 2 + (options.has_bias != 0) + (options.has_residual != 0);
  require(operands.size() == expected && results.size() == 2, "the call needs ", expected,
          " operands and 2 results, but has ", operands.size(), " and ", results.size());
  require(options.split_k >= 0, "split_k must not be negative, but is ", options.split_k);

  const ffi::AnyBuffer result = *unwrap(results.get<ffi::AnyBuffer>(0));
  const ffi::AnyBuffer workspace = *unwrap(results.get<ffi::AnyBuffer>(1));
  require(workspace.element_type() == ffi::U8 && workspace.dimensions().size() == 2,
          "the workspace must be uint8[instances, bytes]");
  Call call{.options = options,
            .instances = workspace.dimensions()[0],
            .first = {.result = result.untyped_data(),
                      .workspace = workspace.untyped_data(),
                      .workspace_bytes = size_t(workspace.dimensions()[1])}};

  size_t taken = 0;
  auto next_operand = [&](const char* name, auto*& data) {
    const auto buffer = unwrap(operands.get<ffi::AnyBuffer>(taken++));
    data = buffer.untyped_data();
    return one_instance(name, buffer, call.instances);
  };
  Tensors tensors{.lhs = next_operand("lhs", call.first.lhs),
                  .rhs = next_operand("rhs", call.first.rhs),
                  .result = one_instance("the result", result, call.instances)};
  if (options.has_bias) tensors.fused[kBias] = next_operand("bias", call.first.fused[kBias]);
  if (options.has_residual)
    tensors.fused[kResidual] = next_operand("residual", call.first.fused[kResidual]);

  call.problem =
      make_problem({params.operation, as_span(params.kernel_size), as_span(params.stride),
                    as_span(params.dilation), as_span(params.padding_low),
                    as_span(params.padding_high), params.groups},
                   tensors, {activation_numbered(options.activation)});
  return call;
}

}  // namespace jaxconv
