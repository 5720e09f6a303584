#pragma once

#include "cuda/common/epilogue.h"

namespace jaxconv::cuda {

struct ReduceArguments {
  static constexpr int kThreads = 256;
  static constexpr int kElementsPerThread = 4;

  const float* parts;  // [splits, part_stride], each part laid out like the result.
  int64_t part_stride;
  int64_t elements;
  int channels;
  int splits;
  int lanes;  // How many threads share the parts of one element: a power of two, 32 at most.
  Epilogue epilogue;
};

}  // namespace jaxconv::cuda
