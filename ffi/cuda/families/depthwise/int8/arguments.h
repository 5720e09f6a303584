#pragma once

#include "cuda/common/phases.h"
#include "cuda/common/quantised.h"
#include "cuda/common/scheme.h"

namespace jaxconv::cuda::depthwise_int8 {

struct Layout {
  Scheme scheme;

  // A thread has a run of channels, in a strip of positions along the width.
  constexpr int strip() const { return scheme.partition.m; }
  constexpr int run() const { return scheme.partition.n; }
  constexpr int threads() const { return scheme.stage.n / scheme.partition.n; }
  constexpr int blocks_per_multiprocessor() const { return 3; }
};

struct Axis {
  PhasedAxis phased;
  Phase first_phase;
  FastDivisor phases;     // Those that have results.
  FastDivisor positions;  // Of a phase. Strips, along the width.
  int kernel;
};

struct Arguments {
  Source source, weights;
  Destination destination;
  QuantisedSteps quantised;
  // A block's index has the phases as its fastest digits. With the rest, and the thread's index,
  // follow the run, the strip, the other positions and the image.
  Axis axes[kMaxRank];
  FastDivisor runs;
  int images;
  bool is_transposed;
  int depth;            // A group's channels in the source,
  FastDivisor columns;  // and in the result.
  bool has_whole_runs;  // A run of the result needs just the same run of the source.

  void bind(const char* lhs, const char* rhs) { source.data = lhs, weights.data = rhs; }
};

}  // namespace jaxconv::cuda::depthwise_int8
