#include "cuda/families/hopper/pipeline_plan.h"

#include <cmath>

#include "core/error.h"
#include "cuda/families/hopper/buffering.h"
#include "cuda/families/hopper/steps.h"
#include "cuda/planning/machine_model.h"
#include "cuda/planning/split.h"

namespace jaxconv::cuda::hopper {

PipelinePlan::PipelinePlan(const Request& request, const Kernel& kernel, const Variant& variant)
    : original_(request.problem),
      problem_(variant.series ? as_one_image(original_) : reshaped_for_tma(original_)),
      layout_(kernel.scheme, variant),
      clusters_(request.device.multiprocessors / kernel.scheme.cluster) {
  kernels = {&kernel};
  require_own_steps(original_, variant);
  const int multiple = kRowAlignment / size_of(problem_.lhs_dtype);
  require(problem_.group_inputs() % multiple == 0 && problem_.group_outputs() % multiple == 0,
          "needs each group's channels in multiples of ", multiple, ", but they are ",
          original_.group_inputs(), " and ", original_.group_outputs());
  require(request.alignment >= kRowAlignment, "needs tensors aligned to ", kRowAlignment, " bytes");
  require(
      std::max({problem_.input_pixels(), problem_.output_pixels(), problem_.input_channels,
                problem_.output_channels, problem_.taps() * problem_.group_inputs()}) <= kMaxCount,
      "takes fewer than 2^31 pixels, channels and terms in a sum");
  require(clusters_ > 0, "needs ", kernel.scheme.cluster, " multiprocessors");
}

void PipelinePlan::cut_into_tiles(const Matrices& matrices) {
  const Scheme& scheme = layout_.scheme;
  // Or a tile's padding would be stored over its neighbour.
  require(matrices.columns <= scheme.stage.n || Layout::padded(scheme.stage.n) == scheme.stage.n,
          "has a tiling for at most ", scheme.stage.n, " channels of the result in a group");
  const int64_t row_tiles = ceil_div(matrices.rows, layout_.positions_per_tile() * scheme.cluster);
  const int64_t column_tiles = ceil_div(matrices.columns, scheme.stage.n);
  require(matrices.rows <= kMaxCount &&
              double(row_tiles) * column_tiles * problem_.groups * matrices.phases <= kMaxCount,
          "takes fewer than 2^31 rows and tiles");
  schedule_ = {.column_tiles = FastDivisor(column_tiles),
               .groups = FastDivisor(problem_.groups),
               .phases = FastDivisor(matrices.phases),
               .row_tiles = FastDivisor(row_tiles)};
  work_.has_phases = matrices.phases > 1;
  work_.tiles = row_tiles * column_tiles * problem_.groups * matrices.phases;
}

void PipelinePlan::describe_rows(int64_t channels, int width) {
  const int64_t loads = ceil_div(channels, width), size = size_of(problem_.lhs_dtype);
  work_.overhanging = channels % width ? 1. / (loads * problem_.groups) : 0;
  // Groups follow each other at multiples of 16 bytes, so eight show every place in a line.
  constexpr int kPlaces = kCacheLineBytes / kRowAlignment;
  const int64_t sampled = std::min<int64_t>(loads, kPlaces);
  int straddling = 0;
  for (int group = 0; group < kPlaces; ++group) {
    for (int64_t first = 0; first < sampled * width; first += width) {
      const int64_t row = problem_.groups > 1 ? width : std::min<int64_t>(width, channels - first);
      straddling +=
          (group * channels + first) * size % kCacheLineBytes + row * size > kCacheLineBytes;
    }
  }
  work_.straddling = double(straddling) / (kPlaces * sampled);
}

std::vector<int> PipelinePlan::splits_for(const Request& request) const {
  return split_candidates(request, work_.tiles, std::ceil(work_.steps), clusters_);
}

void PipelinePlan::split_into(const Request& request, int splits) {
  require(work_.tiles * splits <= kMaxCount, "takes fewer than 2^31 tiles");
  schedule_.splits = FastDivisor(splits);
  schedule_.total = work_.tiles * splits;
  tiles_per_block = ceil_div(work_.tiles * splits, clusters_);
  schedule_.is_plain = schedule_.total == schedule_.column_tiles.value * schedule_.row_tiles.value;
  work_.clusters = clusters_;
  estimate(*this, request, layout_, work_, splits);
  add_split(*this, request, splits);
  seconds += own_seconds_;
  workspace_bytes = round_up(workspace_bytes, kWorkspaceAlignment) + own_workspace_bytes_;
  const bool reads_residual = splits == 1 && original_.fusion.has(kResidual);
  buffering_ = work_.finishing > 0  // Slabs need no buffers.
                   ? Buffering{.stages = FastDivisor(layout_.scheme.stages)}
                   : share_out_memory(
                         layout_, size_of(written_dtype()), reads_residual,
                         tiles_per_block > 1 ? summing_cycles(layout_, work_, splits) : INFINITY);
  complete(request);
}

void* PipelinePlan::own_workspace(const Buffers& buffers) const {
  return static_cast<char*>(buffers.workspace) + workspace_bytes - own_workspace_bytes_;
}

TensorMap PipelinePlan::output_map(int64_t x, int64_t y, int64_t z, int width) const {
  const Dtype dtype = written_dtype();
  return TensorMap::tiled(
      dtype, {problem_.result_channels() / problem_.groups, problem_.groups, x, y, z * split_k},
      {layout_.buffer_columns(size_of(dtype)), 1, width, kWarpRows / width, 1});
}

Output PipelinePlan::output(const Buffers& buffers) const {
  return {.epilogue = epilogue_of(original_, buffers, split_k),
          .columns = int(problem_.result_channels() / problem_.groups),
          .channels = int(problem_.result_channels()),
          .channel_period = FastDivisor(original_.result_channels()),
          .route = route_,
          .part_bytes = part_stride(original_) * int64_t{sizeof(float)}};
}

Grid PipelinePlan::grid(bool starts_early) const {
  const int cluster = layout_.scheme.cluster;
  return {.blocks = std::min(clusters_, schedule_.total) * cluster,
          .threads = layout_.threads(),
          .shared_bytes = kSharedBytes,
          .cluster = cluster,
          .starts_early = starts_early};
}

void PipelinePlan::launch(const Stream& stream, const Buffers& buffers) const {
  launch_kernel(stream, buffers);
  if (split_k > 1) launch_reduce(stream, original_, buffers, *this);
}

}  // namespace jaxconv::cuda::hopper
