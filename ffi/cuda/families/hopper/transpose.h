#pragma once

#include "core/types.h"

namespace jaxconv::cuda {

// source[tap, input, group, output] -> destination[tap, output, group, input]
struct TransposeArguments {
  static constexpr int kSide = 32;
  static constexpr int kThreads = 256;
  // The extra column puts the rows of a column in different banks.
  using Square = float[kSide][kSide + 1];

  // Of bytes, a thread turns so many inputs by so many outputs.
  static constexpr int kPieceInputs = 16, kPieceOutputs = 4;

  const float* source;
  float* destination;
  int taps, inputs, groups, outputs;
  bool of_bytes;  // Whatever the pointers say.

  constexpr int64_t blocks() const {
    const int64_t matrices = int64_t{taps} * groups;
    if (!of_bytes) return matrices * ceil_div(inputs, kSide) * ceil_div(outputs, kSide);
    return ceil_div(matrices * (inputs / kPieceInputs) * (outputs / kPieceOutputs), kThreads);
  }
};

struct WeightLimbsArguments : TransposeArguments {
  int elements;     // Of one limb. A workspace holds fewer than 2^31.
  bool transposes;  // Or backward-data takes them in the order that they have.
};

}  // namespace jaxconv::cuda
