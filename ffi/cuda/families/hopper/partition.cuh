#pragma once

#include "cuda/families/hopper/layout.h"

namespace jaxconv::cuda::hopper {

// A consumer's share of a tile, and a warp's place in it.
//
// wgmma decides which thread holds what. In each fragment, sum 4 * j + 2 * half + e is row
// 8 * half + lane / 4 of the warp's, and column 8 * j + 2 * (lane % 4) + e. With swapped operands,
// those rows are the tile's columns, and those columns the fragment's rows.
template <Layout kLayout>
struct Partition {
  static constexpr int kFragments = kLayout.fragments();
  static constexpr int kColumns = Layout::padded(kLayout.scheme.partition.n);
  static constexpr int kFragmentSums = kColumns / 2;
  using Sums = float[kFragments * kFragmentSums];

  int warp;  // Among the consumers' warps.

  __device__ int consumer() const { return warp / kWarpgroupWarps; }
  __device__ int warp_in_group() const { return warp % kWarpgroupWarps; }

  __device__ int first_row() const {
    constexpr int kRows = kLayout.scheme.partition.m;
    return kRows < kLayout.scheme.stage.m ? consumer() * kRows : 0;
  }
  __device__ int first_column() const {
    return kColumns < kLayout.scheme.stage.n ? consumer() * kColumns : 0;
  }
  __device__ int warp_row(int fragment) const {
    return first_row() + fragment * kFragmentRows + warp_in_group() * kWarpRows;
  }
};

}  // namespace jaxconv::cuda::hopper
