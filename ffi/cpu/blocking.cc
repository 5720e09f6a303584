// Block sizes for forward and backward-data.
#include "cpu/blocking.h"

#include <cmath>

#include "cpu/costs.h"
#include "cpu/search.h"

namespace jaxconv::cpu {
namespace {

// Fewer than eight sums cannot keep the multipliers busy, and more than a row needs are wasted.
double stencil_cycles(int width) { return std::max(width + 0.5, 8.5) * kMultiplyAdd; }

int stencil_width(int64_t vectors) {
  const auto cycles = [=](int width) { return ceil_div(vectors, width) * stencil_cycles(width); };
  int best = 1;
  for (int width = 2; width <= kMaxStencilWidth; ++width) {
    if (cycles(width) < cycles(best)) best = width;
  }
  return best;
}

// A task that writes part of each pixel jumps through memory, and the next layer will fetch that
// part from another core.
double part_of_pixel_cycles(const Block& block, const Block& whole, int64_t vectors) {
  return block.outputs < whole.outputs ? vectors * 2 * kCopy + kNewRow : 0;
}

}  // namespace

double block_direct(Plan& plan, const Machine& machine, int64_t threads) {
  const Channels channels(plan.problem);
  const Axes axes = largest_live_phase(plan.problem);
  const int lanes = plan.isa.variant->lanes;
  const int panel = lanes * plan.isa.variant->panel_vectors;
  const bool dot = plan.kernel.lanes == Lanes::kSum;
  // The lane that a term of a dot product falls in depends on which pixels share its tile.
  // And the order of a sum over pixels depends on the boxes.
  if (dot || plan.takes_boxes()) threads = machine.cores;
  const int64_t pixels = most_pixels(plan.problem);
  const bool staged = plan.operands.lhs.is_staged(), has_norm = plan.problem.fusion.has(kNormStep);
  const int64_t l2_floats = machine.l2_bytes / sizeof(float);
  const int64_t taps = volume(sizes(axes, &Axis::kernel));
  const int64_t inputs = channels.inputs / plan.terms_per_lane();

  // The rows of a tile take about half of the first cache. One tap's channels may take more, since
  // they prefetch better whole.
  int64_t max_depth = machine.l1_bytes / 2 / (kTileRows * sizeof(float));
  if (plan.by_amx()) max_depth = most_stacked(machine) * (plan.pairs_in_copy ? 2 : 1);
  // With a norm, the weights of all the outputs must fit their share of the second cache.
  if (has_norm) max_depth = std::min(max_depth, l2_floats / 3 / round_up(channels.outputs, lanes));
  Block whole{
      .images = plan.pixels().images, .pixels = plan.pixels().pixels, .outputs = channels.outputs};
  if (plan.by_amx()) {
    whole.inputs = even_block(inputs, staged ? max_depth / taps : max_depth, kStackTerms);
    whole.taps[2] = even_block(taps, max_depth / whole.inputs);
  } else if (staged) {
    // A chunk takes all the taps of fewer channels, so that each pixel is staged once.
    whole.inputs = even_block(inputs, 3 * max_depth / 2 / taps + lanes / 2, 16);
    whole.taps[2] = even_block(taps, 2 * max_depth / whole.inputs);
  } else if (plan.operands.lhs.by_tile && channels.inputs > channels.outputs) {
    // Each block of outputs takes the steps again, so shorter chunks make room for more outputs.
    const int64_t room = l2_floats / 2 / round_up(channels.outputs, 4 * kMostLanes);
    whole.inputs =
        even_block(inputs, std::clamp(room, 3 * max_depth / 8, 3 * max_depth / 2 + lanes), lanes);
  } else {
    whole.inputs = even_block(inputs, 3 * max_depth / 2 + lanes, lanes);
    whole.taps[2] = even_block(taps, max_depth / whole.inputs);
  }
  const double depth = ceil_div(whole.taps[2] * whole.inputs, plan.pairs_in_copy ? 2 : 1);
  const double chunks = ceil_div(taps, whole.taps[2]) * ceil_div(inputs, whole.inputs);
  const bool adjacent = (channels.groups == 1 || staged) && axes[2].dilation == 1;
  const bool is_widened = plan.problem.lhs_dtype != Dtype::kFloat32 && !plan.pairs;
  const double steps = ceil_div(whole.taps[2], adjacent ? axes[2].kernel : 1);
  const double copies = count_phases(plan.problem) * channels.groups;
  const double mean = mean_phase(plan.problem);

  const auto estimate = [&](const Block& block) -> Estimate {
    const int64_t vectors = ceil_div(block.outputs, lanes), rows = count_pixels(block);
    // Part of a panel has fewer multiply-adds for each load.
    const bool is_cut_short =
        !dot && block.outputs < channels.outputs && block.outputs % panel != 0;
    const double each = multiply_add_cycles(plan.kernel.lanes, dot ? block.outputs : vectors) *
                        (is_cut_short ? 1.2 : 1);
    const double multiply =
        dot ? block.outputs * (steps * (std::ceil(depth / steps / lanes) * each + 0.5) + 4)
        : plan.by_amx() ? vectors * stack_cycles(depth) + stacking_cycles(depth, steps)
                        : vectors * (depth * each + steps * 0.3 + 2);
    // A narrow group takes a few lines from each pixel, which are seldom in the first cache.
    const double read = depth / lanes * (is_widened ? kCopy : 1) +
                        (channels.groups > 1 ? steps : 1) * kNewRow + kNewTile / kTileRows;
    const double packed = depth * (dot ? block.outputs : vectors * lanes);
    // A thread packs again only when it moves to other weights.
    const double repeats = chunks * copies > 1 || block.outputs < channels.outputs
                               ? 1
                               : std::min(1.0, double(machine.cores) * rows / pixels);
    const double pack = repeats * (packed / lanes * kStream + depth * kNewRow) + kNewBlock;
    const Staging staging(plan, plan.operands.lhs, axes, block,
                          whole.inputs * plan.terms_per_lane());
    const double waiting = chunks > 1 ? vectors * lanes : 0;
    const double floats = std::max({rows * waiting, rows * double(kListedPixel), staging.floats,
                                    2 * image_sums_floats(plan, block)});
    return {copies * count_boxes(whole, block) * ceil_div(channels.outputs, block.outputs),
            chunks * (round_up(rows, plan.by_amx() ? kStackRows : kTileRows) * (multiply + read) +
                      pack + box_row_cycles(plan, block)) +
                2 * kNewBlock + rows * part_of_pixel_cycles(block, whole, vectors) +
                ceil_div(inputs, whole.inputs) * staging.cycles,
            plan.takes_boxes() ? floats / l2_floats : 0, mean};
  };

  // The weights take up to half of the second cache. The sums that wait for the next chunk pass
  // through it, but need not stay there.
  Block granule = whole, fitting = whole;
  // Tiles go on from one row of a box to the next.
  granule.images = 1,
  granule.pixels = {1, 1, volume(whole.pixels) > whole.pixels[2] ? 1 : kTileRows};
  granule.outputs = dot ? kDotColumns : panel;
  if (has_norm) granule.outputs = channels.outputs;
  fitting.outputs = even_block(channels.outputs, l2_floats / 2 / depth, granule.outputs);
  const int64_t waiting = chunks > 1 ? round_up(fitting.outputs, lanes) : 0;
  if (!plan.takes_boxes()) {
    fitting.pixels[2] = even_block(pixels, l2_floats / std::max(waiting, kListedPixel), kTileRows);
  }

  // Tasks that share a panel each pack it, so with few panels for the threads, halves may be
  // better.
  if (!dot && !has_norm && 2 * copies * ceil_div(channels.outputs, granule.outputs) < threads) {
    granule.outputs = 2 * lanes;
  }

  Search search(whole, granule, fitting);
  const double cycles = search.fit_and_spread(estimate, machine, threads);
  plan.block = search.block();
  return cycles;
}

// With few pixels, the weights' way from memory matters as much as the arithmetic. Wide chunks read
// it in long stretches, and shallow ones leave little to wait for before the first.
double block_unpacked(Plan& plan, const Machine& machine) {
  const Channels channels(plan.problem);
  const Axes axes = largest_live_phase(plan.problem);
  const int lanes = plan.isa.variant->lanes;
  const int64_t l2_floats = machine.l2_bytes / sizeof(float);
  const double taps = volume(sizes(axes, &Axis::kernel));
  const bool stays = plan.stays_cached(plan.problem.rhs_bytes());

  // Rows that lie far apart fall into few sets of a cache, so a chunk counts with its gaps.
  const int64_t depth = std::clamp<int64_t>(l2_floats / 4 / channels.input_step, 64, 256);
  const Block whole{.images = plan.pixels().images,
                    .pixels = plan.pixels().pixels,
                    .inputs = even_block(channels.inputs, depth, 16),
                    .outputs = channels.outputs};
  const double loads = ceil_div(channels.inputs, whole.inputs), chunks = loads * taps;

  const auto estimate = [&](const Block& block) -> Estimate {
    const int64_t vectors = ceil_div(block.outputs, lanes), rows = count_pixels(block);
    const double boxes = count_boxes(whole, block);
    const double tasks = channels.groups * boxes * ceil_div(whole.outputs, block.outputs);
    const double multiply =
        round_up(rows, kRowsAtOnce) *
        (vectors * (whole.inputs * multiply_add_cycles(Lanes::kOutputs, vectors) + 2) +
         whole.inputs / lanes + 2 * kNewRow);
    const double fetch = fetch_cycles(whole.inputs, block.outputs);
    const double fetches = stays ? std::min(1.0, machine.cores / boxes) : 1;
    const double chunk = multiply + fetches * (std::max(fetch - multiply, 0.0) + fetch / 8);
    const double first = fetch * std::min(1.0, machine.cores / tasks);
    const Staging staging(plan, plan.operands.lhs, axes, block, whole.inputs);
    const double floats = std::max<double>({2.0 * rows * (chunks > 1 ? block.outputs : 0),
                                            rows * double(kListedPixel), staging.floats,
                                            2 * image_sums_floats(plan, block)});
    return {tasks,
            chunks * (chunk + kNewBlock / 2 + box_row_cycles(plan, block)) +
                loads * staging.cycles + first +
                rows * part_of_pixel_cycles(block, whole, vectors) + 2 * kNewBlock,
            floats / l2_floats};
  };

  Block granule = whole;
  granule.images = 1;
  granule.pixels = {1, 1, volume(whole.pixels) > whole.pixels[2] ? 1 : kTileRows};
  granule.outputs = output_granule(plan, machine);
  Search search(whole, granule);
  const double cycles = search.fit_and_spread(estimate, machine, machine.cores);
  plan.block = search.block();
  return cycles;
}

// A row of weights is one output's terms. Long chunks add up the lanes less often.
double block_unpacked_dot(Plan& plan, const Machine& machine) {
  const Channels channels(plan.problem);
  const Axes axes = largest_live_phase(plan.problem);
  const int lanes = plan.isa.variant->lanes;
  const int64_t taps = volume(sizes(axes, &Axis::kernel));
  // A staged patch holds a chunk's inputs for all the taps.
  const int64_t depth =
      machine.l1_bytes / (kTileRows * sizeof(float)) / (plan.operands.lhs.is_staged() ? taps : 1);
  const Block whole{.images = plan.pixels().images,
                    .pixels = plan.pixels().pixels,
                    .inputs = even_block(channels.inputs, depth, 16),
                    .outputs = channels.outputs};
  const double chunks = ceil_div(channels.inputs, whole.inputs) * taps;
  const double copies = count_phases(plan.problem) * channels.groups;
  const double mean = mean_phase(plan.problem);
  const int64_t pixels = count_pixels(whole);
  const double rows = pixels <= kRowsAtOnce ? kRowsAtOnce : round_up(pixels, kTileRows);

  const auto estimate = [&](const Block& block) -> Estimate {
    const double multiply = rows * block.outputs * (whole.inputs / lanes * kMultiplyAdd + 4);
    const double fetch = fetch_cycles(block.outputs, whole.inputs);
    return {copies * ceil_div(whole.outputs, block.outputs),
            chunks * (std::max(multiply, fetch) + kNewBlock / 2) + 2 * kNewBlock,
            2 * rows * block.outputs * sizeof(float) / machine.l2_bytes, mean};
  };

  Block granule = whole;
  if (!plan.problem.fusion.has(kNormStep)) granule.outputs = kMostLanes;
  Search search(whole, granule);
  const double cycles = search.fit_and_spread(estimate, machine, machine.cores);
  plan.block = search.block();
  return cycles;
}

double block_lanewise(Plan& plan, const Machine& machine) {
  const LanewiseCosts costs(plan);
  const double taps = volume(sizes(largest_phase(plan.problem), &Axis::kernel));
  const double phases = count_phases(plan.problem);

  const auto estimate = [&](const Block& block) -> Estimate {
    const double vectors = costs.vectors(block), blocks = count_boxes(costs.whole, block);
    // A cut makes more runs of pixels with the same valid taps, and each ends in a ragged tile.
    const double pixels = count_pixels(block) + (blocks > 1 ? 2 * kTileRows : 0);
    const double multiply = costs.width * taps * costs.multiply_add + costs.turning;
    // A thread packs again only when it moves to other channels.
    const double pack = std::min(1.0, machine.cores / blocks) * costs.copy_cycles(block);
    return {blocks * ceil_div(costs.whole.outputs, block.outputs),
            phases * (pixels * (vectors * (multiply + kCopy) + costs.row_cycles(block)) +
                      kNewBlock + costs.staging(block).cycles) +
                pack,
            costs.cache_share(block, machine)};
  };
  Search search(costs.whole, costs.granule);
  const double cycles = search.fit_and_spread(estimate, machine, machine.cores);
  plan.block = search.block();
  return cycles;
}

double block_stencil(Plan& plan, const Machine& machine) {
  const Channels channels(plan.problem);
  const Axes axes = largest_live_phase(plan.problem);
  const int lanes = plan.isa.variant->lanes;
  const bool by_pixel = plan.kernel.lanes == Lanes::kPixels;
  const int64_t pixel_lanes = by_pixel ? lanes : 1, channel_lanes = by_pixel ? 1 : lanes;

  plan.stencil_width = stencil_width(ceil_div(axes[2].output, pixel_lanes));
  Block whole{.pixels = sizes(axes, &Axis::output),
              .taps = sizes(axes, &Axis::kernel),
              .inputs = channels.inputs,
              .outputs = channels.all_outputs()};
  // Whole cache lines of channels.
  Block granule{.inputs = channels.inputs, .outputs = by_pixel ? 1 : 16};
  if (plan.problem.fusion.has(kNormStep)) granule.outputs = whole.outputs;
  granule.pixels[2] = plan.stencil_width * pixel_lanes;
  whole.pixels[2] = round_up(whole.pixels[2], granule.pixels[2]);
  // Taps of a row share their loads only if they lie a vector apart, and few loads are aligned.
  const double loads = by_pixel && axes[2].kernel < 2 * lanes ? 2 : 1;
  const double each = loads * stencil_cycles(plan.stencil_width) / plan.stencil_width;
  const int64_t step = axes[2].stride * plan.operands.lhs.channels;
  const bool scatters = make_phase(plan.problem, 0).result.step[2] > 1;
  // In backward-data, the weights of a group's lanes lie in different rows of w.
  const bool gathers = plan.problem.operation == Operation::kBackwardData && !by_pixel &&
                       channels.inputs * channels.outputs > 1;
  const double mean = mean_phase(plan.problem);
  const double picking = gathers ? 2 * lanes : 2;

  const auto estimate = [&](const Block& block) -> Estimate {
    const double slots = halo_slots(axes, block), pixels = volume(block.pixels);
    const double units = ceil_div(block.outputs, channel_lanes);
    const double terms = volume(block.taps) * channels.inputs;
    const double groups = std::min(channels.groups, ceil_div(block.outputs, channels.outputs) + 1);
    const double planes = (by_pixel ? groups : units) * channels.inputs;
    const double copy = by_pixel ? plane_cycles(step, planes, lanes)
                                 : planes * spread_cycles(channels, lanes) + kNewRow;
    const double rows = pixels / block.pixels[2];
    const double multiply = units * (pixels / pixel_lanes * (terms * each + 1) + rows * kNewRow);
    // Threads that write different channels of a narrow pixel take its line from each other.
    const double scatter = block.outputs < std::min<int64_t>(whole.outputs, 16) ? 10 : 5;
    const double write = by_pixel
                             ? units * (pixels * (scatters ? scatter : 0.3) + rows * 4 * kNewRow)
                             : pixels * (units * kCopy + kNewRow);
    // A thread packs again only when it moves to other weights.
    const double tap_blocks = count_blocks(whole.taps, block.taps);
    const double boxes = plan.problem.batch * count_blocks(whole.pixels, block.pixels);
    const double repeats = tap_blocks > 1 ? 1 : std::min(1.0, machine.cores / boxes);
    const double pack = units * (terms * (kCopy + picking) +
                                 (by_pixel ? 1 : 1 + channels.inputs) * lanes * kNewRow);
    const Staging staging(plan, plan.operands.lhs, with_taps(axes, block.taps), block,
                          groups * channels.inputs);
    const double floats = (planes * slots + units * pixels) * channel_lanes +
                          units * terms * lanes + (by_pixel ? 0 : 2 * slots) + staging.floats;
    return {count_phases(plan.problem) * boxes * ceil_div(whole.outputs, block.outputs),
            tap_blocks * (slots * copy + repeats * pack + multiply + kNewBlock + staging.cycles) +
                write,
            floats * sizeof(float) / machine.l2_bytes, mean};
  };

  Search search(whole, granule);
  // The order of the taps follows from the halo, and so from the block.
  const double cycles = search.fit_and_spread(estimate, machine, machine.cores);
  plan.block = search.block();
  return cycles;
}

}  // namespace jaxconv::cpu
