// What the macrokernels hand to the microkernels.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace jaxconv::cpu {

// Floats in the widest vector.
inline constexpr int kMostLanes = 16;

// Six row addresses fit in the integer registers, and six rows of two or four vectors fill three
// quarters of the vector registers.
inline constexpr int kTileRows = 6;

// The outer product of a ragged tile leaves out its spare rows, so many at a time.
inline constexpr int kRowsAtOnce = 2;

// AMX multiplies a stack of five tiles, by so many terms at a time.
inline constexpr int kStackRows = 5 * kTileRows, kStackTerms = 16;

// The most columns that one dot product takes.
inline constexpr int kDotColumns = 4;

// The lanewise kernels sum two diagonals of weights at once.
inline constexpr int kDiagonalsAtOnce = 2;

// In their weight gradient, five taps leave registers for turning dy.
inline constexpr int kGradientTaps = 5;

// A stretch of a sum over which both operands are contiguous.
struct Step {
  int64_t row;     // Where it starts in each row of the tile.
  int32_t packed;  // Where it starts in the packed operand.
  int32_t length;
};

class Steps {
 public:
  void clear() { steps_.clear(); }

  // Lengthens the last step where it can.
  void add(int64_t row, int64_t packed, int64_t length) {
    if (!steps_.empty()) {
      Step& last = steps_.back();
      if (last.row + last.length == row && last.packed + last.length == packed) {
        last.length += length;
        return;
      }
    }
    steps_.push_back({row, int32_t(packed), int32_t(length)});
  }

  std::span<const Step> list() const { return steps_; }

 private:
  std::vector<Step> steps_;
};

// The operand that is read where it lies. A ragged tile repeats its last row.
struct Tile {
  const float* rows[kTileRows];
  std::span<const Step> steps;
  int height = kTileRows;  // The rows whose sums are wanted.
};

// What a microkernel can do to its sums while they are in registers.
struct Finish {
  enum class Shape { kLine, kRelu, kClamp, kLeaky, kHardSwish };

  const float *scale, *bias;  // For each column.
  Shape shape;
  float floor, ceiling, slope;
  bool is_scaled;  // If not, the scale is all ones.
};

// Where a microkernel leaves the float32 sums of a tile.
struct TileSums {
  float* rows[kTileRows];
  bool add;                        // To what an earlier part of the sum left there.
  const Finish* finish = nullptr;  // If these are the last terms, and there is something to do.
};

// Rows of sums in a thread's buffer.
struct Sums {
  float* data;
  int64_t pitch;
  bool add;

  Sums at(int64_t row, int64_t column) const { return {data + row * pitch + column, pitch, add}; }

  TileSums tile() const {
    TileSums tile{.add = add};
    for (int r = 0; r < kTileRows; ++r) tile.rows[r] = data + r * pitch;
    return tile;
  }
};

// Up to kMaxChain taps whose inputs lie one vector apart, so that neighbouring outputs share loads.
inline constexpr int kMaxChain = 4;

// Where each chain of taps starts in a halo, by length: [0] has the chains of one tap.
using Chains = std::array<std::vector<int32_t>, kMaxChain>;

// The most vectors that a stencil computes at once. With a chain's weights and one input, they fit
// in 16 registers.
inline constexpr int kMaxStencilWidth = 10;

// Pixels that start at most so many elements apart are cut into planes by a few shuffles.
inline constexpr int kMostUnzipped = 4;

// With fewer columns than this, a transposition costs more than to copy them one by one.
inline constexpr int kLeastTransposed = 4;

// Rows that lie an odd number of cache lines apart spread over all the sets of a cache.
constexpr int64_t spread_pitch(int64_t floats) { return (floats + 15) / 16 * 16 | 16; }

}  // namespace jaxconv::cpu
