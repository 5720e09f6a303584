// Chooses a kernel and block sizes from the shapes and the caches.
#pragma once

#include <optional>
#include <string>

#include "cpu/geometry.h"
#include "cpu/machine.h"

namespace jaxconv::cpu {

// Named by what the lanes of a vector hold.
enum class Lanes {
  kOutputs,   // Output channels of one group: an outer product, as in a matrix multiplication.
  kSum,       // Terms of one sum: a dot product, for few output channels.
  kChannels,  // Output channels of several groups: depthwise layers and small groups.
  kPixels,    // Neighbouring pixels: layers with hardly any channels.
};

enum class Driver { kDirect, kStencil, kWeightGradient };

// How much of each axis is in the cache at one time. The direct driver counts all pixels and all
// taps along the last axis.
struct Block {
  int64_t images = 1;
  Point pixels{1, 1, 1};
  Point taps{1, 1, 1};
  int64_t inputs = 1;
  int64_t outputs = 1;
};

struct Plan {
  Problem problem;        // Simplified.
  int64_t bias_channels;  // After so many channels of the simplified result, the bias repeats.
  InstructionSet isa;
  Lanes lanes;
  bool pairs = false;  // Operands stay bfloat16, two terms of the sum to a lane.
  Block block;
  int stencil_width = 0;  // In vectors.
  int64_t splits = 1;     // Parts of the sum over pixels, in a weight gradient.
  int64_t threads = 1;    // How many are worth waking.

  Driver driver() const;
  // Whether a task takes channels of one group only.
  bool by_group() const { return lanes == Lanes::kOutputs || lanes == Lanes::kSum; }
  int64_t workspace_bytes() const;
  std::string kernel_name() const;
  std::string describe_blocking() const;
};

struct Request {
  Problem problem;
  Machine machine;
  int64_t threads;             // Changes how work is divided, but never the order of a sum.
  std::optional<Lanes> lanes;  // For tests: use this kernel if it can take the problem.
};

Plan make_plan(const Request& request);

const char* name_of(Lanes lanes);

}  // namespace jaxconv::cpu
