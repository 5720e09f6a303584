// A version of the custom call that is never shipped, beside version 1, on a backend that only
// writes down the Call that it is given.
#include <cstring>

#include "core/handler.h"

namespace jaxconv {

// Unlike version 1 it is flat, takes names, and has one number for both sides of the padding.
struct TestVersion {
  struct Attributes {
    ffi::Span<const int64_t> kernel_size, stride, dilation, padding;
    std::string_view tensors, activation;
  };

  static Call decode(ffi::RemainingArgs operands, ffi::RemainingRets results, const Attributes& a) {
    PerFusedTensor<bool> fused;
    for (size_t i = 0; i < fused.size(); ++i) {
      fused[i] = a.tensors.find(kFusedTensors[i].name) != a.tensors.npos;
    }
    return make_call(operands, results,
                     {0, a.kernel_size, a.stride, a.dilation, a.padding, a.padding, 1}, fused,
                     {.epilogue = {.activation = {activation_named(a.activation)}}}, "", 0);
  }
};

struct Describe : DefaultStage {
  static void run(const Call& call) {
    const Problem& problem = call.problem;
    const auto first_of = [](const void* data) { return *static_cast<const float*>(data); };
    const float facts[] = {float(problem.taps()),
                           float(problem.axes.back().padding_low),
                           float(problem.fusion.epilogue.activation.kind),
                           float(problem.fusion.has(kBias)),
                           first_of(call.first.rhs),
                           first_of(call.first.fused[kResidual])};
    std::memcpy(call.first.result, facts, sizeof facts);
  }
};

}  // namespace jaxconv

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxconv::TestVersion::Attributes,
                                      StructMember<Span<const int64_t>>("kernel_size"),
                                      StructMember<Span<const int64_t>>("stride"),
                                      StructMember<Span<const int64_t>>("dilation"),
                                      StructMember<Span<const int64_t>>("padding"),
                                      StructMember<std::string_view>("tensors"),
                                      StructMember<std::string_view>("activation"));

extern "C" XLA_FFI_Error* first(XLA_FFI_CallFrame* frame) {
  return jaxconv::handle<jaxconv::CallV1, jaxconv::Describe>(frame);
}

extern "C" XLA_FFI_Error* second(XLA_FFI_CallFrame* frame) {
  return jaxconv::handle<jaxconv::TestVersion, jaxconv::Describe>(frame);
}
