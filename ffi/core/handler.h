// XLA's entry points, one for each version of the custom call and each stage of a backend:
//
//   XLA --attributes and arrays--> Version::decode --Call--> Stage::run
//
// A version is a struct like CallV1. A stage is a DefaultStage with a function `run`, whose
// arguments after the Call are those that its `bind` asks XLA for.
#pragma once

#include <tuple>

#include "core/call_v2.h"

namespace jaxconv {

// Every version that has been released stays here.
using CallVersions = std::tuple<CallV1, CallV2>;

// No exception may cross into XLA.
ffi::Error catch_errors(auto&& body) noexcept {
  try {
    body();
    return ffi::Error::Success();
  } catch (const ffi::Error& error) {
    return error;
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxconv: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxconv: ") + error.what());
  }
}

// What a stage has unless it says otherwise.
struct DefaultStage {
  static constexpr const char* kName = "execute";  // As jax.ffi.register_ffi_target knows it.
  static constexpr std::initializer_list<ffi::Traits> kTraits = {};
  static auto bind() { return ffi::Ffi::Bind(); }
};

template <class Version, class... Context>
auto decode_and_run(void (*run)(const Call&, Context...)) {
  return [run](Context... context, ffi::RemainingArgs operands, ffi::RemainingRets results,
               typename Version::Attributes attributes) {
    return catch_errors([&] { run(Version::decode(operands, results, attributes), context...); });
  };
}

template <class Version, class Stage>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  // Never destroyed: XLA's threads may outlive the static objects.
  static auto* const handler = Stage::bind()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .template Attrs<typename Version::Attributes>()
                                   .To(decode_and_run<Version>(Stage::run), Stage::kTraits)
                                   .release();
  return handler->Call(frame);
}

}  // namespace jaxconv
