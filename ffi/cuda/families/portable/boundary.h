// What lies past the edges of a layer's input, and which pixels a launch takes as its rows.
#pragma once

#include "cuda/common/fast_divisor.h"

namespace jaxconv::cuda {

// No margin is longer. So a coordinate in 32 bits shows on which side of its axis it has left.
inline constexpr int kMaxMargin = 1 << 29;

struct ExtendedAxis {
  uint32_t size;
  int frames;  // Of the state, which holds the positions just before the first.
  // With a pad mode, position size + d repeats |start - d % period|. The other side mirrors that.
  bool repeats;
  int start;
  FastDivisor period;
};

struct ExtendedTensor {
  const char* state;
  ExtendedAxis axes[kMaxRank];
};

// A box of positions in every image. Each axis may skip a gap.
struct Slab {
  struct Run {
    FastDivisor count;
    int first, gap_start, gap;
  };

  int first_row;
  Run axes[kMaxRank];
};

struct GemmBoundary {
  bool is_present;
  bool only_margins;               // The terms that lie within the gathered tensor are left out.
  ExtendedTensor gathered, dense;  // The second is y, in backward-weight.
  const float* segments;           // Null if absent.
  int first_axis;
  Slab slabs[kMaxRank];  // They follow each other. One that is not needed starts past the last row.
};

}  // namespace jaxconv::cuda
