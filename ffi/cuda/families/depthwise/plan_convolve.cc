// Plans for convolve.cuh.
#include "cuda/families/depthwise/planner.h"

namespace jaxconv::cuda {
namespace {

constexpr int kMaxPlanes = 16;

// Instructions of a warp: for a strip,
constexpr int kRunInstructions = 8, kStripInstructions = 100;
constexpr int kAlignedStoreInstructions = 9, kRaggedStoreInstructions = 80;
// and once in a block.
constexpr int kSetupInstructions = 150, kPhaseInstructions = 50;

constexpr int kTapSharedCycles = 2, kStoreSharedCycles = 4;
constexpr double kCyclesPerInstruction = 1.5;

class ConvolvePlanner : DepthwisePlanner {
 public:
  using DepthwisePlanner::DepthwisePlanner;

  Plans plans() const {
    require(problem_.operation == Operation::kForward || multiplier_ <= kMaxPlanes,
            "takes backward channel multipliers up to ", kMaxPlanes, ", not ", multiplier_);
    return plan_tiles(request_, kernel_,
                      {.gather = problem_.operation, .granule = kernel_.scheme.partition.m},
                      [&](const CountedTiling& tiling) { return describe(tiling); });
  }

 private:
  std::pair<DepthwiseArguments, Workload> describe(const CountedTiling& tiling) const {
    const bool forward = problem_.operation == Operation::kForward;
    const auto& [depth, height, width] = tiling.axes;
    const int strip = kernel_.scheme.partition.m;
    DepthwiseArguments a{
        .source =
            source(forward ? problem_.input_channels : problem_.output_channels, multiplier_ > 1),
        .destination = destination_for(request_, 1, run_, problem_.result_channels()),
        .tiling = tiling,
        .slices = FastDivisor(slices_),
        .strips = FastDivisor(width.positions.value / strip),
        .taps = int(problem_.taps()),
        .spread = FastDivisor(forward ? multiplier_ : 1),
        .planes = forward ? 1 : multiplier_};
    a.region = source_region(tiling, format(a.source, height.step));

    // For one strip in every phase.
    const bool slides = width.step == 1 && width.spacing == 1;
    const double taps = a.planes * a.taps, rows = taps / width.kernel;
    const double runs = slides ? rows * width.phases.value *
                                     ceil_div(width.phase[0].taps, kernel_.scheme.partition.k)
                               : taps;
    const double reads = runs * (strip - 1) + taps;
    const double instructions =
        taps * (strip * run_ + kTapInstructions) + reads * read_instructions() +
        kRunInstructions * runs +
        tiling.phases *
            (kStripInstructions + strip * (a.destination.aligned ? kAlignedStoreInstructions
                                                                 : kRaggedStoreInstructions));
    const double strips = tiling.positions / strip;
    const double warp_strips = std::ceil(strips / teams_in_warp());
    const double conflicts =
        std::max(1, kBankBytes / (slice_ * element_bytes_) / height.positions.value);
    const double warps = layout_.threads() / 32;
    const double staging = a.planes * copy_instructions(a.region) + taps * slice_ / 4;
    const BlockCost cost{
        .issue = (warp_strips * instructions + staging +
                  warps * (kSetupInstructions + kPhaseInstructions * tiling.phases)) /
                 kIssuedPerCycle,
        .shared = warp_strips * (reads * read_cycles() * conflicts + kTapSharedCycles * taps +
                                 kStoreSharedCycles * strip * tiling.phases) +
                  a.planes * a.region.bytes / kRegionCopyBytesPerCycle,
        .latency = kFirstLoadCycles + a.planes * copy_latency(a.region, a.source.copy_bytes) +
                   kCyclesPerInstruction * instructions * std::ceil(strips / layout_.teams())};
    const int shared_bytes = a.planes * (a.region.bytes + a.taps * slice_ * sizeof(float));
    const double elements = tiling.source_pixels + double(tiling.tiles) * a.taps;
    return {a,
            {.grid = {tiling.tiles * slices_, layout_.threads(), shared_bytes},
             .most_resident = layout_.blocks_per_multiprocessor(),
             .cost = cost,
             .loaded_bytes = elements * problem_.output_channels * element_bytes_,
             .bandwidth_share = bandwidth_share()}};
  }
};

}  // namespace

Plans plan_depthwise(const Request& request, const Kernel& kernel) {
  return ConvolvePlanner(request, kernel).plans();
}

}  // namespace jaxconv::cuda
