// The cost model of the Hopper kernels. A step takes as long as the slowest of three things:
// the tensor cores, shared memory, and the path from L2.
#pragma once

#include "cuda/families/hopper/layout.h"
#include "cuda/planning/plan.h"

namespace jaxconv::cuda::hopper {

// Averages, for one block.
struct Work {
  int64_t tiles;       // Of the whole problem, before splitting; a cluster's count as one.
  double steps;        // Of one tile, before splitting.
  double k_blocks;     // wgmmas along K, for each tap of a step.
  double overhanging;  // The share of the rows of A that end past the tensor's last channel.
  double straddling;   // The share that lie in two lines of the cache.
  bool has_phases;
  int clusters;  // That run at once.
  // The helpers' cycles for a step, and a consumer's for its slabs, in the kernels that have those.
  double reworking = 0, finishing = 0;
};

// A warp waits for its staging buffers, fills them, and sends them.
inline constexpr double kRoundCycles = 670;

// Of one tile's main loop.
double summing_cycles(const Layout& layout, const Work& work, int splits);

// Sets the plan's time, matrix work and traffic.
void estimate(Plan& plan, const Request& request, const Layout& layout, const Work& work,
              int splits);

}  // namespace jaxconv::cuda::hopper
