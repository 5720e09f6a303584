// What the thin kernels and their planners share.
//
// They serve layers between a thin tensor, of a few channels, and a wide one: stems, where x is
// thin, and layers that end in an image, where y is. Each tap and thin channel make one "term".
// A block keeps to one group, and channels are counted within it unless they are called "all".
//
//   expand     thin -> wide      positions x terms  times  terms x wide channels
//   contract   wide -> thin      pixels x wide channels  times  wide channels x terms, then the
//                                terms that fall on one position are added up
//   correlate  both -> weights   terms x positions  times  positions x wide channels
#pragma once

#include "cuda/common/halo/tiling.h"
#include "cuda/common/scheme.h"

namespace jaxconv::cuda {

struct ThinLayout {
  Scheme scheme;

  constexpr int warps() const { return scheme.stage.m / scheme.partition.m; }
  constexpr int threads() const { return 32 * warps(); }
  constexpr int blocks_per_multiprocessor() const {
    return (scheme.partition.m * scheme.partition.n / 32 > 64 ? 256 : 512) / threads();
  }
  // Of a block's weights, for 32 bytes of K.
  constexpr int weight_step_bytes() const { return 32 * scheme.stage.n; }
  // In correlate, a wide pixel and a row of sums are padded to keep neighbours in other banks.
  constexpr int wide_pitch(Dtype dtype) const { return (scheme.stage.n + 8) * size_of(dtype); }
  constexpr int sum_pitch() const { return wide_pitch(Dtype::kFloat32); }
};

// Which term each of the first places of the product holds. Later ones are in their own order.
inline constexpr int kOrderedPlaces = 320;

struct ThinArguments {
  Source thin, wide;
  const char* weights;
  Destination destination;
  Tiling tiling;
  // A line of the thin tensor moves by aligned copies, whatever the size of its pixels: `thin` and
  // `thin_region` see it as one long pixel. `pixels` is the same memory, seen pixel by pixel. In
  // contract it holds one term's products.
  Region thin_region, pixels, wide_region;
  // The copies take so many channels of each pixel, and leave out so many of other groups.
  FastDivisor copied_channels;
  int skipped_channels;

  FastDivisor thin_channels, kernel[kMaxRank];
  int wide_channels, terms;
  int all_thin_channels;
  int tap_stride, group_stride, thin_stride, wide_stride;  // In the weights.
  bool x_is_thin, lhs_is_thin;

  // A block's index has these digits, the fastest first, and then its first tile.
  FastDivisor slices, groups, term_blocks;
  int tile_step;
  int k_steps;             // Of 32 bytes, in expand and contract.
  int tile_offset;         // In shared memory, past what stays there.
  FastDivisor term_warps;  // In correlate. The other warps share the positions.
  // In contract: how lanes count through a tile's positions, which may leave gaps between rows.
  FastDivisor walk_width, walk_height;
  int walk_length;
  int ordered_places;
  int16_t order[kOrderedPlaces];

  // ~term for an empty place, which reads that term's address and so adds no bank conflict.
  constexpr int term_in(int place) const {
    return place < ordered_places ? order[place] : place < terms ? place : ~0;
  }

  // In bytes, from the start of a position's window. `tap` gets the term's place on each axis.
  constexpr int locate(int term, Dtype dtype, int (&tap)[kMaxRank]) const {
    int offset = take_digit(term, thin_channels) * size_of(dtype);
    for (int i = kMaxRank - 1; i >= 0; --i) {
      tap[i] = take_digit(term, kernel[i]);
      offset += tap[i] * tiling.axes[i].spacing * pixels.pitch[i];
    }
    return offset;
  }

  void bind(const char* lhs, const char* rhs) {
    weights = rhs;
    thin.data = lhs_is_thin ? lhs : rhs;
    wide.data = lhs_is_thin ? rhs : lhs;
  }
};

}  // namespace jaxconv::cuda
