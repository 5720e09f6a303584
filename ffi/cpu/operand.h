// The tensors that are multiplied, and the steps that are fused on their way in.
#pragma once

#include "cpu/geometry.h"

namespace jaxconv::cpu {

using PadModes = std::array<PadMode, kMaxRank>;

// x or dy. The kernels see it with its margins, as a larger tensor that has only zero padding:
//
//   position   0 1 | 2 3 4 5 6 | 7        low = 2, size = 5, high = 1
//   reflect    c b | a b c d e | d
struct Operand {
  enum class Role { kPlain, kInput, kCotangent };  // The steps that it takes: see core/fusion.h.

  Role role = Role::kPlain;
  bool changes = false;    // Its values are not those that are multiplied.
  bool is_kept = false;    // Those that are multiplied are a result too,
  bool is_summed = false;  // and so is their sum.
  bool by_tile = false;    // Each pixel meets one tap, so each tile takes the steps by itself.
  bool is_mapped = false;  // A halo finds its margins by their offsets, so they need no copy.

  int64_t channels = 0;
  Point size{}, low{}, high{};
  PadModes modes{};  // A constant margin is the state.

  bool has_steps() const { return changes || is_kept || is_summed; }
  bool has_margins() const { return low != Point{} || high != Point{}; }
  int64_t image_elements() const { return volume(size) * channels; }

  // Windows read some pixels many times and others never, so what must happen once for each pixel
  // happens in a sweep, before the multiplication. That then reads what the sweep has kept.
  bool is_swept() const { return (is_kept || is_summed) && !by_tile; }
  bool changes_in_patches() const { return changes && !is_kept && !by_tile; }
  bool is_staged() const { return changes_in_patches() || (has_margins() && !is_mapped); }
};

struct Operands {
  Operand lhs, rhs;  // rhs is plain unless it is dy.
};

// The position that one in a margin repeats, as in jnp.pad.
int64_t repeated(int64_t position, int64_t size, PadMode mode);

// Finds the operands of a simplified problem, and enlarges the problem by their margins.
Operands add_margins(Problem& problem);

}  // namespace jaxconv::cpu
