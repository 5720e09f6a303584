#include "cuda/families/hopper/gather.h"

#include <functional>

#include "core/error.h"
#include "cuda/common/phases.h"
#include "cuda/families/hopper/reshape.h"

namespace jaxconv::cuda::hopper {
namespace {

constexpr int kMaxRegionReach = 1 << 14;

// The traversal starts at the earliest tap of any phase, so that no offset is negative.
void add_axis(Gather& gather, int i, const PhasedAxis& phased, int64_t tap_stride,
              auto check_reach) {
  require(phased.phases <= Gather::kMaxPhases, "takes backward strides up to ", Gather::kMaxPhases,
          ", not ", phased.phases);
  std::optional<int64_t> earliest;
  for (int p = 0; p < phased.phases; ++p) {
    const Phase phase = phased.phase(p);
    if (phase.taps) earliest = std::min(earliest.value_or(phase.origin), phase.origin);
  }
  const int64_t lower = earliest.value_or(0);

  Gather::Axis& axis = gather.axes[i];
  for (int p = 0; p < phased.phases; ++p) {
    const Phase phase = phased.phase(p);
    if (!phase.taps) continue;
    check_reach(lower, phase.origin - lower + (phase.taps - 1) * phased.spacing);
    axis.taps[p] = {int(phase.taps), int(phase.origin - lower), int(phase.first_tap * tap_stride)};
    // A spacing that no two taps use may be of any size, and is left out.
    if (phase.taps > 1) {
      axis.spacing = FastDivisor(phased.spacing);
      axis.tap_step = phased.tap_step * tap_stride;
    }
  }
  axis.phases = FastDivisor(phased.phases);
  axis.source_size = phased.source_size;
  axis.result_size = phased.result_size;
  gather.traversal.positions[i] = FastDivisor(phased.positions);
  gather.traversal.lower[i] = lower;
  gather.traversal.step[i] = phased.step;
}

// `check_reach(lower, offset)` throws unless a load can start at the one and reach the other.
Gather gather_pixels(const Problem& problem, auto check_reach) {
  Gather gather{.images = int(problem.batch), .image_pitch = 1};
  int64_t tap_stride = 1;
  for (int i = kMaxRank - 1; i >= 0; --i) {
    add_axis(gather, i, PhasedAxis(problem.operation, problem.axes[i]), tap_stride, check_reach);
    tap_stride *= problem.axes[i].kernel;
    gather.axes[i].result_pitch = gather.image_pitch;
    gather.image_pitch *= gather.axes[i].result_size;
  }
  return gather;
}

void check_regions(const Problem& problem, const Layout& layout) {
  const Axis& height = problem.axes[1];
  require(std::ranges::all_of(problem.axes, [](const Axis& axis) { return axis.stride == 1; }),
          "needs a stride of 1");
  if (!layout.series) {
    return require(height.kernel == layout.taps() && height.dilation == 1, "needs ", layout.taps(),
                   " undilated taps along the height");
  }
  require(height.dilation == 1, "needs undilated taps");
  // Rows of dw past the last tap are never stored, but a term of a sum cannot be made up.
  require(height.kernel % layout.k_taps == 0, "needs taps in multiples of ", layout.k_taps,
          ", not ", height.kernel);
}

Gather gather_regions(const Problem& problem, const Layout& layout) {
  check_regions(problem, layout);
  Gather gather = gather_pixels(problem, [](int64_t lower, int64_t offset) {
    require(std::abs(lower) <= kMaxRegionReach && offset <= kMaxRegionReach,
            "takes padding and windows up to ", kMaxRegionReach);
  });
  const int sides[] = {1, layout.region_height(), kRegionWidth};
  for (int i = 0; i < kMaxRank; ++i) {
    gather.traversal.positions[i] = FastDivisor(ceil_div(gather.axes[i].result_size, sides[i]));
    gather.traversal.step[i] = sides[i];
    gather.axes[i].extent = sides[i] - 1;
  }
  auto& [depth, height, width] = gather.axes;
  height.taps[0].count = ceil_div(height.taps[0].count, layout.taps());
  height.spacing = FastDivisor(layout.taps());
  height.tap_step *= layout.taps();
  height.extent += layout.halo_lines();
  if (layout.series) height.result_pitch = 1, width.result_pitch = height.result_size;
  return gather;
}

}  // namespace

Gather make_gather(const Problem& problem, const Layout& layout) {
  if (layout.has_halo()) return gather_regions(problem, layout);
  return gather_pixels(problem, std::bind_front(check_im2col_reach, problem.rank));
}

TensorMap map_of(const Gather& gather, const Layout& layout, const Problem& problem,
                 int64_t channels, int box_channels, int pixels) {
  const auto& [d, h, w] = gather.axes;
  if (layout.series) {
    return TensorMap::tiled(
        problem.lhs_dtype, {channels, h.source_size, w.source_size, 1, 1},
        {box_channels, layout.by_columns() ? h.extent + 1 : 1, w.extent + 1, 1, 1});
  }
  if (layout.has_halo()) {
    return TensorMap::tiled(problem.lhs_dtype,
                            {channels, w.source_size, h.source_size, d.source_size, problem.batch},
                            {box_channels, w.extent + 1, h.extent + 1, 1, 1});
  }
  if (is_matrix_product(problem)) {
    return TensorMap::tiled(problem.lhs_dtype, {channels, problem.batch, 1, 1},
                            {box_channels, pixels, 1, 1});
  }
  return TensorMap::im2col(problem.lhs_dtype, problem.rank, problem.batch,
                           {d.source_size, h.source_size, w.source_size}, channels,
                           gather.traversal, box_channels, pixels);
}

}  // namespace jaxconv::cuda::hopper
