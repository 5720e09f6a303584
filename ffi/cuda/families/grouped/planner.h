// What the planners for groups of 2, 4 or 8 channels share.
#pragma once

#include "cuda/families/grouped/arguments.h"
#include "cuda/planning/halo_tiling.h"

namespace jaxconv::cuda {

class GroupedPlanner : protected PointerPlanner<GroupedLayout> {
 public:
  GroupedPlanner(const Request& request, const Kernel& kernel)
      : PointerPlanner(request, kernel), channels_(problem_.input_channels) {
    const int64_t group = problem_.group_inputs();
    require((group == 2 || group == 4 || group == kOctet) && problem_.group_outputs() == group,
            "takes groups from 2 to 2, 4 to 4 or 8 to 8 channels, not from ", group, " to ",
            problem_.group_outputs());
    require(problem_.taps() <= kMaxTaps && problem_.w_elements() < 1 << 30, "takes at most ",
            kMaxTaps, " taps and 2^30 weights");
    const Source source{.row_bytes = uint32_t(channels_ * element_bytes_),
                        .copy_bytes = copy_bytes(request, channels_)};
    common_ = {.source = source,
               .rhs = source,
               .group_channels = int(group),
               .taps = int(problem_.taps()),
               .transposed = problem_.operation == Operation::kBackwardData};
  }

 protected:
  using Described = std::pair<GroupedArguments, Workload>;

  static constexpr int kMaxTaps = 128;

  const int64_t channels_;
  GroupedArguments common_;
};

}  // namespace jaxconv::cuda
