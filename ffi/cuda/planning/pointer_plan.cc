#include "cuda/planning/pointer_plan.h"

#include <climits>

#include "core/error.h"

namespace jaxconv::cuda {
namespace {

constexpr int64_t kMaxChannels = (int64_t{1} << 30) - 1;

// Of the tensors as large as x or y that the steps move, but the residual.
double step_bytes(const Problem& problem) {
  double bytes = 0;
  for (Fused tensor : {kKeptSums, kSaved, kKeptCotangent, kInput})
    bytes += problem.fused_bytes(tensor);
  return bytes;
}

}  // namespace

void require_indexable(const Problem& problem) {
  const int64_t pixels = std::max(problem.input_pixels(), problem.output_pixels());
  require(pixels <= kMaxCount, "indexes at most ", kMaxCount, " pixels (batch times image), not ",
          pixels, ". Split the batch.");
  const int64_t channels = std::max(problem.input_channels, problem.output_channels);
  require(channels <= kMaxChannels, "takes at most ", kMaxChannels, " channels, not ", channels);
  const int64_t terms = problem.taps() * std::max(problem.group_inputs(), problem.group_outputs());
  require(terms <= kMaxCount, "takes at most ", kMaxCount, " taps times channels in a group, not ",
          terms);
}

int copy_bytes(const Request& request, int64_t run) {
  const int size = size_of(request.problem.lhs_dtype), least = std::min(size, 2);
  const int64_t bytes = run * size | request.alignment;
  require(bytes % least == 0, "copies at least 2 aligned bytes at a time");
  return bytes % 16 == 0 ? 16 : bytes % 4 == 0 ? 4 : least;
}

Destination destination_for(const Request& request, int splits, int width, int64_t run) {
  const Problem& problem = request.problem;
  require(problem.result_dtype == problem.lhs_dtype || problem.result_dtype == Dtype::kFloat32 ||
              is_quantised(problem.rhs_dtype),
          "gives float32 or the operands' type, not ", name_of(problem.result_dtype));
  const int access_bytes = std::min(16, width * size_of(problem.result_dtype));
  return {.part_stride = part_stride(problem),
          .channels = int(problem.result_channels()),
          .aligned = run % width == 0 && (splits > 1 || request.alignment >= access_bytes)};
}

int resident_blocks(const Device& device, int shared_bytes, int most) {
  require(shared_bytes <= device.shared_bytes, "needs ", shared_bytes,
          " bytes of shared memory, but the GPU has ", device.shared_bytes);
  return std::min(
      most, (device.shared_bytes + kReservedSharedBytes) / (shared_bytes + kReservedSharedBytes));
}

double estimate_seconds(const Request& request, const Workload& workload) {
  const auto& [problem, device] = std::tie(request.problem, request.device);
  const BlockCost& cost = workload.cost;

  const double busy = overlapped({cost.tensor, cost.issue, cost.shared});
  auto wave = [&](int64_t blocks) { return overlapped({blocks * busy, busy + cost.latency}); };
  const int64_t each = ceil_div(workload.grid.blocks, device.multiprocessors);
  const int resident = resident_blocks(device, workload.grid.shared_bytes, workload.most_resident);
  const int64_t waves = each / resident, rest = each % resident;
  const double cycles = waves * wave(resident) + (rest ? wave(rest) : 0);

  const double written =
      workload.result_share * (result_bytes(problem, workload.splits) + step_bytes(problem));
  const double l2_cycles =
      (workload.loaded_bytes + written) / (kL2ShareBytesPerCycle * device.multiprocessors);
  const double moving =
      memory_seconds(device, std::min(operand_bytes(problem), workload.loaded_bytes) + written) /
      workload.bandwidth_share;
  return launch_seconds(device, cycles, std::max(l2_cycles / sustained_hertz(device), moving));
}

void account(Plan& plan, const Request& request, const Workload& workload) {
  require(workload.grid.blocks <= INT_MAX, "would need ", workload.grid.blocks,
          " blocks, more than a grid holds. Split the batch.");
  plan.seconds = estimate_seconds(request, workload);
  plan.tiles_per_block = workload.tiles_per_block;
  plan.issued_flops = workload.issued_flops;
  plan.wave_fill =
      double(workload.grid.blocks) / round_up(workload.grid.blocks, request.device.multiprocessors);
  plan.loaded_bytes = workload.loaded_bytes;
  add_split(plan, request, workload.splits);
}

}  // namespace jaxconv::cuda
