// What the portable kernel and its planner share.
//
//                     M               N              K
//   forward           pixels of y     y's channels   taps x x's channels
//   backward-data     pixels of x     x's channels   taps x y's channels, in each phase
//   backward-weight   taps x x's      y's channels   pixels of y
//
// Channels are those of one group. Taps and channels make one axis, with no padding between taps.
#pragma once

#include "cuda/common/fast_divisor.h"
#include "cuda/common/phases.h"
#include "cuda/common/scheme.h"
#include "cuda/common/tensors.h"
#include "cuda/families/portable/boundary.h"

namespace jaxconv::cuda {

inline constexpr int kGemmWriteWidth = 4;  // Channels that a thread finishes at a time.

struct GemmAxis {
  PhasedAxis phased;
  Phase first_phase;
  FastDivisor positions;
  FastDivisor most_taps, fewer_taps;  // A phase has one of these two counts, or no taps.
  int kernel;
};

// For scalar.cuh. Its M is the result's rows times these runs, and its N and groups are one tile.
struct ScalarArguments {
  bool is_wanted;
  FastDivisor runs;  // Of channels, in a row of the result.
  FastDivisor multiplier;
};

struct GemmArguments {
  Source gathered;  // A: x, or dy in backward-data.
  Source dense;     // B: w, or dy in backward-weight.
  Destination destination;
  GemmAxis axes[kMaxRank];
  FastDivisor gathered_channels;
  int pixels;  // Of one phase.
  int n;
  // A block's index has these digits, the fastest first, and then its part of the reduction.
  FastDivisor n_tiles, groups, phases[kMaxRank], m_tiles;
  int splits;
  GemmBoundary boundary;
  ScalarArguments scalar;

  void bind(const char* lhs, const char* rhs) { gathered.data = lhs, dense.data = rhs; }
};

struct GemmLayout {
  Scheme scheme;

  constexpr int threads() const {
    return 32 * (scheme.stage.m / scheme.partition.m) * (scheme.stage.n / scheme.partition.n);
  }
  constexpr int k_bytes() const { return scheme.stage_k_bytes(); }
  constexpr int stage_bytes() const { return (scheme.stage.m + scheme.stage.n) * k_bytes(); }
  constexpr int ring_bytes() const { return scheme.stages * stage_bytes(); }
  // The table of pixels follows the ring. It has a row for each of M, or two sets for K.
  constexpr int shared_bytes() const {
    return ring_bytes() + 16 * (scheme.stage.m > k_bytes() ? scheme.stage.m : k_bytes());
  }
  // Borders are small, so the scheme with the smallest tile is the one that holds scalar.cuh too.
  constexpr bool has_scalar_body() const { return scheme.stage.n == 32; }
  // As many as the registers allow. A kernel that promotes its sums holds them twice.
  constexpr int blocks_per_multiprocessor(bool promotes = false) const {
    const int sums = (1 + promotes) * scheme.partition.m * scheme.partition.n / 32;
    return (sums > 64 ? 256 : sums > 32 ? 384 : 512) / threads();
  }
};

}  // namespace jaxconv::cuda
