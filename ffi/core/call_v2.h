// The custom call, version 2. Exported programs hold it, so it never changes. It has every step of
// core/fusion.h, may be quantised, and may allow reassociation.
//
//   operands    lhs, rhs, then the operands among `tensors`
//   results     result, then the results among `tensors`, then the workspace
//   attributes  params (as in version 1), steps, options
#pragma once

#include <cmath>

#include "core/call_v1.h"

namespace jaxconv {

struct CallV2 {
  static constexpr int kNumber = 2;

  struct Steps {
    int64_t tensors;  // Bit i says that the call has row i of kFusedTensors.
    int64_t input;
    ffi::Span<const int64_t> pad_modes;
    ffi::Span<const int64_t> activations;  // Of the prologue, the cotangent and the epilogue.
    ffi::Span<const float> slopes;         // Likewise.
    int64_t residual_is_late, norm;
    float epsilon;

    PerFusedTensor<bool> fused() const {
      in_range("tensors", tensors, 0, (int64_t{2} << kPeak) - 1);
      PerFusedTensor<bool> fused;
      for (size_t i = 0; i < fused.size(); ++i) fused[i] = tensors >> i & 1;
      return fused;
    }

    StepOptions options(size_t rank) const {
      require(activations.size() == 3 && slopes.size() == 3, "three activations are needed");
      require(pad_modes.size() == rank && rank <= kMaxRank, "each axis needs one pad mode");
      // Plans are cached by their problem, which a NaN would make equal to any other.
      const auto finite = [](const char* name, float value) {
        require(std::isfinite(value), name, " must be finite, but is ", value);
        return value;
      };
      const auto activation = [&](int i) {
        return Nonlinearity{numbered("activation", activations[i], Activation::kExactGelu),
                            finite("a slope", slopes[i])};
      };
      StepOptions options{
          .input = numbered("input", input, Place::kResult),
          .prologue = {activation(0)},
          .cotangent_activation = activation(1),
          .epilogue = {activation(2), residual_is_late != 0, numbered("norm", norm, Norm::kLayer),
                       finite("epsilon", epsilon)}};
      for (size_t i = 0; i < rank; ++i) {
        options.pad_modes[i] = numbered("a pad mode", pad_modes[i], PadMode::kWrap);
      }
      return options;
    }
  };

  struct Options {
    std::string_view scheme;
    int64_t split_k, reassociates;
  };

  struct Attributes {
    CallV1::Geometry params;
    Steps steps;
    Options options;
  };

  static Call decode(ffi::RemainingArgs operands, ffi::RemainingRets results,
                     const Attributes& attributes) {
    const auto& [params, steps, options] = attributes;
    Call call =
        make_call(operands, results, params, steps.fused(),
                  steps.options(params.kernel_size.size()), options.scheme, options.split_k);
    call.problem.reassociates = options.reassociates != 0;
    return call;
  }
};

}  // namespace jaxconv

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxconv::CallV2::Steps, StructMember<int64_t>("tensors"),
                                      StructMember<int64_t>("input"),
                                      StructMember<Span<const int64_t>>("pad_modes"),
                                      StructMember<Span<const int64_t>>("activations"),
                                      StructMember<Span<const float>>("slopes"),
                                      StructMember<int64_t>("residual_is_late"),
                                      StructMember<int64_t>("norm"),
                                      StructMember<float>("epsilon"));

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxconv::CallV2::Options,
                                      StructMember<std::string_view>("scheme"),
                                      StructMember<int64_t>("split_k"),
                                      StructMember<int64_t>("reassociates"));

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxconv::CallV2::Attributes,
                                      StructMember<jaxconv::CallV1::Geometry>("params"),
                                      StructMember<jaxconv::CallV2::Steps>("steps"),
                                      StructMember<jaxconv::CallV2::Options>("options"));
