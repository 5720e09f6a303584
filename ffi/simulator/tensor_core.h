// The arithmetic of the tensor cores, which is not IEEE's.
//
// The exact products of a block of k, and the accumulator, are aligned to their largest exponent
// and truncated to a fixed number of bits. Their sum is truncated to float32. With fp8, terms and
// sum keep far fewer bits. Sums of int8 are exact, and wrap.
#pragma once

#include "simulator/chip.h"
#include "simulator/decoder.h"

namespace jaxconv::simulator {

inline constexpr int kPanelWidth = 8;
inline constexpr int kMaxDepth = 32;

// Eight rows of A, or eight columns of B.
struct alignas(32) Panel {
  uint32_t values[kMaxDepth][kPanelWidth];  // In the operand's format, then in the sums'.
  int32_t exponents[kMaxDepth][kPanelWidth];
};

class TensorCore {
 public:
  TensorCore(int architecture, Type type, int depth);

  // Whether it multiplies such operands into such sums.
  static bool takes(Type a, Type b, Type sums);

  // Turns raw elements into what multiply_add takes.
  void prepare(Panel& panel, bool negate = false) const;
  // Spreads one register of A or B, which holds 16 bytes of k, starting at the `half`th 16.
  void unpack(const Row& fragment, int half, Panel& panel) const;
  // Lane l of `even` and `odd` holds row l / 4, columns 2 * (l % 4) and the next.
  void multiply_add(const Panel& a, const Panel& b, Row& even, Row& odd) const;

  const Type type;  // Of the operands.
  const int depth;

 private:
  const int block_;  // Products in one sum.
  const int fraction_bits_;
};

}  // namespace jaxconv::simulator
