// Sums over pixels, for every family: see common/partials.h.
#pragma once

#include "cuda/common/partials.h"
#include "cuda/planning/plan.h"

namespace jaxconv::cuda {

// The parts of one fused result, or of a pair, and the launch that merges them.
class Merging {
 public:
  Merging() = default;

  // `first` is kMean, kScaleGradient or kBiasGradient, and the first two bring their partners. If
  // the call has it, this adds the launch and its time to `plan`, and the parts to the end of its
  // workspace. There are so many `parts` for each image, or for the batch.
  Merging(Plan& plan, const Request& request, Fused first, int64_t parts);

  // For the main kernel.
  Partials partials(const Buffers& buffers) const;

  // After the main kernel.
  void launch(const Stream& stream, const Buffers& buffers) const;

 private:
  const Kernel* kernel_ = nullptr;
  Fused first_{};
  Partials partials_{};
  size_t first_byte_ = 0;
};

}  // namespace jaxconv::cuda
