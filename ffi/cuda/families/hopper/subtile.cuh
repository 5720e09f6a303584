#pragma once

#include "cuda/families/hopper/layout.h"

namespace jaxconv::cuda::hopper {

// What a warp finishes at a time: kWarpRows rows of its sums. wgmma decides who holds what:
// sums[4 * j + 2 * half + e] is row 8 * half + lane / 4 and column 8 * j + 2 * (lane % 4) + e.
template <int kColumns>
struct Subtile {
  float sums[kColumns / 2];
  int fragment;
  int row;     // Within the tile.
  int column;  // Within the group.
  int pixels;  // In lane r: the row of the result that row r is, or -1. Found only if needed.
};

}  // namespace jaxconv::cuda::hopper
