// Chooses a kernel and block sizes from the shapes and the caches.
#pragma once

#include <string>

#include "cpu/machine.h"
#include "cpu/operand.h"
#include "cpu/partial_sums.h"

namespace jaxconv::cpu {

// The loops around a microkernel, which find and pack its operands.
enum class Macrokernel {
  kDirect,
  kLanewise,
  kStencil,
  kWeightGradient,
  kLanewiseGradient,
  kWinograd,
  kWinogradGradient,
  kInt8
};

// What the lanes of a vector hold.
enum class Lanes {
  kOutputs,   // Output channels of one group: an outer product, as in a matrix multiplication.
  kSum,       // Terms of one sum: a dot product, for few output channels.
  kChannels,  // Output channels of several groups: depthwise layers and small groups.
  kPixels,    // Neighbouring pixels: layers with hardly any channels.
};

struct Kernel {
  std::string_view name;
  Macrokernel macrokernel;
  Lanes lanes;
  bool packs = true;  // If not, it reads the weights where they lie, one tap at a time.

  bool takes_int8() const { return macrokernel == Macrokernel::kInt8; }
  bool reassociates() const {
    return macrokernel == Macrokernel::kWinograd || macrokernel == Macrokernel::kWinogradGradient;
  }
};

// The outer products can take any problem of their operations and types.
inline constexpr Kernel kKernels[] = {
    {"direct_outer", Macrokernel::kDirect, Lanes::kOutputs},
    {"direct_unpacked", Macrokernel::kDirect, Lanes::kOutputs, /*packs=*/false},
    {"direct_dot", Macrokernel::kDirect, Lanes::kSum},
    {"direct_dot_unpacked", Macrokernel::kDirect, Lanes::kSum, /*packs=*/false},
    {"lanewise", Macrokernel::kLanewise, Lanes::kChannels},
    {"stencil_channels", Macrokernel::kStencil, Lanes::kChannels},
    {"stencil_pixels", Macrokernel::kStencil, Lanes::kPixels},
    {"gradient_outer", Macrokernel::kWeightGradient, Lanes::kOutputs},
    {"gradient_dot", Macrokernel::kWeightGradient, Lanes::kSum},
    {"gradient_channels", Macrokernel::kWeightGradient, Lanes::kChannels},
    {"gradient_lanewise", Macrokernel::kLanewiseGradient, Lanes::kChannels},
    {"winograd", Macrokernel::kWinograd, Lanes::kOutputs},
    {"gradient_winograd", Macrokernel::kWinogradGradient, Lanes::kOutputs},
    {"int8_outer", Macrokernel::kInt8, Lanes::kOutputs},
    {"int8_depthwise", Macrokernel::kInt8, Lanes::kChannels},
};

// How much of each axis is in the cache at one time. The direct and lanewise macrokernels count all
// taps along the last axis, and all pixels too unless they take boxes.
struct Block {
  int64_t images = 1;
  Point pixels{1, 1, 1};
  Point taps{1, 1, 1};
  int64_t inputs = 1;
  int64_t outputs = 1;
};

// A number of images, and of pixels along each axis.
struct PixelCount {
  int64_t images = 0;
  Point pixels{};
};

// Cuts pixels into boxes.
class Boxes {
 public:
  Boxes(const PixelCount& all, const Block& block) : all_(all), block_(block) {}

  int64_t places() const { return count_blocks(all_.pixels, block_.pixels); }
  int64_t count() const { return places() * ceil_div(all_.images, block_.images); }

  Box take(BlockIndex& index) const {
    const int64_t place = index.take(places());
    return {index.take(all_.images, block_.images),
            BlockIndex(place).take(all_.pixels, block_.pixels), place};
  }
  Box operator[](int64_t number) const {
    BlockIndex index(number);
    return take(index);
  }

 private:
  PixelCount all_;
  Block block_;
};

// How a sweep divides an operand, whose pixels it counts along the last axis.
struct Sweep {
  static constexpr int64_t kMostChannels = 8192;

  Sweep(const Operand& operand, int64_t batch);

  PixelCount pixels;
  Block block;
  Boxes boxes() const { return {pixels, block}; }
};

struct Plan {
  Problem problem;  // Simplified, and with the margins of its operands.
  Operands operands;
  int64_t bias_channels;  // After so many channels of the simplified result, the bias repeats.
  InstructionSet isa;
  Kernel kernel;
  int64_t l2_bytes;
  bool pairs = false;  // Operands stay bfloat16, two terms of the sum to a lane.
  // With an odd number of inputs, forward pairs the terms of a chunk across its taps, in a copy.
  bool pairs_in_copy = false;
  // With pairs, a weight gradient runs over half of dy, and pairs each pixel with the one this far
  // on.
  PixelCount partner;
  Products products = Products::kWidened;  // Of int8.
  int64_t bundle = 1;  // So many narrow groups of int8 count as one, whose other weights are zero.
  // Tasks of int8 that follow each other share their weights, or else their pixels.
  bool weights_stay = false;
  Block block;
  int stencil_width = 0;  // In vectors.
  int64_t splits = 1;     // Parts of the sum over pixels, in a weight gradient.
  int64_t threads = 1;    // How many are worth waking.
  double cycles = 0;      // The estimate for one core.

  // Whether a task takes channels of one group only.
  bool by_group() const { return kernel.lanes == Lanes::kOutputs || kernel.lanes == Lanes::kSum; }
  int terms_per_lane() const { return pairs && !pairs_in_copy ? 2 : 1; }  // In the tensors.
  bool by_amx() const { return pairs && isa.amx; }
  bool stays_cached(int64_t bytes) const { return bytes <= l2_bytes / 2; }

  // Whether the direct and lanewise macrokernels take boxes of pixels, as the others always do.
  bool takes_boxes() const;
  PixelCount pixels() const;  // What the blocks of pixels cover.
  Boxes boxes() const { return {pixels(), block}; }

  // Whether a weight gradient with this block lists an operand's pixels as Streaks.
  bool x_in_streaks(const Block& block) const;
  bool dy_in_streaks(const Block& block) const;

  // The slots for the statistics or the gate's sums, and for the bias gradient.
  SumsLayout result_sums() const;
  SumsLayout cotangent_sums() const;

  int64_t phases_apart() const;  // That have tasks of their own.
  int64_t count_tasks() const;
  // At least this share of the threads' time is work, if tasks take as long as they multiply.
  double evenness() const;
  int64_t workspace_bytes() const;

  std::string describe_blocking() const;
};

struct Request {
  Problem problem;
  Machine machine;
  int64_t threads;          // Changes how work is divided, but never the order of a sum.
  std::string_view kernel;  // For tests: use this one if it can take the problem.
};

Plan make_plan(const Request& request);

// Thrown by a kernel that reassociates, when one of its sums is not finite. The true sum may be
// finite, or another infinity, so the call must be made again without reassociation.
struct NotFinite {};

}  // namespace jaxconv::cpu
