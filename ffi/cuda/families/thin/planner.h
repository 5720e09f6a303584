// What the planners of the three thin kernels share.
#pragma once

#include "cuda/families/thin/arguments.h"
#include "cuda/families/thin/term_order.h"
#include "cuda/planning/halo_tiling.h"

namespace jaxconv::cuda {

bool is_strided(const Problem& problem);

class ThinPlanner : protected PointerPlanner<ThinLayout> {
 public:
  ThinPlanner(const Request& request, const Kernel& kernel, bool x_is_thin);

 protected:
  using Described = std::pair<ThinArguments, Workload>;

  // Where a warp gathers its terms from the thin region: for each load, and for any instruction.
  static constexpr double kGatherInstructions = 2.6, kCyclesPerInstruction = 1.5;
  static constexpr double kTolerableSlowdown = 1.01;  // Of a layout that removes bank conflicts.
  static constexpr int kMostRowPadding = kBankBytes - 16;

  // In the thin region.
  int pixel_bytes() const { return common_.copied_channels.value * element_bytes_; }
  int64_t slices_of_all_groups() const { return common_.slices.value * problem_.groups; }
  ThinArguments with_thin_region(const Tiling& tiling, int row_padding) const;

  // On average, since copies start before a region's rows and end after them.
  double thin_bytes(const ThinArguments& a, const CountedTiling& tiling) const {
    return tiling.source_pixels * a.thin_region.copies_in_row * a.thin.copy_bytes /
           tiling.axes[kWidth].extent;
  }

  // Of one warp, for 32 bytes of K.
  double mmas() const { return rows_ / 16 * columns_ / 8; }
  double gathers() const { return rows_ / element_bytes_; }
  double shared_cycles() const { return gathers() + columns_ / 4; }

  Workload workload(int64_t blocks, int shared_bytes) const {
    return {.grid = {blocks, layout_.threads(), shared_bytes},
            .most_resident = layout_.blocks_per_multiprocessor()};
  }

  // A load of `terms` terms in the windows of `count` positions of a row, which are `step` apart.
  GatherPattern gather_pattern(const Tiling& tiling, int terms, int count, int step) const;

  struct Ordered {
    Described described;
    int conflicts = 0;
  };

  // Pads the region's rows until the terms have an order without bank conflicts, if that is free.
  Ordered with_ordered_terms(const std::function<Described(int)>& describe,
                             const GatherPattern& pattern, int places) const;

  const int step_, rows_, columns_;
  ThinArguments common_;

 private:
  void choose_thin_copies(int64_t line_channels);
};

}  // namespace jaxconv::cuda
