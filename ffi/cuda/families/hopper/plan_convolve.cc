// Plans for forward and backward-data (convolve.cuh).
#include "cuda/families/hopper/plan_convolve.h"

#include "core/error.h"
#include "cuda/families/hopper/gather.h"
#include "cuda/families/hopper/transpose.h"

namespace jaxconv::cuda {
namespace hopper {

constexpr double kWorthTrimming = 0.96;

ConvolvePlan::ConvolvePlan(const Request& request, const Kernel& kernel, const Variant& variant)
    : PipelinePlan(request, kernel, variant), gather_(make_gather(problem_, layout_)) {
  const bool forward = problem_.operation == Operation::kForward;
  depth_ = forward ? problem_.group_inputs() : problem_.group_outputs();
  const int64_t columns = forward ? problem_.group_outputs() : problem_.group_inputs();
  // A k-block that crossed a group's edge would multiply its neighbour's NaNs by zero.
  require(problem_.groups == 1 || depth_ % k_block_channels() == 0,
          "sums over each group's channels in multiples of ", k_block_channels(), ", not ", depth_);

  Matrices matrices{.rows = problem_.batch, .columns = columns};
  for (int i = 0; i < kMaxRank; ++i) {
    matrices.rows *= gather_.traversal.positions[i].value;
    matrices.phases *= gather_.axes[i].phases.value;
  }
  cut_into_tiles(matrices);
  input_ = map_of(gather_, layout_, problem_, depth_ * problem_.groups, block_channels(),
                  layout_.scheme.stage.m);
  describe_weights(request.device, columns);

  double all_taps = 0;
  for (int phase = 0; phase < matrices.phases; ++phase) {
    all_taps += double(gather_.taps_for(phase, 0, 1).total()) / matrices.phases;
  }
  gather_.trims = true;
  const double needed_taps = mean_taps(gather_);
  gather_.trims = needed_taps < kWorthTrimming * all_taps;
  work_.steps = (gather_.trims ? needed_taps : all_taps) * blocks();
  work_.k_blocks = double(ceil_div(depth_, k_block_channels())) / blocks();
  describe_rows(depth_, block_channels());
}

void ConvolvePlan::describe_weights(const Device& device, int64_t columns) {
  const Operand b = k_contiguous() ? layout_.b_along_k() : layout_.b_across_k();
  weights_ = TensorMap::tiled(
      problem_.lhs_dtype,
      {k_contiguous() ? depth_ : columns, problem_.groups, k_contiguous() ? columns : depth_,
       problem_.taps() * layout_.limbs},
      {b.span / size_of(problem_.lhs_dtype), 1, b.rows / layout_.scheme.cluster, 1});
  if (!prepares_weights()) return;
  kernels.push_back(&auxiliary_kernel(layout_.limbs > 1 ? "weight_limbs" : "transpose"));
  const size_t bytes = problem_.rhs_bytes();
  own_workspace_bytes_ = layout_.limbs * bytes;
  own_seconds_ = kLaunchSeconds + memory_seconds(device, bytes + own_workspace_bytes_);
}

// Exact for small problems, and from an even sample of the tiles for large ones.
double ConvolvePlan::mean_taps(const Gather& gather) const {
  constexpr int kSamples = 251;
  const int rows = layout_.positions_per_tile() * layout_.scheme.cluster;
  const int64_t tiles = schedule_.row_tiles.value, samples = std::min<int64_t>(tiles, kSamples);
  double taps = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    for (int phase = 0; phase < schedule_.phases.value; ++phase) {
      taps += gather.taps_for(phase, sample * tiles / samples * rows, rows).total();
    }
  }
  return taps / samples / schedule_.phases.value;
}

void ConvolvePlan::complete(const Request&) {
  output_map_ = schedule_.phases.value > 1 ? map_of_phases() : map_of_tiles();
  find_what_repeats();
}

void ConvolvePlan::find_what_repeats() {
  knows_steps_ = split_k == 1 && !gather_.trims &&
                 schedule_.phases.value <= ConvolveArguments::kMaxKnownPhases;

  // A block then keeps to the same columns, and a stage to the same step.
  const int columns = schedule_.column_tiles.value * schedule_.groups.value;
  weights_stay_ = knows_steps_ && !original_.fusion.has(kState) && schedule_.phases.value == 1 &&
                  tiles_per_block > 1 && clusters_ % columns == 0 &&
                  buffering_.stages.value % steps_of(0) == 0;
  if (weights_stay_) loaded_bytes -= steps_after_first_lap() * layout_.b_bytes();
}

int ConvolvePlan::steps_of(int phase) const { return gather_.all_taps(phase).total() * blocks(); }

// Of all the clusters together.
double ConvolvePlan::steps_after_first_lap() const {
  const auto [each, spare] = FastDivisor(clusters_).divmod(schedule_.total);
  const auto later = [&](double tiles) {
    return std::max(0., tiles * steps_of(0) - buffering_.stages.value);
  };
  return spare * later(each + 1) + (clusters_ - spare) * later(each);
}

TensorMap ConvolvePlan::map_of_tiles() const {
  if (!layout_.has_halo())
    return output_map(problem_.result_elements() / problem_.result_channels(), 1, 1);
  const auto& [d, h, w] = gather_.axes;
  if (layout_.series) return output_map(h.result_size, w.result_size, 1, kRegionWidth);
  return output_map(w.result_size, h.result_size, d.result_size * problem_.batch, kRegionWidth);
}

// The phases share one traversal, so they must be of one size. An im2col map has no axis for a
// group or a part of a split sum, at whose edge it would stop.
TensorMap ConvolvePlan::map_of_phases() {
  const auto& [d, h, w] = gather_.axes;
  const int width = layout_.buffer_columns(size_of(written_dtype()));
  const int maps = schedule_.phases.value * (1 + original_.fusion.has(kResidual));
  const bool are_alike = std::ranges::all_of(gather_.axes, [](const Gather::Axis& axis) {
    return axis.result_size % axis.phases.value == 0;
  });
  const bool fits = are_alike && split_k == 1 && maps <= ConvolveArguments::kMaxOutputMaps &&
                    (problem_.groups == 1 || problem_.group_inputs() % width == 0) &&
                    problem_.result_bytes() / problem_.batch <= kMaxStrideBytes;
  route_ = fits ? Route::kByPhase : Route::kScattered;
  if (!fits) return {};
  return TensorMap::im2col_of_phase(
      written_dtype(), problem_.batch, {d.result_size, h.result_size, w.result_size},
      {d.phases.value, h.phases.value, w.phases.value}, problem_.input_channels, width, kWarpRows);
}

// One for each phase, or none. Returns how many.
int ConvolvePlan::encode_output_maps(const Driver& driver, const void* tensor,
                                     CUtensorMap* maps) const {
  if (!tensor || route_ == Route::kScattered) return 0;
  const int64_t pixel_bytes = problem_.result_channels() * size_of(written_dtype());
  for (int phase = 0; phase < schedule_.phases.value; ++phase) {
    const int64_t first = gather_.result_pixel(phase, {}) * pixel_bytes;
    output_map_.encode_result(maps[phase], driver, static_cast<const char*>(tensor) + first);
  }
  return schedule_.phases.value;
}

const void* ConvolvePlan::prepare_weights(const Stream& stream, const Buffers& buffers) const {
  const TransposeArguments arguments{.source = static_cast<const float*>(buffers.rhs),
                                     .destination = static_cast<float*>(own_workspace(buffers)),
                                     .taps = int(problem_.taps()),
                                     .inputs = int(problem_.group_inputs()),
                                     .groups = int(problem_.groups),
                                     .outputs = int(problem_.group_outputs()),
                                     .of_bytes = is_quantised(problem_.rhs_dtype)};
  const Grid grid{.blocks = arguments.blocks(),
                  .threads = TransposeArguments::kThreads,
                  .shared_bytes = sizeof(TransposeArguments::Square)};
  if (layout_.limbs > 1) {
    stream.launch(*kernels[1], grid,
                  WeightLimbsArguments{arguments, int(problem_.w_elements()), transposes()});
  } else {
    stream.launch(*kernels[1], grid, arguments);
  }
  return arguments.destination;
}

void ConvolvePlan::describe_product(ConvolveArguments& a, const Driver& driver,
                                    const Buffers& buffers, const void* weights) const {
  const int last_block = depth_ - (blocks() - 1) * block_channels();
  a = {.input = {.rank = im2col_rank(), .group_channels = int(depth_)},
       .output = output(buffers),
       .schedule = schedule_,
       .buffering = buffering_,
       .knows_steps = knows_steps_,
       .weights_stay = weights_stay_,
       .dtype = problem_.lhs_dtype,
       .weights_k_contiguous = k_contiguous(),
       .channel_blocks = FastDivisor(blocks()),
       .block_channels = block_channels(),
       .line_tap_step =
           layout_.limbs > 1 ? int(problem_.taps()) : gather_.axes[1].tap_step / layout_.k_taps,
       .last_k_blocks = ceil_div(last_block, k_block_channels()),
       .wave = FastDivisor(clusters_),
       .gather = gather_};
  for (int phase = 0; knows_steps_ && phase < schedule_.phases.value; ++phase) {
    a.steps_of_phase[phase] = steps_of(phase);
  }
  input_.encode_operand(a.input.map, driver, buffers.lhs, layout_.limbs);
  weights_.encode_operand(a.weights, driver, weights, layout_.limbs);
}

void ConvolvePlan::launch_kernel(const Stream& stream, const Buffers& buffers) const {
  const Driver& driver = stream.context.driver;
  ConvolveArguments a;
  describe_product(a, driver, buffers,
                   prepares_weights() ? prepare_weights(stream, buffers) : buffers.rhs);
  a.residual_maps = encode_output_maps(driver, a.output.epilogue.result, a.output_maps);
  encode_output_maps(driver, a.output.epilogue.residual, a.output_maps + a.residual_maps);
  stream.launch(*kernels[0], grid(/*starts_early=*/prepares_weights()), a);
}

}  // namespace hopper

Plans plan_hopper(const Request& request, const Kernel& kernel) {
  return hopper::ConvolvePlan::offer(request, kernel, {});
}

Plans plan_hopper_tf32x3(const Request& request, const Kernel& kernel) {
  return hopper::ConvolvePlan::offer(request, kernel, hopper::kTf32x3);
}

Plans plan_hopper_halo(const Request& request, const Kernel& kernel) {
  return hopper::ConvolvePlan::offer(request, kernel, hopper::kImageHalo);
}

Plans plan_hopper_swapped(const Request& request, const Kernel& kernel) {
  // Wider layers have wider tiles, which read as little shared memory and less of the input.
  const int64_t columns = request.problem.result_channels() / request.problem.groups;
  require(columns <= kernel.scheme.stage.n || !request.scheme.empty(), "is offered for up to ",
          kernel.scheme.stage.n, " channels of the result in a group, not ", columns);
  return hopper::ConvolvePlan::offer(request, kernel, hopper::kSwappedImageHalo);
}

Plans plan_hopper_series(const Request& request, const Kernel& kernel) {
  return hopper::ConvolvePlan::offer(request, kernel, hopper::kSeriesHalo);
}

}  // namespace jaxconv::cuda
