#include "cuda/hopper/cost.h"

namespace jaxconv::cuda::hopper {
namespace {

// For one multiprocessor, in cycles of its clock.
constexpr double kSharedBytesPerCycle = 128;
constexpr double kL2BytesPerCycle = 44;
constexpr double kStoredBytesPerCycle = 40;
constexpr double kTileCycles = 600;  // Finding the tile, and draining the tensor cores.
constexpr double kLeastStepCycles = 200;

constexpr double kSustainedClock = 0.85;  // Power holds busy tensor cores to this much of the top.
constexpr double kSustainedBandwidth = 0.85;
constexpr double kLaunchSeconds = 3.5e-6;

double step_cycles(const Layout& layout, const Work& work) {
  const auto& [tile, partition, stage, stages, swizzle, double_buffered, cluster] = layout.scheme;
  const double wgmmas = layout.k_taps * work.slices * stage.m / tile.m * stage.n / tile.n;
  const double multiplying = wgmmas * tile.n / 2;
  const double shared_bytes = wgmmas * (tile.m + tile.n) * kSliceBytes;
  const double l2_bytes = work.filled * (layout.a_bytes() + layout.b_bytes() / cluster);
  return std::max({multiplying, shared_bytes / kSharedBytesPerCycle, l2_bytes / kL2BytesPerCycle,
                   kLeastStepCycles});
}

}  // namespace

void estimate(Plan& plan, const Request& request, const Layout& layout, const Work& work,
              int splits) {
  const Problem& problem = request.problem;
  const Scheme& scheme = layout.scheme;
  const int size = size_of(problem.dtype);
  const double steps = work.tiles * scheme.cluster * work.steps;
  plan.issued_flops = 2 * steps * layout.k_taps * work.slices * scheme.stage.m * scheme.stage.n *
                      kSliceBytes / size;
  plan.loaded_bytes = steps * (layout.a_bytes() + layout.b_bytes() / scheme.cluster);

  const int result_size = splits > 1 ? sizeof(float) : size_of(problem.result_dtype);
  const double summing = work.steps / splits * step_cycles(layout, work);
  const double storing =
      kTileCycles + scheme.stage.m * scheme.stage.n * result_size / kStoredBytesPerCycle;
  const double waves =
      ceil_div(work.tiles * splits, request.device.multiprocessors / scheme.cluster);
  plan.wave_fill = work.tiles * splits * scheme.cluster / (waves * request.device.multiprocessors);
  const double cycles =
      layout.take_turns()
          ? (waves - 1) * std::max(summing, (summing + storing) / 2) + summing + storing
          : waves * (summing + storing);

  const double bytes = double(problem.lhs_elements() + problem.rhs_elements()) * size +
                       double(problem.result_elements()) * result_size * (1 + problem.residual);
  const double computing = cycles / (kSustainedClock * request.device.clock_hertz);
  const double moving = bytes / (kSustainedBandwidth * request.device.memory_bytes_per_second);
  // The two overlap, but never perfectly.
  plan.seconds = kLaunchSeconds + std::max(computing, moving) + 0.1 * std::min(computing, moving);
}

}  // namespace jaxconv::cuda::hopper
