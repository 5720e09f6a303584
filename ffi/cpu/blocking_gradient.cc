// Block sizes, and splits, for backward-weight.
#include <cmath>

#include "cpu/blocking.h"
#include "cpu/costs.h"
#include "cpu/search.h"

namespace jaxconv::cpu {

double block_lanewise_gradient(Plan& plan, const Machine& machine) {
  const LanewiseCosts costs(plan);
  const int64_t pixels = most_pixels(plan.problem);
  const double rows = round_up(plan.problem.taps(), kGradientTaps);
  const auto pixel_blocks = [&](const Block& block) -> int64_t {
    return count_boxes(costs.whole, block);
  };

  const auto estimate = [&](const Block& block) -> Estimate {
    const double multiply = costs.width * rows * costs.multiply_add * 1.2;
    return {double(ceil_div(costs.whole.outputs, block.outputs)),
            pixels * (costs.vectors(block) * (multiply + kCopy) + costs.row_cycles(block)) +
                pixel_blocks(block) * (kNewBlock + costs.staging(block).cycles) +
                costs.copy_cycles(block),
            costs.cache_share(block, machine)};
  };
  Search search(costs.whole, costs.granule);
  return fit_and_split(plan, machine, search, estimate, pixel_blocks);
}

double block_weight_gradient(Plan& plan, const Machine& machine) {
  const Problem& problem = plan.problem;
  const Channels channels(problem);
  const int lanes = plan.isa.variant->lanes;
  const bool dot = plan.kernel.lanes == Lanes::kSum, by_group = plan.by_group();
  const int panel = lanes * plan.isa.variant->panel_vectors;
  const int64_t x_step = problem.axes[2].stride * problem.input_channels;
  const Block whole{.images = plan.pixels().images,
                    .pixels = plan.pixels().pixels,
                    .taps = sizes(problem.axes, &Axis::kernel),
                    .inputs = channels.inputs,
                    .outputs = by_group ? channels.outputs : channels.all_outputs()};
  const auto pixel_blocks = [&](const Block& block) {
    return ceil_div(whole.images, block.images) * count_blocks(whole.pixels, block.pixels);
  };

  const auto estimate = [&](const Block& block) -> Estimate {
    const double slots = halo_slots(problem.axes, block);
    const double pixels = block.images * volume(block.pixels);
    const double steps = block.pixels[0] * block.pixels[1];
    const double rows =
        round_up(volume(block.taps) * block.inputs, plan.by_amx() ? kStackRows : kTileRows);
    const int64_t vectors = ceil_div(block.outputs, lanes);
    const double each = multiply_add_cycles(plan.kernel.lanes, dot ? block.outputs : vectors);
    const double multiply =
        dot ? block.outputs * (steps * (std::ceil(pixels / steps / lanes) * each + 0.5) + 4)
        : plan.by_amx() ? vectors * (stack_cycles(pixels) + 3) + stacking_cycles(pixels, steps)
                        : vectors * (pixels * each + steps * (by_group ? 0.3 : 1) + 4);
    const double copy_x = plan.x_in_streaks(block) ? plane_cycles(x_step, block.inputs, lanes)
                          : by_group
                              ? ceil_div(block.inputs, lanes) * kTranspose + kNewRow
                              : vectors * block.inputs * spread_cycles(channels, lanes) + kNewRow;
    const double copy_dy = plan.dy_in_streaks(block)
                               ? plane_cycles(problem.output_channels, block.outputs, lanes)
                               : vectors * (dot ? kTranspose : kCopy) + kNewRow;
    const int64_t x_channels =
        by_group ? block.inputs : (ceil_div(block.outputs, channels.outputs) + 1) * channels.inputs;
    const Staging x(plan, plan.operands.lhs, with_taps(problem.axes, block.taps), block,
                    x_channels);
    const Staging dy(plan, plan.operands.rhs, pointwise({problem.axes}).axes, block, block.outputs);
    const double pixel_block = rows * multiply + slots * copy_x + pixels * copy_dy + kNewBlock +
                               plan.terms_per_lane() * (x.cycles + dy.cycles);

    // A narrow panel leaves gaps, which leave as many sets of the cache unused.
    const double columns = dot ? block.outputs : round_up(block.outputs, by_group ? panel : lanes);
    const double operands = slots * (block.inputs * (by_group ? 1 : columns) + 2) +
                            pixels * (columns + 2) + plan.terms_per_lane() * (x.floats + dy.floats);
    // The sums pass through the cache, but need not stay in it.
    const double share = (operands + rows * (vectors * lanes + 8) / 4) / machine.l2_bytes;
    return {double(by_group ? channels.groups : 1) * count_blocks(whole.taps, block.taps) *
                ceil_div(whole.inputs, block.inputs) * ceil_div(whole.outputs, block.outputs),
            pixel_blocks(block) * pixel_block + rows * (vectors * kCopy + kNewRow),
            std::max(share * sizeof(float), plan.by_amx() ? pixels / most_stacked(machine) : 0)};
  };

  const Block granule{.inputs = by_group ? lanes : 1,
                      .outputs = dot        ? kDotColumns
                                 : by_group ? panel
                                            : 16};
  // Each image has segments of its own, and only a single one has streaks.
  Block start = whole;
  start.images = 1;
  const bool gains_streaks = volume(whole.pixels) >= kNewBlock / 2 &&
                             (plan.x_in_streaks(start) || plan.dy_in_streaks(start));
  if (!problem.fusion.has(kSegments) && !gains_streaks) start = whole;
  Search search(whole, granule, start);
  return fit_and_split(plan, machine, search, estimate, pixel_blocks);
}

}  // namespace jaxconv::cpu
