#include "cuda/planning/merge.h"

#include "core/error.h"
#include "cuda/planning/machine_model.h"

namespace jaxconv::cuda {
namespace {

constexpr int kThreads = MergeArguments::kThreads;
constexpr int kNarrowest = 8;  // Channels, which then fill a sector of 32 bytes.

static_assert(kVariance == kMean + 1 && kShiftGradient == kScaleGradient + 1);

// As narrow as it takes to give each thread just a few parts.
int width_for(const Partials& partials) {
  int width = kThreads;
  while (width > kNarrowest && partials.parts > 4 * kThreads / width) width /= 2;
  return width;
}

int64_t blocks_for(const Partials& partials) {
  return int64_t{partials.images} * ceil_div(partials.channels, width_for(partials));
}

}  // namespace

Merging::Merging(Plan& plan, const Request& request, Fused first, int64_t parts) : first_(first) {
  const Problem& problem = request.problem;
  if (!problem.fusion.has(first)) return;
  const int64_t images = problem.fusion.per_image[first] ? problem.batch : 1;
  const int64_t results = problem.fused_bytes(first) / sizeof(float);
  require(double(parts) * results * sizeof(float) <= kMaxWorkspaceBytes,
          "has too many partial sums for the workspace");
  partials_ = {.images = int(images),
               .parts = int(parts),
               .values = first == kMean ? Partials::kMoments : 1 + (first == kScaleGradient),
               .channels = int(results / images)};

  // Kernels for sm_90 and later let the next one start early.
  const bool starts_early = plan.kernels[0]->target.architecture >= 90;
  kernel_ = &auxiliary_kernel(starts_early ? "dependent_merge" : "merge");
  if (!std::ranges::count(plan.kernels, kernel_)) {
    plan.kernels.insert(plan.kernels.begin() + 1, kernel_);
  }
  first_byte_ = round_up(plan.workspace_bytes, kWorkspaceAlignment);
  plan.workspace_bytes = first_byte_ + partials_.bytes();

  const double busy = std::min<int64_t>(blocks_for(partials_), request.device.multiprocessors);
  plan.seconds += launch_seconds(request.device, partials_.bytes() / busy / kL2PortBytesPerCycle,
                                 memory_seconds(request.device, partials_.bytes()));
}

Partials Merging::partials(const Buffers& buffers) const {
  Partials placed = partials_;
  if (kernel_)
    placed.data = reinterpret_cast<float*>(static_cast<char*>(buffers.workspace) + first_byte_);
  return placed;
}

void Merging::launch(const Stream& stream, const Buffers& buffers) const {
  if (!kernel_) return;
  MergeArguments arguments{.partials = partials(buffers), .width = width_for(partials_)};
  for (int i = 0; i < std::min(partials_.values, 2); ++i) {
    arguments.results[i] = static_cast<float*>(buffers.fused[first_ + i]);
  }
  stream.launch(*kernel_,
                {.blocks = blocks_for(partials_),
                 .threads = kThreads,
                 .shared_bytes = kThreads * Partials::kMoments * sizeof(float),
                 .starts_early = kernel_->target.architecture >= 90},
                arguments);
}

}  // namespace jaxconv::cuda
