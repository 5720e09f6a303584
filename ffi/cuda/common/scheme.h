// One row of jaxconv/_core/schemes.toml. Kernels take it as a template argument and planners as a
// value, so a layout written as a constexpr function of it serves both.
#pragma once

#include "core/types.h"

namespace jaxconv::cuda {

struct Extent {
  int m, n, k;
};

struct Scheme {
  // A TilingScheme counts K in units of so many bytes, whatever the operands' type.
  static constexpr int kKUnitBytes = 2;

  Extent tile;       // One matrix instruction.
  Extent partition;  // What one warp or warpgroup owns.
  Extent stage;      // What a block holds in one stage of shared memory.
  int stages;
  int swizzle;  // In bytes; zero for none.
  bool double_buffered;
  int cluster;

  constexpr int stage_k_bytes() const { return kKUnitBytes * stage.k; }
};

}  // namespace jaxconv::cuda
