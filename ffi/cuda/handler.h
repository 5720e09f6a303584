// The two stages of a call on a GPU. The simulator's handler runs the same two.
#pragma once

#include "core/handler.h"
#include "cuda/runtime/driver.h"

namespace jaxconv::cuda {

// Loads the call's kernels. Loading while other GPUs wait in a collective can deadlock, so it
// happens before execution starts.
void prepare(const Driver& driver, const Call& call);

void execute(const Driver& driver, CUstream stream, const Call& call);

struct Prepare : DefaultStage {
  static constexpr const char* kName = "prepare";
  static auto bind() { return ffi::Ffi::BindPrepare(); }
  static void run(const Call& call) { prepare(system_driver(), call); }
};

struct Execute : DefaultStage {
  static constexpr std::initializer_list<ffi::Traits> kTraits = {ffi::Traits::kCmdBufferCompatible};
  static auto bind() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>(); }
  static void run(const Call& call, CUstream stream) { execute(system_driver(), stream, call); }
};

}  // namespace jaxconv::cuda
