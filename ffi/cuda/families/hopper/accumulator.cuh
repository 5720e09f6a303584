// A consumer's partition of a tile, in registers, and the loop that sums into it.
#pragma once

#include "cuda/common/ptx/wgmma.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/families/hopper/piece.cuh"

namespace jaxconv::cuda::hopper {

template <Layout kLayout>
struct Accumulator {
  static constexpr int kFragments = kLayout.fragments();
  static constexpr int kColumns = Layout::padded(kLayout.scheme.partition.n);

  // Each fragment is a run of Pieces.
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
  __device__ void sum_over(Ring<kLayout>& ring, int steps, auto multiply) {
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

  // Starts sums += A * B, over the first `kSlices` slices of K, as one group of wgmmas.
  template <Dtype kDtype, Operand kA, Operand kB, int kSlices = kLayout.slices()>
  __device__ void add_product(const Stage& stage) {
    using Multiplied = float[kLayout.scheme.tile.n / 2];
    using Text = ptx::WgmmaText<kDtype, !kA.k_contiguous, !kB.k_contiguous>;
    constexpr int kPitch = kLayout.by_columns() ? 1 : kPatchWidth;  // Rows from line to line.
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
      for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          const auto [loaded_row, lines_down] = kLayout.source_of_row(f * kFragmentRows);
          const int a_offset =
              kA.offset(loaded_row / kPatchWidth * kPitch, slice) + (tap + lines_down) * kLineBytes;
          ptx::wgmma<Text>(reinterpret_cast<Multiplied&>(sums[f]),
                           ptx::advance_descriptor(a, a_offset),
                           ptx::advance_descriptor(b, tap * kB.bytes() + kB.offset(0, slice)));
        }
      }
    }
    ptx::wgmma_commit();
  }

  // The same, for a count known only at run time.
  template <Dtype kDtype, Operand kA, Operand kB, int kMost = kLayout.slices()>
  __device__ void add_product(const Stage& stage, int slices) {
    if (kMost == 1 || slices == kMost) {
      add_product<kDtype, kA, kB, kMost>(stage);
    } else if constexpr (kMost > 1) {
      add_product<kDtype, kA, kB, kMost - 1>(stage, slices);
    }
  }

  // Hands `finish` the pieces that lie within `columns`. Unrolled, this loop would overflow the
  // instruction cache; and as registers cannot be indexed, each piece is first moved into place.
  __device__ void for_each_piece(int tile_column, int columns, auto finish) const {
    Piece<kPieceColumns> piece;
    take(piece, 0);
#pragma unroll 1
    for (int index = 0; index < kPieces; take<1>(piece, ++index)) {
      piece.fragment = index / kPiecesAcross;
      piece.row = warp_row(piece.fragment);
      piece.column = tile_column + first_column() + index % kPiecesAcross * kPieceColumns;
      if (piece.column < columns) finish(piece);
    }
  }

 private:
  static constexpr int kPieceColumns = kLayout.piece_columns();
  static constexpr int kPiecesAcross = kColumns / kPieceColumns;
  static constexpr int kPieces = kFragments * kPiecesAcross;

  template <int kIndex = 0>
  __device__ void take(Piece<kPieceColumns>& piece, int index) const {
    if constexpr (kIndex < kPieces) {
      if (index != kIndex) return take<kIndex + 1>(piece, index);
      constexpr int kFirst = kIndex % kPiecesAcross * kPieceColumns / 2;
#pragma unroll
      for (int i = 0; i < kPieceColumns / 2; ++i) {
        ptx::pin(piece.sums[i] = sums[kIndex / kPiecesAcross][kFirst + i]);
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
