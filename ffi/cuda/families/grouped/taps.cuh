#pragma once

#include "cuda/common/halo/region.cuh"
#include "cuda/common/halo/weights.cuh"
#include "cuda/families/grouped/arguments.h"

namespace jaxconv::cuda {

struct GroupedTap {
  int offset = kAbsent;  // In bytes, from the start of a position's window.
  int number = kAbsent;  // In the filter.
};

// Tap `index` of a phase, if it has so many. `offset_of` is as for copy_region.
__device__ inline GroupedTap tap_of_phase(const GroupedArguments& a, int phase_index, int index,
                                          auto offset_of) {
  const TilePhase phase(a.tiling, Tile(a.tiling, 0), phase_index);
  const TileAxis& width = a.tiling.axes[kWidth];
  GroupedTap found;
  phase.for_each_tap_row(a.region, [&](int offset, int tap) {
    if (0 <= index && index < phase.taps[kWidth].taps) {
      found = {offset + offset_of(index * width.spacing), tap + index * width.tap_step};
    }
    index -= phase.taps[kWidth].taps;
  });
  return found;
}

}  // namespace jaxconv::cuda
