// A kernel, decoded once into closures that each run one instruction for a whole warp.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace jaxconv::simulator {

inline constexpr int kLanes = 32;
using Mask = uint32_t;  // One bit for each lane.
inline constexpr Mask kAllLanes = ~0u;
using Dim3 = std::array<uint32_t, 3>;

void for_each_lane(Mask lanes, auto&& body) {
  for (; lanes; lanes &= lanes - 1) body(std::countr_zero(lanes));
}

// 32 bits for each lane. Narrower values and predicates take a row too, and 64-bit values two.
struct alignas(64) Row : std::array<uint32_t, kLanes> {};

// Constants and special registers are rows as well, so every operand is read in the same way.
struct Register {
  uint32_t row = 0;
  bool wide = false;
};

struct Warp;

struct Action {
  virtual ~Action() = default;
  virtual void run(Warp& warp, Mask lanes) const = 0;
};

struct Instruction {
  std::unique_ptr<const Action> action;
  std::optional<Register> guard;
  std::optional<Register> members;  // Lanes that must all be here before it runs.
  bool guard_negated = false;
  bool near_wgmma = false;  // It uses a register that a wgmma may own.
  bool is_move = false;
  bool is_wgmma = false;
  int line = 0;
  std::string_view text;
  std::vector<Register> reads, writes;
};

// A row that is set when a block starts.
struct SpecialRegister {
  using Source = uint32_t(const Warp& warp, int lane, int argument);
  Register target;
  Source* source;
  int argument;
};

struct Program {
  struct Parameter {
    int offset, bytes;
  };

  std::string name;
  std::vector<Instruction> code;
  uint32_t rows = 0;
  std::vector<std::pair<Register, uint64_t>> constants;
  std::vector<SpecialRegister> specials;
  std::vector<std::vector<Row>> tables;  // The module's .global and .const variables.

  std::vector<Parameter> parameters;
  int parameter_bytes = 0;
  int static_shared_bytes = 0;  // With the padding that aligns dynamic shared memory.
  int local_bytes = 0;
  int max_threads = 1024;
  int launch_registers = 0;  // For each thread; zero where the PTX does not fix it.
  std::optional<Dim3> cluster;
  bool uses_wgmma = false;
};

// The result points into `ptx`. Throws a Fault that lists the instructions that it cannot run.
Program decode_kernel(std::string_view ptx, std::string_view name);

}  // namespace jaxconv::simulator
