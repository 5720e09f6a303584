// How the threads of a fused kernel share out rows. Each takes the same run of channels in all its
// rows, so what it knows of those channels stays in its registers.
#pragma once

#include <bit>

#include "core/types.h"

namespace jaxconv::cuda::hopper {

// Another type would take another copy of each kernel.
inline constexpr Dtype kFusedDtype = Dtype::kBfloat16;

inline constexpr int kRun = 8;  // Channels: 16 bytes of a tensor.

// The helpers go through the rows of a load in passes, of one run for each thread.
struct Passes {
  static constexpr int kWarps = 4;

  int rows, span;  // The bytes of a row.

  constexpr int row_lanes() const { return span / (2 * kRun); }
  constexpr int warp_rows() const { return 32 / row_lanes(); }
  constexpr int block_rows() const { return kWarps * warp_rows(); }
  constexpr int count() const { return ceil_div(rows, block_rows()); }
  constexpr int row(int pass, int warp, int within) const {
    return pass * block_rows() + warp * warp_rows() + within;
  }
};

// Some rows of a consumer warp's float32 sums, in shared memory. A row has the first halves of its
// runs, and then the second halves, so that neighbouring lanes read neighbouring bytes. A gap after
// each puts the four rows that are written together in different banks.
struct Slab {
  int rows, columns;

  constexpr int half_bytes() const { return columns / 2 * sizeof(float) + 16; }
  constexpr int bytes() const { return 2 * rows * half_bytes(); }
  constexpr int offset(int row, int run, int channel) const {
    return (2 * row + channel / 4) * half_bytes() + (4 * run + channel % 4) * sizeof(float);
  }
  // With 96 or 192 columns, a quarter of them idle.
  constexpr int row_lanes() const { return std::bit_ceil(unsigned(columns / kRun)); }
};

}  // namespace jaxconv::cuda::hopper
