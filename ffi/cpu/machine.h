// What planning knows about the processor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "core/problem.h"

namespace jaxconv::cpu {

struct Plan;
struct Pool;

// How int8 is multiplied. No way has a step that saturates.
enum class Products {
  kWidened,   // As int16, two terms to a lane.
  kBytes,     // Four terms to a lane: VNNI, or NEON's dot product.
  kMatrices,  // The same by AMX.
};

// One build of kernels/.
struct Variant {
  int lanes;          // Floats in a vector.
  int panel_vectors;  // The width of the outer-product kernel.
  void (*convolve)(const Plan&, const Buffers&, const Pool&);
  // Does nothing but multiply and add, and returns how many operations that were.
  double (*spin)(int64_t rounds, bool pairs, bool amx);
  double (*spin_int8)(int64_t rounds, Products);
};

struct InstructionSet {
  std::string_view name;
  const Variant* variant;
  bool bytes;          // Multiplies int8 four to a lane,
  bool pairs = false;  // and bfloat16 two to a lane,
  bool amx = false;    // and both in matrices.

  // Linux lets a process use AMX once it has asked, and then needs larger stacks for its signals.
  // So these ask only when there is bfloat16 or int8 to multiply.
  bool may_use_pairs() const;
  Products int8_products() const;
};

struct Machine {
  InstructionSet isa;
  int64_t l1_bytes, l2_bytes;    // Of one core.
  int64_t cores;                 // All of them, however many this process may use.
  int64_t wake_cycles = 20'000;  // Waking a thread pays once it gets about this much work.

  int64_t threads_worth_waking(double cycles, int64_t available) const {
    return int64_t(std::clamp(cycles / wake_cycles, 1.0, double(available)));
  }
};

// Those that this processor runs, the widest first.
const std::vector<InstructionSet>& instruction_sets();

// The widest that is no wider than `cap`. An empty name gives the fastest.
InstructionSet choose_instruction_set(std::string_view cap);

// This one, with an instruction set no wider than `cap`.
Machine detect_machine(std::string_view cap);

// Stands for every host of a job, which must all ask for the same workspace.
inline Machine nominal_machine() {
  return {
      .isa = instruction_sets().back(), .l1_bytes = 32 << 10, .l2_bytes = 512 << 10, .cores = 16};
}

}  // namespace jaxconv::cpu
