#pragma once

namespace jaxconv::cuda {

// source[tap, input, group, output] -> destination[tap, output, group, input]
struct TransposeArguments {
  static constexpr int kSide = 32;
  static constexpr int kThreads = 256;
  // The extra column puts the rows of a column in different banks.
  using Square = float[kSide][kSide + 1];

  const float* source;
  float* destination;
  int inputs, groups, outputs;
};

struct WeightLimbsArguments : TransposeArguments {
  int elements;     // Of one limb. A workspace holds fewer than 2^31.
  bool transposes;  // Or backward-data takes them in the order that they have.
};

}  // namespace jaxconv::cuda
