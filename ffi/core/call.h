// A custom call as the backends see it, whichever version XLA made it from.
//
// Every operand and result has a leading instance axis, along which XLA may shard the call.
// The instances are independent convolutions of one shape.
#pragma once

#include <string_view>

#include "core/problem.h"
#include "xla/ffi/api/ffi.h"

namespace jaxconv {

namespace ffi = xla::ffi;

struct Call {
  Problem problem;
  std::string_view scheme;  // The name of a tiling scheme, or empty to let the handler choose.
  int64_t split_k;          // Zero lets the handler choose.
  int64_t instances;
  Buffers first;  // The first instance.

  Buffers buffers(int64_t instance) const;
};

// Throws std::invalid_argument unless attributes and arrays agree. The arrays come in this order:
//
//   operands  lhs, rhs, then the operands among `fused`
//   results   result, then the results among `fused`, then the workspace (uint8[instances, bytes])
Call make_call(ffi::RemainingArgs operands, ffi::RemainingRets results, const Params& params,
               const PerFusedTensor<bool>& fused, const StepOptions& options,
               std::string_view scheme, int64_t split_k);

}  // namespace jaxconv
