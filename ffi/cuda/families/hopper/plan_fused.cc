// Plans for forward and backward-data with more steps (fused.cuh).
#include "core/error.h"
#include "cuda/families/hopper/gather.h"
#include "cuda/families/hopper/plan_convolve.h"
#include "cuda/families/hopper/steps.h"
#include "cuda/planning/merge.h"

namespace jaxconv::cuda {
namespace hopper {
namespace {

class FusedPlan : public ConvolvePlan {
 public:
  static Plans offer(Request request, const Kernel& kernel, const Variant& variant) {
    require(request.split_k <= 1, "splits no sum");
    request.split_k = 1;
    return with_splits(request, FusedPlan(request, kernel, variant));
  }

 private:
  FusedPlan(const Request& request, const Kernel& kernel, const Variant& variant)
      : ConvolvePlan(request, kernel, variant), image_tiles_(work_.tiles) {
    const Fusion& fusion = original_.fusion;
    require(!fusion.has(kNormStep) || schedule_.column_tiles.value == 1, "fuses a norm over up to ",
            layout_.scheme.stage.n, " channels, not ", problem_.result_channels());
    require(!(fusion.has(kKeptInput) || fusion.has(kKeptCotangent) || fusion.has(kBiasGradient)) ||
                loads_own_positions(),
            "keeps or sums only a source of which each pixel is some row's own");
    if (std::ranges::count(fusion.per_image, true)) count_tiles_of_image();
    if (fusion.has(kState)) add_state();
    if (fusion.has(tallied())) keep_to_columns();
    if (fusion.has(second())) describe_second();
    work_.reworking = reworking_cycles(fusion, layout_);
    work_.finishing = finishing_cycles(fusion, layout_, layout_.registers().consumer_runs);
  }

  bool is_value() const { return layout_.fuses == Fuses::kValue; }
  Fused tallied() const { return is_value() ? kMean : kScaleGradient; }
  Fused second() const { return is_value() ? kInputResidual : kSaved; }

  // Whether some tap of the first phase reads each position's own pixel, and so the whole source.
  bool loads_own_positions() const {
    for (int i = 0; i < kMaxRank; ++i) {
      const Gather::Axis& axis = gather_.axes[i];
      const int distance = -(gather_.traversal.lower[i] + axis.taps[0].offset);
      const auto [tap, rest] = axis.spacing.divmod(std::max(distance, 0));
      const bool is_in_halo = layout_.has_halo() && i == 1;
      const bool skips = problem_.operation == Operation::kForward && problem_.axes[i].stride > 1;
      if (distance < 0 || tap >= axis.taps[0].count || (rest && !is_in_halo) || skips ||
          ceil_div(axis.result_size, axis.phases.value) < axis.source_size) {
        return false;
      }
    }
    return true;
  }

  void count_tiles_of_image() {
    int64_t rows = problem_.batch;
    for (const FastDivisor& positions : gather_.traversal.positions) rows *= positions.value;
    const int size = layout_.positions_per_tile() * layout_.scheme.cluster;
    image_tiles_ = work_.tiles / schedule_.row_tiles.value * pieces_of_image(original_, rows, size);
  }

  // The same walk, over a tensor that ends where the source begins.
  void add_state() {
    const int axis = kMaxRank - problem_.rank, frames = original_.state_frames();
    state_gather_ = gather_;
    state_gather_.trims = true;
    state_gather_.traversal.lower[axis] += frames;
    state_gather_.axes[axis].source_size = frames;
    if (!layout_.has_halo())
      check_im2col_reach(problem_.rank, state_gather_.traversal.lower[axis], 0);
    state_ =
        map_of(state_gather_, layout_, problem_, depth_, block_channels(), layout_.scheme.stage.m);
    work_.steps += mean_taps(state_gather_) * blocks();
  }

  // A warp can then add up all its tiles of an image by itself.
  void keep_to_columns() {
    const int columns = schedule_.column_tiles.value;
    if (clusters_ >= columns && work_.tiles > clusters_) clusters_ -= clusters_ % columns;
  }

  // With several taps, im2col finds most rows in L2 anyway.
  void describe_second() {
    const int rows = layout_.scheme.stage.m;
    if (layout_.has_halo()) {
      second_ = map_of(gather_, layout_, problem_, depth_, block_channels(), rows);
    } else if (is_matrix_product(problem_)) {
      second_ = TensorMap::tiled(problem_.lhs_dtype, {depth_, 1, 1, 1, problem_.batch},
                                 {block_channels(), 1, 1, 1, rows});
    }
  }

  void complete(const Request& request) override {
    find_what_repeats();
    const int cluster = layout_.scheme.cluster, columns = schedule_.column_tiles.value;
    const int tiles = original_.fusion.per_image[tallied()] ? image_tiles_ : schedule_.total;
    const int period =
        clusters_ % columns ? tiles : std::min(tiles, clusters_ * (1 + layout_.ping_pong()));
    tally_ = {.image_tiles = FastDivisor(tiles), .period = FastDivisor(period)};
    of_result_ = Merging(*this, request, tallied(),
                         int64_t{period} / columns * cluster * layout_.warps_of_tile());
    of_source_ = Merging(*this, request, kBiasGradient, grid().blocks * kWarpgroupWarps);
  }

  void launch_kernel(const Stream& stream, const Buffers& buffers) const override {
    const Driver& driver = stream.context.driver;
    require_aligned_channels(buffers);
    FusedArguments a{};
    describe_product(a, driver, buffers, buffers.rhs);
    a.image_tiles = FastDivisor(image_tiles_);
    a.rework = rework_of(original_, gather_, depth_);
    place_tensors(a.rework, original_, buffers);
    a.rework.sums = of_source_.partials(buffers);
    a.norm = norm_of(original_, buffers);
    a.gate = gate_of(original_, buffers);
    a.tally = tally_;
    a.tally.partials = of_result_.partials(buffers);
    if ((a.prefetches_second = second_.has_value())) {
      second_->encode_operand(a.second, driver, a.rework.second);
    }
    if ((a.has_state = state_.has_value())) {
      a.state.rank = a.input.rank;
      a.state_gather = state_gather_;
      state_->encode_operand(a.state.map, driver, buffers.fused[kState]);
    }
    stream.launch(*kernels[0], grid(), a);
    of_result_.launch(stream, buffers);
    of_source_.launch(stream, buffers);
  }

  int image_tiles_;
  Gather state_gather_;
  std::optional<TensorMap> state_, second_;
  Tally tally_;
  Merging of_result_, of_source_;
};

}  // namespace
}  // namespace hopper

Plans plan_hopper_fused(const Request& request, const Kernel& kernel) {
  return hopper::FusedPlan::offer(request, kernel, hopper::kFusedValue);
}

Plans plan_hopper_fused_halo(const Request& request, const Kernel& kernel) {
  return hopper::FusedPlan::offer(request, kernel, hopper::kFusedValueHalo);
}

Plans plan_hopper_gated(const Request& request, const Kernel& kernel) {
  return hopper::FusedPlan::offer(request, kernel, hopper::kGated);
}

Plans plan_hopper_gated_halo(const Request& request, const Kernel& kernel) {
  return hopper::FusedPlan::offer(request, kernel, hopper::kGatedHalo);
}

}  // namespace jaxconv::cuda
