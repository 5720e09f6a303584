// How the kernels that work from plain pointers see their tensors: as matrices with one row for
// each pixel. Rows are counted in 32 bits and addressed in 64.
#pragma once

#include "cuda/common/epilogue.h"
#include "cuda/common/fast_divisor.h"

namespace jaxconv::cuda {

struct Row {
  int index;
  bool exists;
};

struct Source {
  const char* data;
  uint32_t row_bytes;
  int copy_bytes;  // The widest copy that the kernel's runs of channels allow: 16, 4 or 2.
};

// The result or, in a split reduction, the float32 parts in the workspace.
struct Destination {
  Epilogue epilogue;
  int64_t part_stride;
  int channels;
  bool aligned;  // Each thread's run of channels is whole, and takes one vector access.
};

}  // namespace jaxconv::cuda
