// The custom call, version 1. Exported programs hold it, so it never changes.
//
//   operands    lhs, rhs, bias if has_bias, residual if has_residual
//   results     result, workspace
//   attributes  params, options
#pragma once

#include "core/call.h"
#include "core/error.h"

namespace jaxconv {

struct CallV1 {
  static constexpr int kNumber = 1;

  struct Geometry {
    int64_t operation;
    ffi::Span<const int64_t> kernel_size, stride, dilation, padding_low, padding_high;
    int64_t groups;

    operator Params() const {
      return {operation, kernel_size, stride, dilation, padding_low, padding_high, groups};
    }
  };

  struct Options {
    int64_t has_bias, has_residual, activation;
    std::string_view scheme;
    int64_t split_k;
  };

  struct Attributes {
    Geometry params;
    Options options;
  };

  static Call decode(ffi::RemainingArgs operands, ffi::RemainingRets results,
                     const Attributes& attributes) {
    const auto& [params, options] = attributes;
    PerFusedTensor<bool> fused{};
    fused[kBias] = options.has_bias;
    fused[kResidual] = options.has_residual;
    const Activation activation = numbered("activation", options.activation, Activation::kGelu);
    const Call call =
        make_call(operands, results, params, fused, {.epilogue = {.activation = {activation}}},
                  options.scheme, options.split_k);
    require(is_float(call.problem.rhs_dtype), "version 1 takes no ",
            name_of(call.problem.rhs_dtype));
    return call;
  }
};

}  // namespace jaxconv

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxconv::CallV1::Geometry, StructMember<int64_t>("operation"),
                                      StructMember<Span<const int64_t>>("kernel_size"),
                                      StructMember<Span<const int64_t>>("stride"),
                                      StructMember<Span<const int64_t>>("dilation"),
                                      StructMember<Span<const int64_t>>("padding_low"),
                                      StructMember<Span<const int64_t>>("padding_high"),
                                      StructMember<int64_t>("groups"));

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxconv::CallV1::Options, StructMember<int64_t>("has_bias"),
                                      StructMember<int64_t>("has_residual"),
                                      StructMember<int64_t>("activation"),
                                      StructMember<std::string_view>("scheme"),
                                      StructMember<int64_t>("split_k"));

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxconv::CallV1::Attributes,
                                      StructMember<jaxconv::CallV1::Geometry>("params"),
                                      StructMember<jaxconv::CallV1::Options>("options"));
