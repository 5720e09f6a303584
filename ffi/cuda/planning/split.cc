#include "cuda/planning/split.h"

#include "core/error.h"
#include "cuda/common/split_sum.h"
#include "cuda/planning/machine_model.h"

namespace jaxconv::cuda {
namespace {

constexpr int kMaxWaves = 4;

// Kernels for sm_90 and later let the next one start early.
bool reduces_early(const Plan& plan) { return plan.kernels[0]->target.architecture >= 90; }

}  // namespace

Epilogue epilogue_of(const Problem& problem, const Buffers& buffers) {
  const Fusion& fusion = problem.fusion;
  const auto [activation, residual_is_late, norm, epsilon] = fusion.epilogue;
  return {.result = buffers.result,
          .bias = buffers.fused[kBias],
          .residual = buffers.fused[kResidual],
          .result_dtype = problem.result_dtype,
          .bias_dtype = fusion.dtypes[kBias].value_or(Dtype::kFloat32),
          .activation = activation,
          .scale = static_cast<const float*>(buffers.fused[kScale]),
          .kept_sums = buffers.fused[kKeptSums],
          .residual_is_late = residual_is_late,
          .has_steps = fusion.steps() || fusion.has(kBias) || fusion.has(kResidual) ||
                       activation.kind != Activation::kNone};
}

Epilogue epilogue_of(const Problem& problem, const Buffers& buffers, int splits) {
  if (splits == 1) return epilogue_of(problem, buffers);
  return {.result = buffers.workspace, .result_dtype = sums_dtype(problem)};
}

int64_t part_stride(const Problem& problem) {
  return round_up(problem.result_elements(), ReduceArguments::kElementsPerThread);
}

size_t part_bytes(const Problem& problem) { return part_stride(problem) * sizeof(float); }

std::vector<int> split_candidates(const Request& request, int64_t tiles, int64_t steps,
                                  int64_t slots) {
  const int64_t fitting = kMaxWorkspaceBytes / part_bytes(request.problem);
  const int64_t most = std::max<int64_t>(1, std::min(steps, fitting));
  if (request.split_k) {
    require(request.split_k <= most, "can split this reduction into at most ", most,
            " parts, but split_k is ", request.split_k);
    return {int(request.split_k)};
  }
  // The largest splits that fit in half a wave and in each whole number of waves.
  std::vector<int> splits{1};
  for (int half_waves = 1; half_waves <= 2 * kMaxWaves; half_waves = half_waves / 2 * 2 + 2) {
    const int64_t split = std::min(most, half_waves * slots / 2 / tiles);
    if (split > splits.back()) splits.push_back(split);
  }
  return splits;
}

void add_split(Plan& plan, const Request& request, int splits) {
  plan.split_k = splits;
  if (splits == 1) return;
  plan.kernels.push_back(&auxiliary_kernel(
      concat(reduces_early(plan) ? "dependent_" : "",
             is_quantised(request.problem.rhs_dtype) ? "quantised_" : "", "reduce")));
  plan.workspace_bytes = splits * part_bytes(request.problem);
  plan.seconds += kLaunchSeconds + memory_seconds(request.device, plan.workspace_bytes);
}

void launch_reduce(const Stream& stream, const Problem& problem, const Buffers& buffers,
                   const Plan& plan) {
  if (is_quantised(problem.rhs_dtype))
    return launch_quantised_reduce(stream, problem, buffers, plan);
  launch_reduce(stream, problem, buffers, *plan.kernels.back(), buffers.workspace, plan.split_k);
}

void launch_reduce(const Stream& stream, const Problem& problem, const Buffers& buffers,
                   const Kernel& reduce, const void* parts, int splits) {
  constexpr int kThreads = ReduceArguments::kThreads;
  const int64_t groups = part_stride(problem) / ReduceArguments::kElementsPerThread;
  // A small result with many parts would leave the GPU idle, so threads share its parts.
  const int64_t threads_wanted = 4 * kThreads * stream.context.device.multiprocessors;
  int lanes = 1;
  while (lanes < 32 && 4 * lanes <= splits && 2 * lanes * groups <= threads_wanted) lanes *= 2;
  stream.launch(reduce,
                {.blocks = ceil_div(groups * lanes, kThreads),
                 .threads = kThreads,
                 .starts_early = reduce.family == "dependent_reduce"},
                ReduceArguments{.parts = static_cast<const float*>(parts),
                                .part_stride = part_stride(problem),
                                .elements = problem.result_elements(),
                                .channels = int(problem.result_channels()),
                                .splits = splits,
                                .lanes = lanes,
                                .epilogue = epilogue_of(problem, buffers)});
}

}  // namespace jaxconv::cuda
