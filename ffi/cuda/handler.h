// The two stages of a call on a GPU. The simulator's handler runs the same two.
#pragma once

#include "core/call.h"
#include "cuda/runtime/driver.h"

namespace jaxconv::cuda {

// Loads the call's kernels. Loading while other GPUs wait in a collective can deadlock, so it
// happens before execution starts.
void prepare(const Driver& driver, const Call& call);

void execute(const Driver& driver, CUstream stream, const Call& call);

XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxconv_cuda_prepare);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxconv_cuda_execute);

}  // namespace jaxconv::cuda
