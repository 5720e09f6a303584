// Plans for forward and backward-data in 8 bits (quantised.cuh).
#include "core/error.h"
#include "cuda/families/hopper/plan_convolve.h"
#include "cuda/families/hopper/quantised.h"
#include "cuda/families/hopper/steps.h"
#include "cuda/planning/pointer_plan.h"

namespace jaxconv::cuda {
namespace hopper {
namespace {

class QuantisedPlan : public ConvolvePlan {
 public:
  static Plans offer(const Request& request, const Kernel& kernel, const Variant& variant) {
    return with_splits(request, QuantisedPlan(request, kernel, variant));
  }

 private:
  QuantisedPlan(const Request& request, const Kernel& kernel, const Variant& variant)
      : ConvolvePlan(request, kernel, variant) {
    require_indexable(problem_);
    // Reshaping may have made channels of pixels, but a run must lie within one.
    require(original_.result_channels() % kRun == 0, "needs the result's channels in multiples of ",
            kRun, ", not ", original_.result_channels());
    work_.finishing = finishing_cycles(original_.fusion, layout_, kQuantisedRuns);
  }

  void complete(const Request&) override { find_what_repeats(); }

  void launch_kernel(const Stream& stream, const Buffers& buffers) const override {
    require_aligned_channels(buffers);
    QuantisedArguments a{};
    describe_product(a, stream.context.driver, buffers,
                     transposes() ? prepare_weights(stream, buffers) : buffers.rhs);
    a.destination = {.epilogue = a.output.epilogue,
                     .part_stride = part_stride(original_),
                     .channels = a.output.channels,
                     .aligned = true};
    a.quantised = quantised_steps_of(original_, buffers);
    stream.launch(*kernels[0], grid(/*starts_early=*/transposes()), a);
  }
};

}  // namespace
}  // namespace hopper

Plans plan_hopper_8bit(const Request& request, const Kernel& kernel) {
  return hopper::QuantisedPlan::offer(request, kernel, {});
}

Plans plan_hopper_int8(const Request& request, const Kernel& kernel) {
  return hopper::QuantisedPlan::offer(request, kernel, {});
}

Plans plan_hopper_int8_halo(const Request& request, const Kernel& kernel) {
  // Tiles of twice the width read less shared memory, which these keep fully busy.
  const int64_t columns = request.problem.result_channels() / request.problem.groups;
  require(columns % (2 * kernel.scheme.stage.n) || !request.scheme.empty(),
          "is not offered where wider tiles fit the result's channels");
  return hopper::QuantisedPlan::offer(request, kernel, hopper::kImageHalo);
}

}  // namespace jaxconv::cuda
