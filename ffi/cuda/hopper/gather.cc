#include "cuda/hopper/gather.h"

#include "cuda/kernels/window.h"
#include "error.h"

namespace jaxconv::cuda::hopper {
namespace {

// The traversal starts at the earliest tap of any phase, so that no offset is negative.
void add_axis(Gather& gather, int i, int rank, const Window& window, int64_t tap_stride) {
  require(window.phases <= Gather::kMaxPhases, "takes backward strides up to ", Gather::kMaxPhases,
          ", not ", window.phases);
  std::optional<int64_t> earliest;
  for (int p = 0; p < window.phases; ++p) {
    const Phase phase = window.phase(p);
    if (phase.taps) earliest = std::min(earliest.value_or(phase.origin), phase.origin);
  }
  const int64_t lower = earliest.value_or(0);

  Gather::Axis& axis = gather.axes[i];
  for (int p = 0; p < window.phases; ++p) {
    const Phase phase = window.phase(p);
    if (!phase.taps) continue;
    check_im2col_reach(rank, lower, phase.origin - lower + (phase.taps - 1) * window.spacing);
    axis.taps[p] = {int(phase.taps), int(phase.origin - lower), int(phase.first_tap * tap_stride)};
    // A spacing that no two taps use may be of any size, and is left out.
    if (phase.taps > 1) {
      axis.spacing = FastDivisor(window.spacing);
      axis.tap_step = window.tap_step * tap_stride;
    }
  }
  axis.phases = FastDivisor(window.phases);
  axis.source_size = window.source_size;
  axis.result_size = window.result_size;
  gather.traversal.positions[i] = FastDivisor(window.positions);
  gather.traversal.lower[i] = lower;
  gather.traversal.step[i] = window.step;
}

Gather gather_pixels(const Problem& problem) {
  Gather gather{.images = int(problem.batch)};
  int64_t tap_stride = 1;
  for (int i = kMaxRank - 1; i >= 0; --i) {
    add_axis(gather, i, problem.rank, Window(problem.operation, problem.axes[i]), tap_stride);
    tap_stride *= problem.axes[i].kernel;
  }
  return gather;
}

Gather gather_patches(const Problem& problem, const Layout& layout) {
  const Axis& height = problem.axes[1];
  require(height.kernel == kHaloTaps && height.dilation == 1 &&
              std::ranges::all_of(problem.axes, [](const Axis& axis) { return axis.stride == 1; }),
          "needs a stride of 1, and ", kHaloTaps, " undilated taps along the height");
  Gather gather = gather_pixels(problem);
  const int sides[] = {1, layout.patch_height(), kPatchWidth};
  for (int i = 0; i < kMaxRank; ++i) {
    gather.traversal.positions[i] = FastDivisor(ceil_div(gather.axes[i].result_size, sides[i]));
    gather.traversal.step[i] = sides[i];
    gather.axes[i].extent = sides[i] - 1;
  }
  gather.axes[1].taps[0].count = 1;
  gather.axes[1].extent += layout.halo_lines();
  return gather;
}

}  // namespace

Gather make_gather(const Problem& problem, const Layout& layout) {
  return layout.has_halo() ? gather_patches(problem, layout) : gather_pixels(problem);
}

TensorMap map_of(const Gather& gather, const Layout& layout, const Problem& problem,
                 int64_t channels, int box_channels, int pixels) {
  const auto& [d, h, w] = gather.axes;
  if (layout.has_halo()) {
    return TensorMap::tiled(problem.dtype,
                            {channels, w.source_size, h.source_size, d.source_size, problem.batch},
                            {box_channels, w.extent + 1, h.extent + 1, 1, 1});
  }
  return TensorMap::im2col(problem.dtype, problem.rank, problem.batch,
                           {d.source_size, h.source_size, w.source_size}, channels,
                           gather.traversal, box_channels, pixels);
}

}  // namespace jaxconv::cuda::hopper
