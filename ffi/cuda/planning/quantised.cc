#include "cuda/planning/quantised.h"

#include "cuda/planning/split.h"

namespace jaxconv::cuda {

QuantisedSteps quantised_steps_of(const Problem& problem, const Buffers& buffers) {
  const int64_t pixels = problem.result_elements() / problem.result_channels();
  return {.sums_are_int32 = sums_dtype(problem) == Dtype::kInt32,
          .scale_is_per_image = problem.fusion.per_image[kScale],
          .quantum_is_per_image = problem.fusion.per_image[kResultQuantum],
          .image_pixels = FastDivisor(pixels / problem.batch),
          .quantum = static_cast<const float*>(buffers.fused[kResultQuantum]),
          .zero_point = static_cast<const float*>(buffers.fused[kResultZeroPoint]),
          .kept_output = buffers.fused[kKeptOutput],
          .output_dtype = problem.output_dtype()};
}

bool are_steps_aligned(const Buffers& buffers) {
  return std::ranges::all_of(
      buffers.fused, [](void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; });
}

void launch_quantised_reduce(const Stream& stream, const Problem& problem, const Buffers& buffers,
                             const Plan& plan) {
  using Arguments = QuantisedReduceArguments;
  const Kernel& kernel = *plan.kernels.back();
  const int channels = problem.result_channels(), pixels = problem.result_elements() / channels;
  const int runs = ceil_div(channels, Arguments::kRun);
  stream.launch(kernel,
                {.blocks = ceil_div(pixels * runs, Arguments::kThreads),
                 .threads = Arguments::kThreads,
                 .starts_early = kernel.target.architecture >= 90},
                Arguments{.parts = static_cast<const uint32_t*>(buffers.workspace),
                          .splits = plan.split_k,
                          .pixels = pixels,
                          .runs = FastDivisor(runs),
                          .destination = {.epilogue = epilogue_of(problem, buffers),
                                          .part_stride = part_stride(problem),
                                          .channels = channels},
                          .quantised = quantised_steps_of(problem, buffers)});
}

}  // namespace jaxconv::cuda
