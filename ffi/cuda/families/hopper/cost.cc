#include "cuda/families/hopper/cost.h"

#include "cuda/planning/machine_model.h"

namespace jaxconv::cuda::hopper {
namespace {

// Fitted to a sweep of all schemes on an H200, with the machine model's rates of TMA and wgmma.
// The kernels that were timed took a round for every buffer, and stored phases without TMA. So
// these are upper bounds, until a new sweep refits them.
constexpr double kTileCycles = 2400;  // Finding the tile, and draining the tensor cores.
constexpr double kPhaseCycles = 500;  // For each buffer.

// A warp's instructions in tf32x3.cuh, by the disassembly, and its waits. Nothing here has been
// timed.
constexpr double kLimbInstructions = 10;      // For each value of A.
constexpr double kPromotionInstructions = 5;  // For each sum.
constexpr double kTurnCycles = 200;

// Where the helpers transpose B, they also make its limbs.
int loaded_b_bytes(const Layout& layout) {
  return layout.b_bytes() / (layout.transposes ? layout.limbs : 1);
}

int loaded_bytes(const Layout& layout) {
  return layout.a_bytes() + loaded_b_bytes(layout) / layout.scheme.cluster;
}

// From one of a consumer's turns to its next.
double cycles_between_turns(const Layout& layout) {
  const double values = layout.fragments() * layout.k_blocks() * 4;
  const double sums = layout.fragments() * layout.scheme.partition.n / 2;
  const double instructions = values * kLimbInstructions + sums * kPromotionInstructions;
  return kTurnCycles + instructions * kWarpgroupWarps / kIssuedPerCycle;
}

double step_cycles(const Layout& layout, const Work& work) {
  const auto& [tile, partition, stage, stages, swizzle, double_buffered, cluster] = layout.scheme;
  const double wgmmas =
      layout.products() * layout.k_taps * work.k_blocks * stage.m / tile.m * stage.n / tile.n;
  const double multiplying = kWgmmaCyclesPerColumn * wgmmas * tile.n;
  // Nothing that transposes has been timed, so it is charged for every byte: TMA's writes, and the
  // helpers' reading and writing of B.
  const double transposing =
      layout.transposes * (layout.a_bytes() + 2 * loaded_b_bytes(layout) + layout.b_bytes());
  const double rewriting = (work.reworking > 0) * 2 * layout.a_bytes();
  // The products of limbs share one reading of A.
  const double rows_read = wgmmas * (double(tile.m) / layout.products() + tile.n);
  const double reading =
      (rows_read * kKBlockBytes + transposing + rewriting) / kSharedBytesPerCycle;
  const double rows = layout.a_bytes() / swizzle;
  const double loading =
      std::max(loaded_bytes(layout) / kL2PortBytesPerCycle, rows * kTmaRowCycles) +
      rows * (work.overhanging * kTmaOverhangCycles + work.straddling * kTmaStraddleCycles);
  const double turn =
      layout.limbs > 1 ? multiplying / kConsumers + cycles_between_turns(layout) : 0;
  return std::max({multiplying, reading, loading, work.reworking, turn});
}

double storing_cycles(const Layout& layout, const Work& work, Dtype written) {
  if (work.finishing > 0) return kTileCycles + work.finishing;
  const int buffers = layout.buffers_in_partition(size_of(written));
  return kTileCycles + buffers * (kRoundCycles + work.has_phases * kPhaseCycles);
}

// The large tensors of the fused steps, but for the residual.
double step_bytes(const Problem& problem) {
  double bytes = 0;
  for (Fused tensor : {kInputResidual, kState, kInput, kSaved, kKeptInput, kKeptSums,
                       kKeptCotangent, kResidualGradient}) {
    bytes += problem.fused_bytes(tensor);
  }
  return bytes;
}

}  // namespace

double summing_cycles(const Layout& layout, const Work& work, int splits) {
  return work.steps / splits * step_cycles(layout, work);
}

void estimate(Plan& plan, const Request& request, const Layout& layout, const Work& work,
              int splits) {
  const Problem& problem = request.problem;
  const Scheme& scheme = layout.scheme;
  const int size = size_of(problem.lhs_dtype);
  const double steps = work.tiles * scheme.cluster * work.steps;
  plan.issued_flops = 2 * steps * layout.products() * layout.k_taps * work.k_blocks *
                      scheme.stage.m * scheme.stage.n * kKBlockBytes / size;
  plan.loaded_bytes = steps * loaded_bytes(layout);

  const double summing = summing_cycles(layout, work, splits);
  const double storing =
      storing_cycles(layout, work, splits > 1 ? Dtype::kFloat32 : problem.result_dtype);
  const double waves = ceil_div(work.tiles * splits, work.clusters);
  plan.wave_fill = work.tiles * splits * scheme.cluster / (waves * request.device.multiprocessors);
  const double cycles =
      layout.ping_pong()
          ? (waves - 1) * std::max(summing, (summing + storing) / 2) + summing + storing
          : waves * (summing + storing);

  const double bytes = operand_bytes(problem) + result_bytes(problem, splits) + step_bytes(problem);
  plan.seconds =
      launch_seconds(request.device, cycles, memory_seconds(request.device, bytes), scheme.cluster);
}

}  // namespace jaxconv::cuda::hopper
