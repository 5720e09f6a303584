// A consumer's partition of a tile, in registers, and the loop that sums into it.
#pragma once

#include "cuda/common/ptx/wgmma.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/families/hopper/subtile.cuh"

namespace jaxconv::cuda::hopper {

template <Layout kLayout>
using RingOf = Ring<kLayout.ring()>;

template <Layout kLayout>
struct Accumulator {
  static constexpr int kFragments = kLayout.fragments();
  static constexpr int kColumns = Layout::padded(kLayout.scheme.partition.n);

  // Each fragment is a run of Subtiles.
  float sums[kFragments][kColumns / 2] = {};
  int warp;  // Among the consumers' warps.

  __device__ int consumer() const { return warp / kWarpgroupWarps; }
  __device__ int first_row() const {
    constexpr int kRows = kLayout.scheme.partition.m;
    return kRows < kLayout.scheme.stage.m ? consumer() * kRows : 0;
  }
  __device__ int first_column() const {
    return kColumns < kLayout.scheme.stage.n ? consumer() * kColumns : 0;
  }
  __device__ int warp_row(int fragment) const {
    return first_row() + fragment * kFragmentRows + warp % kWarpgroupWarps * kWarpRows;
  }

  // Calls `multiply` on each of the ring's next `steps` stages. The wgmmas of one step are
  // issued before those of the last are awaited, so the tensor cores never run dry.
  __device__ void sum_over(RingOf<kLayout>& ring, int steps, auto multiply) {
    ring.await_turn(consumer());
    pin();
    Stage previous;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage stage = ring.next_full();
      multiply(stage);
      ptx::wgmma_wait<1>();
      if (step > 0) ring.release(previous);
      previous = stage;
    }
    ring.pass_turn(consumer());
    ptx::wgmma_wait<0>();
    pin();
    if (steps > 0) ring.release(previous);
  }

  // Starts sums += A * B, over the first `kKBlocks` k-blocks, as one group of wgmmas.
  template <Dtype kDtype, Operand kA, Operand kB, int kKBlocks = kLayout.k_blocks()>
  __device__ void add_product(const Stage& stage) {
    using Multiplied = float[kLayout.scheme.tile.n / 2];
    using Text = ptx::WgmmaText<kDtype, !kA.k_contiguous, !kB.k_contiguous>;
    constexpr int kPitch = kLayout.by_columns() ? 1 : kRegionWidth;  // Rows from line to line.
    constexpr int kLineBytes = kPitch * kA.span;
    // Where a fragment has several taps, its chunks overlap: each starts a line after the last.
    constexpr bool kStacked = kLayout.tap_rows() < kFragmentRows;
    const uint64_t a =
        ptx::matrix_descriptor(stage.a + kA.offset(first_row() / kLayout.m_taps, 0), kA.span,
                               kStacked ? kLineBytes : kA.chunk_bytes(),
                               kLayout.by_columns() ? kLayout.column_bytes() : 8 * kA.span);
    const uint64_t b = ptx::matrix_descriptor(stage.b + kB.offset(first_column(), 0), kB.span,
                                              kB.chunk_bytes(), 8 * kB.span);
    ptx::wgmma_fence();
#pragma unroll
    for (int tap = 0; tap < kLayout.k_taps; ++tap) {
#pragma unroll
      for (int k_block = 0; k_block < kKBlocks; ++k_block) {
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          const auto [loaded_row, lines_down] = kLayout.source_of_row(f * kFragmentRows);
          const int a_offset = kA.offset(loaded_row / kRegionWidth * kPitch, k_block) +
                               (tap + lines_down) * kLineBytes;
          ptx::wgmma<Text>(reinterpret_cast<Multiplied&>(sums[f]),
                           ptx::advance_descriptor(a, a_offset),
                           ptx::advance_descriptor(b, tap * kB.bytes() + kB.offset(0, k_block)));
        }
      }
    }
    ptx::wgmma_commit();
  }

  // The same, for a count known only at run time.
  template <Dtype kDtype, Operand kA, Operand kB, int kMost = kLayout.k_blocks()>
  __device__ void add_product(const Stage& stage, int k_blocks) {
    if (kMost == 1 || k_blocks == kMost) {
      add_product<kDtype, kA, kB, kMost>(stage);
    } else if constexpr (kMost > 1) {
      add_product<kDtype, kA, kB, kMost - 1>(stage, k_blocks);
    }
  }

  // Hands `finish` the subtiles that lie within `columns`. Unrolled, this loop would overflow the
  // instruction cache; and as registers cannot be indexed, each subtile is first moved into place.
  __device__ void for_each_subtile(int tile_column, int columns, auto finish) const {
    Subtile<kSubtileColumns> subtile;
    take(subtile, 0);
#pragma unroll 1
    for (int index = 0; index < kSubtiles; take<1>(subtile, ++index)) {
      subtile.fragment = index / kSubtilesAcross;
      subtile.row = warp_row(subtile.fragment);
      subtile.column = tile_column + first_column() + index % kSubtilesAcross * kSubtileColumns;
      if (subtile.column < columns) finish(subtile);
    }
  }

 private:
  static constexpr int kSubtileColumns = kLayout.subtile_columns();
  static constexpr int kSubtilesAcross = kColumns / kSubtileColumns;
  static constexpr int kSubtiles = kFragments * kSubtilesAcross;

  template <int kIndex = 0>
  __device__ void take(Subtile<kSubtileColumns>& subtile, int index) const {
    if constexpr (kIndex < kSubtiles) {
      if (index != kIndex) return take<kIndex + 1>(subtile, index);
      constexpr int kFirst = kIndex % kSubtilesAcross * kSubtileColumns / 2;
#pragma unroll
      for (int i = 0; i < kSubtileColumns / 2; ++i) {
        ptx::pin(subtile.sums[i] = sums[kIndex / kSubtilesAcross][kFirst + i]);
      }
    }
  }

  __device__ void pin() {
#pragma unroll
    for (auto& fragment : sums) {
#pragma unroll
      for (float& sum : fragment) ptx::pin(sum);
    }
  }
};

}  // namespace jaxconv::cuda::hopper
