// The costs here are rough counts of cycles on a core that issues two multiply-adds in each. They
// only have to rank the choices.
#include "cpu/blocking.h"

#include <cmath>

#include "cpu/halo.h"
#include "cpu/patch.h"
#include "cpu/search.h"
#include "cpu/tile.h"

namespace jaxconv::cpu {
namespace {

constexpr double kMultiplyAdd = 0.5;  // For each vector.
constexpr double kCopy = 3;           // For each vector, from outside the core's caches.
constexpr double kTranspose = 6;      // Likewise.
constexpr double kNewRow = 12;        // For a copy to start somewhere else in memory.
constexpr double kNewBlock = 600;     // To work out a block's geometry.

// Pixels at the edge of an image are done apart from their neighbours, which should still be in
// the cache by then. Charging each pixel of a block this many floats sees to that.
constexpr int64_t kListedPixel = 128;

double halo_slots(const Axes& axes, const Block& block) {
  double slots = block.images;
  for (int i = 0; i < kMaxRank; ++i) {
    slots *= HaloAxis(axes[i], block.pixels[i], block.taps[i]).size();
  }
  return slots;
}

double count_pixels(const Block& block) { return double(block.images) * volume(block.pixels); }

double count_boxes(const Block& whole, const Block& block) {
  return double(ceil_div(whole.images, block.images)) * count_blocks(whole.pixels, block.pixels);
}

// What staging adds to a block. Both are zero for an operand that is read in place.
struct Staging {
  double cycles = 0, floats = 0;

  Staging() = default;
  Staging(const Plan& plan, const Operand& operand, Axes axes, const Block& block,
          int64_t channels) {
    if (!operand.is_staged()) return;
    const double pixels = block.images * staged_pixels(axes, block.pixels);
    const double rows = block.images * staged_pixels(axes, {block.pixels[0], block.pixels[1], 1}) /
                        std::max<int64_t>(axes[2].kernel, 1);
    const double vectors = pixels * channels / plan.isa.variant->lanes;
    cycles = vectors * (operand.changes_in_patches() ? 4 : 2) * kCopy + rows * 4 * kNewRow +
             (channels < operand.channels ? pixels * kNewRow : 0);
    floats = pixels * channels * size_of(plan.problem.lhs_dtype) / sizeof(float) + rows * 16;
  }
};

Axes with_taps(Axes axes, const Point& taps) {
  for (int i = 0; i < kMaxRank; ++i) axes[i].kernel = taps[i];
  return axes;
}

// The rows of ChannelSums, where each image has its own.
double image_sums_floats(const Plan& plan, const Block& block) {
  const PerFusedTensor<bool>& per_image = plan.problem.fusion.per_image;
  return per_image[kMean] || per_image[kScaleGradient] ? 4.0 * block.images * (block.outputs + 32)
                                                       : 0;
}

// A box that is narrower than the image jumps through memory at the end of each row.
double box_row_cycles(const Plan& plan, const Block& block) {
  return plan.takes_boxes() ? count_pixels(block) / block.pixels[2] * 8 * kNewRow : 0;
}

// For each row of a tile and each vector of the packed operand.
double multiply_add_cycles(Lanes lanes, int64_t vectors) {
  // A lone column of six sums waits for its own results.
  return (lanes == Lanes::kChannels || vectors == 1 ? 1.4 : 1) * kMultiplyAdd;
}

// For one pixel of one plane, when the lanes hold channels of several groups.
double spread_cycles(const Channels& channels, int lanes) {
  const int64_t groups = std::min(channels.groups, ceil_div(lanes, channels.outputs));
  return (groups - 1) * channels.inputs < lanes ? kCopy : lanes;
}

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

// What the two lanewise macrokernels have in common.
struct LanewiseCosts {
  const Plan& plan;
  const int lanes;
  const int64_t width;  // Of a group.
  const Block whole, granule;
  const double multiply_add;
  const double turning;  // For each vector of the result.

  explicit LanewiseCosts(const Plan& plan)
      : plan(plan),
        lanes(plan.isa.variant->lanes),
        width(plan.problem.group_inputs()),
        whole{.images = plan.pixels().images,
              .pixels = plan.pixels().pixels,
              .taps = sizes(plan.problem.axes, &Axis::kernel),
              .inputs = width,
              .outputs = plan.problem.output_channels},
        granule{.pixels = {1, 1, kTileRows},
                .taps = whole.taps,
                .inputs = width,
                .outputs = plan.problem.fusion.has(kNormStep)
                               ? whole.outputs
                               : std::max(kDiagonalsAtOnce * lanes, 16)},
        // Each vector is loaded, and converted if it has 16-bit values, for one turn or for two.
        multiply_add(kMultiplyAdd + (plan.problem.lhs_dtype == Dtype::kFloat32 ? 0.5 : 1) /
                                        std::min<int64_t>(width, kDiagonalsAtOnce)),
        turning(width > 1 ? width : 0) {}

  double vectors(const Block& block) const { return ceil_div(block.outputs, lanes); }
  double weight_vectors(const Block& block) const {
    return vectors(block) * width * volume(whole.taps);
  }
  double copy_cycles(const Block& block) const {
    return weight_vectors(block) * (width > 1 ? 3 * lanes : kCopy);
  }
  // A task that takes part of each pixel jumps through memory.
  double row_cycles(const Block& block) const {
    return block.outputs < whole.outputs ? 8 * kNewRow : kNewRow;
  }
  Staging staging(const Block& block) const {
    const Phase largest{largest_phase(plan.problem)};
    Staging source(plan, plan.operands.lhs, largest.axes, block, block.outputs);
    // Margins alone are staged only for the pixels at the edge.
    if (!plan.operands.lhs.changes_in_patches()) source.cycles /= 16, source.floats /= 8;
    const Staging dy(plan, plan.operands.rhs, pointwise(largest).axes, block, block.outputs);
    source.cycles += dy.cycles + box_row_cycles(plan, block), source.floats += dy.floats;
    return source;
  }
  double cache_share(const Block& block, const Machine& machine) const {
    const double floats = 3 * weight_vectors(block) * lanes +
                          count_pixels(block) * (block.outputs / 4 + kListedPixel) +
                          3 * staging(block).floats + image_sums_floats(plan, block);
    return floats * sizeof(float) / machine.l2_bytes;
  }
};

// Blocks a weight gradient, and splits its sum if that gives more threads a task.
double fit_and_split(Plan& plan, const Machine& machine, Search& search, auto estimate,
                     auto pixel_blocks) {
  const Problem& problem = plan.problem;
  search.fit(estimate);
  const double cycles = estimate(search.block()).cycles();
  const int64_t threads = machine.threads_worth_waking(cycles, machine.cores);

  // Each split of the pixels makes more tasks, but writes a copy of dw that must be added up.
  constexpr int64_t kMaxWorkspaceBytes = 64 << 20;
  const auto best_split = [&](const Block& block) {
    const Estimate unsplit = estimate(block);
    const int64_t most = std::min<int64_t>(
        {pixel_blocks(block), 8 * threads, kMaxWorkspaceBytes / 4 / problem.w_elements()});
    std::pair<double, int64_t> best{unsplit.cycles_on(threads), 1};
    for (int64_t splits = 2; splits <= most; splits += ceil_div(splits, 8)) {
      const double part = double(ceil_div(pixel_blocks(block), splits)) / pixel_blocks(block);
      const Estimate split{unsplit.tasks * splits, unsplit.task_cycles * part};
      const double add_up = 4.0 * splits * problem.w_elements() / threads + machine.wake_cycles / 2;
      best = std::min(best, {split.cycles_on(threads) + add_up, splits});
    }
    return best;
  };
  search.spread([&](const Block& block) { return best_split(block).first; });
  plan.block = search.block();
  plan.splits = best_split(plan.block).second;
  return cycles;
}

}  // namespace

double block_direct(Plan& plan, const Machine& machine, int64_t threads) {
  const Channels channels(plan.problem);
  const Axes axes = largest_phase(plan.problem);
  const int lanes = plan.isa.variant->lanes;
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
  // With a norm, the weights of all the outputs must fit their share of the second cache.
  if (has_norm) max_depth = std::min(max_depth, l2_floats / 3 / round_up(channels.outputs, lanes));
  Block whole{
      .images = plan.pixels().images, .pixels = plan.pixels().pixels, .outputs = channels.outputs};
  if (staged) {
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
  const double depth = whole.taps[2] * whole.inputs;
  const double chunks = ceil_div(taps, whole.taps[2]) * ceil_div(inputs, whole.inputs);
  const bool adjacent = (channels.groups == 1 || staged) && axes[2].dilation == 1;
  const double steps = ceil_div(whole.taps[2], adjacent ? axes[2].kernel : 1);
  const double copies = count_phases(plan.problem) * channels.groups;

  const auto estimate = [&](const Block& block) -> Estimate {
    const int64_t vectors = ceil_div(block.outputs, lanes), rows = count_pixels(block);
    const double each = multiply_add_cycles(plan.kernel.lanes, dot ? block.outputs : vectors);
    const double multiply =
        dot ? block.outputs * (steps * (std::ceil(depth / steps / lanes) * each + 0.5) + 4)
            : vectors * (depth * each + steps * 0.3 + 2);
    // A narrow group takes a few lines from each pixel, which are seldom in the first cache.
    const double read = depth / lanes + (channels.groups > 1 ? steps : 1) * kNewRow;
    const double packed = depth * (dot ? block.outputs : vectors * lanes);
    // A thread packs again only when it moves to other weights.
    const double repeats = chunks * copies > 1 || block.outputs < channels.outputs
                               ? 1
                               : std::min(1.0, double(threads) * rows / pixels);
    const double pack = repeats * (packed / lanes * kTranspose + depth * kNewRow) + kNewBlock;
    const Staging staging(plan, plan.operands.lhs, axes, block,
                          whole.inputs * plan.terms_per_lane());
    const double waiting = chunks > 1 ? vectors * lanes : 0;
    const double floats = std::max({rows * waiting, rows * double(kListedPixel), staging.floats,
                                    2 * image_sums_floats(plan, block)});
    return {copies * count_boxes(whole, block) * ceil_div(channels.outputs, block.outputs),
            chunks * (round_up(rows, kTileRows) * (multiply + read) + pack +
                      box_row_cycles(plan, block)) +
                ceil_div(inputs, whole.inputs) * staging.cycles,
            plan.takes_boxes() ? floats / l2_floats : 0};
  };

  // The weights take up to half of the second cache. The sums that wait for the next chunk pass
  // through it, but need not stay there.
  Block granule = whole, fitting = whole;
  // Tiles go on from one row of a box to the next.
  granule.images = 1,
  granule.pixels = {1, 1, volume(whole.pixels) > whole.pixels[2] ? 1 : kTileRows};
  granule.outputs = dot ? kDotColumns : lanes * plan.isa.variant->panel_vectors;
  if (has_norm) granule.outputs = channels.outputs;
  fitting.outputs = even_block(channels.outputs, l2_floats / 2 / depth, granule.outputs);
  const int64_t waiting = chunks > 1 ? round_up(fitting.outputs, lanes) : 0;
  if (!plan.takes_boxes()) {
    fitting.pixels[2] = even_block(pixels, l2_floats / std::max(waiting, kListedPixel), kTileRows);
  }

  Search search(whole, granule, fitting);
  const double cycles = search.fit_and_spread(estimate, machine, threads);
  plan.block = search.block();
  return cycles;
}

double block_lanewise(Plan& plan, const Machine& machine) {
  const LanewiseCosts costs(plan);
  const double taps = volume(sizes(largest_phase(plan.problem), &Axis::kernel));
  const double phases = count_phases(plan.problem);

  const auto estimate = [&](const Block& block) -> Estimate {
    const double vectors = costs.vectors(block), pixels = count_pixels(block);
    const double blocks = count_boxes(costs.whole, block);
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

double block_stencil(Plan& plan, const Machine& machine) {
  const Channels channels(plan.problem);
  const Axes axes = largest_phase(plan.problem);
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
  const double copies = count_phases(plan.problem) * plan.problem.batch;

  const auto estimate = [&](const Block& block) -> Estimate {
    const double slots = halo_slots(axes, block), pixels = volume(block.pixels);
    const double units = ceil_div(block.outputs, channel_lanes);
    const double terms = volume(block.taps) * channels.inputs;
    const double groups = std::min(channels.groups, ceil_div(block.outputs, channels.outputs) + 1);
    const double planes = (by_pixel ? groups : units) * channels.inputs;
    const double copy = by_pixel ? std::ceil(planes / lanes) * kTranspose + 2
                                 : planes * spread_cycles(channels, lanes) + kNewRow;
    const double each = stencil_cycles(plan.stencil_width) / plan.stencil_width;
    const double multiply = units * pixels / pixel_lanes * (terms * each + 1);
    const double write = pixels * (by_pixel ? units * (channels.all_outputs() > 1 ? 3 : 0.5)
                                            : units * kCopy + kNewRow);
    const Staging staging(plan, plan.operands.lhs, with_taps(axes, block.taps), block,
                          groups * channels.inputs);
    const double floats = (planes * slots + units * pixels) * channel_lanes +
                          units * terms * lanes + 2 * slots + staging.floats;
    return {
        copies * count_blocks(whole.pixels, block.pixels) * ceil_div(whole.outputs, block.outputs),
        count_blocks(whole.taps, block.taps) *
                (slots * copy + multiply + kNewBlock + staging.cycles) +
            write,
        floats * sizeof(float) / machine.l2_bytes};
  };

  Search search(whole, granule);
  // The order of the taps follows from the halo, and so from the block.
  const double cycles = search.fit_and_spread(estimate, machine, machine.cores);
  plan.block = search.block();
  return cycles;
}

double block_weight_gradient(Plan& plan, const Machine& machine) {
  const Problem& problem = plan.problem;
  const Channels channels(problem);
  const int lanes = plan.isa.variant->lanes;
  const bool dot = plan.kernel.lanes == Lanes::kSum, by_group = plan.by_group();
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
    const double rows = round_up(volume(block.taps) * block.inputs, kTileRows);
    const int64_t vectors = ceil_div(block.outputs, lanes);
    const double each = multiply_add_cycles(plan.kernel.lanes, dot ? block.outputs : vectors);
    const double multiply =
        dot ? block.outputs * (steps * (std::ceil(pixels / steps / lanes) * each + 0.5) + 4)
            : vectors * (pixels * each + steps * (by_group ? 0.3 : 1) + 4);
    const double copy_x = by_group ? ceil_div(block.inputs, lanes) * kTranspose
                                   : vectors * block.inputs * spread_cycles(channels, lanes);
    const double copy_dy = vectors * (dot ? kTranspose : kCopy);
    const int64_t x_channels =
        by_group ? block.inputs : (ceil_div(block.outputs, channels.outputs) + 1) * channels.inputs;
    const Staging x(plan, plan.operands.lhs, with_taps(problem.axes, block.taps), block,
                    x_channels);
    const Staging dy(plan, plan.operands.rhs, pointwise({problem.axes}).axes, block, block.outputs);
    const double pixel_block = rows * multiply + slots * (copy_x + kNewRow) +
                               pixels * (copy_dy + kNewRow) + kNewBlock +
                               plan.terms_per_lane() * (x.cycles + dy.cycles);

    const double columns = dot ? block.outputs : vectors * lanes;
    const double operands = slots * (block.inputs * (by_group ? 1 : columns) + 2) +
                            pixels * (columns + 2) + plan.terms_per_lane() * (x.floats + dy.floats);
    // The sums pass through the cache, but need not stay in it.
    const double share = (operands + rows * (vectors * lanes + 8) / 4) / machine.l2_bytes;
    return {double(by_group ? channels.groups : 1) * count_blocks(whole.taps, block.taps) *
                ceil_div(whole.inputs, block.inputs) * ceil_div(whole.outputs, block.outputs),
            pixel_blocks(block) * pixel_block + rows * (vectors * kCopy + kNewRow),
            share * sizeof(float)};
  };

  const Block granule{.inputs = by_group ? lanes : 1,
                      .outputs = dot        ? kDotColumns
                                 : by_group ? lanes * plan.isa.variant->panel_vectors
                                            : 16};
  Block start = whole;
  if (problem.fusion.has(kSegments)) start.images = 1;  // Each has segments of its own.
  Search search(whole, granule, start);
  return fit_and_split(plan, machine, search, estimate, pixel_blocks);
}

}  // namespace jaxconv::cpu
