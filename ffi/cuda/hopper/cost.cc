#include "cuda/hopper/cost.h"

#include "cuda/roofline.h"

namespace jaxconv::cuda::hopper {
namespace {

// For one multiprocessor, in cycles of its clock. These come from published figures for matrix
// products; `.ci/gpu`'s sweep shows how far they are off.
constexpr double kSharedBytesPerCycle = 128;
constexpr double kL2BytesPerCycle = 44;
constexpr double kStoredBytesPerCycle = 40;
constexpr double kTileCycles = 600;  // Finding the tile, and draining the tensor cores.
constexpr double kLeastStepCycles = 200;

double step_cycles(const Layout& layout, const Work& work) {
  const auto& [tile, partition, stage, stages, swizzle, double_buffered, cluster] = layout.scheme;
  const double wgmmas = layout.k_taps * work.slices * stage.m / tile.m * stage.n / tile.n;
  const double multiplying = wgmmas * tile.n / 2;
  // Filling a stage is taken to get in the way of wgmma's reads half of the time.
  const double shared_bytes = wgmmas * (tile.m + tile.n) * kSliceBytes + layout.stage_bytes() / 2;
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

  const double bytes = operand_bytes(problem) + result_bytes(problem, splits);
  plan.seconds = kLaunchSeconds + overlapped({cycles / sustained_hertz(request.device),
                                              memory_seconds(request.device, bytes)});
}

}  // namespace jaxconv::cuda::hopper
