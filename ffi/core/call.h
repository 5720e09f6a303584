// The custom call, version 1. Exported programs hold it, so it never changes.
//
//   operands    lhs, rhs, bias if has_bias, residual if has_residual
//   results     result, workspace (uint8[instances, bytes])
//   attributes  params, options
//
// Every operand and result has a leading instance axis, along which XLA may shard the call.
// The instances are independent convolutions of one shape.
#pragma once

#include <string_view>

#include "core/problem.h"
#include "xla/ffi/api/ffi.h"

namespace jaxconv {

namespace ffi = xla::ffi;

struct ParamsAttribute {
  int64_t operation;
  ffi::Span<const int64_t> kernel_size, stride, dilation, padding_low, padding_high;
  int64_t groups;
};

struct OptionsAttribute {
  int64_t has_bias;
  int64_t has_residual;
  int64_t activation;
  std::string_view scheme;  // The name of a tiling scheme, or empty to let the handler choose.
  int64_t split_k;          // Zero lets the handler choose.
};

struct Call {
  Problem problem;
  OptionsAttribute options;
  int64_t instances;
  Buffers first;  // The first instance.

  Buffers buffers(int64_t instance) const;
};

// Throws std::invalid_argument unless attributes and buffers agree.
Call decode_call(ffi::RemainingArgs operands, ffi::RemainingRets results,
                 const ParamsAttribute& params, const OptionsAttribute& options);

// Adds the arguments of decode_call to a binding.
template <class Binding>
auto bind_call(Binding&& binding) {
  return std::forward<Binding>(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<ParamsAttribute>("params")
      .template Attr<OptionsAttribute>("options");
}

// No exception may cross into XLA.
ffi::Error catch_errors(auto&& body) noexcept {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxconv: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxconv: ") + error.what());
  }
}

}  // namespace jaxconv

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxconv::ParamsAttribute, StructMember<int64_t>("operation"),
                                      StructMember<Span<const int64_t>>("kernel_size"),
                                      StructMember<Span<const int64_t>>("stride"),
                                      StructMember<Span<const int64_t>>("dilation"),
                                      StructMember<Span<const int64_t>>("padding_low"),
                                      StructMember<Span<const int64_t>>("padding_high"),
                                      StructMember<int64_t>("groups"));

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxconv::OptionsAttribute, StructMember<int64_t>("has_bias"),
                                      StructMember<int64_t>("has_residual"),
                                      StructMember<int64_t>("activation"),
                                      StructMember<std::string_view>("scheme"),
                                      StructMember<int64_t>("split_k"));
