// What the planners of the two depthwise kernels share.
#pragma once

#include "cuda/families/depthwise/arguments.h"
#include "cuda/planning/halo_tiling.h"

namespace jaxconv::cuda {

class DepthwisePlanner : protected PointerPlanner<DepthwiseLayout> {
 public:
  DepthwisePlanner(const Request& request, const Kernel& kernel)
      : PointerPlanner(request, kernel),
        slice_(kernel.scheme.stage.n),
        run_(kernel.scheme.partition.n),
        multiplier_(problem_.group_outputs()),
        slices_(ceil_div(problem_.result_channels(), slice_)) {
    require(problem_.group_inputs() == 1, "takes one input channel in each group, not ",
            problem_.group_inputs());
    require(problem_.taps() <= kMaxTaps && problem_.w_elements() < 1 << 30, "takes at most ",
            kMaxTaps, " taps and 2^30 weights");
  }

 protected:
  static constexpr int kMaxTaps = 1 << 12;
  static constexpr int kTapInstructions = 2;  // Beside its multiplications.

  // With a multiplier, neighbours in the region are not neighbours in the tensor.
  Source source(int64_t channels, bool multiplied) const {
    return {.row_bytes = uint32_t(channels * element_bytes_),
            .copy_bytes = multiplied ? element_bytes_ : copy_bytes(request_, channels)};
  }

  // A pixel of under 128 bytes leaves the other banks to the teams in the next rows.
  RegionFormat format(const Source& source, int rows_apart) const {
    const int bytes = slice_ * element_bytes_;
    return {bytes, bytes, source.copy_bytes, layout_.threads(), rows_apart, bytes % kBankBytes};
  }

  double bandwidth_share() const {
    return slice_ * element_bytes_ < kMemoryAccessBytes ? kNarrowAccessShare : 1;
  }
  double teams_in_warp() const { return 32. / layout_.lanes(); }
  // To read and widen a thread's channels of one pixel.
  double read_instructions() const { return element_bytes_ < int(sizeof(float)) ? 1 + run_ : 1; }
  double read_cycles() const { return run_ * element_bytes_ / 4.; }

  const int slice_, run_, multiplier_;
  const int64_t slices_;
};

}  // namespace jaxconv::cuda
