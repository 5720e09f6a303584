// Block sizes for Winograd's kernels.
#include <cmath>

#include "cpu/blocking.h"
#include "cpu/costs.h"
#include "cpu/quads.h"
#include "cpu/search.h"

namespace jaxconv::cpu {
namespace {

// For each vector of each point: to transform it, with its way to or from the second cache.
constexpr double kToPoint = 2.5, kFromPoint = 1.5;

// To start a microkernel and store its sums, for each of them.
constexpr double kDeposit = 2.5;

}  // namespace

double block_winograd(Plan& plan, const Machine& machine, int64_t threads) {
  const Channels channels(plan.problem);
  const Axes axes = largest_phase(plan.problem);
  const int lanes = plan.isa.variant->lanes, panel = lanes * plan.isa.variant->panel_vectors;
  const int64_t taps = axes[2].kernel, points = quad_points(taps);
  const int64_t l2_floats = machine.l2_bytes / sizeof(float);
  const double copies = count_phases(plan.problem) * channels.groups;
  const bool is_forward = plan.problem.operation == Operation::kForward;
  const Block whole{.images = plan.pixels().images,
                    .pixels = plan.pixels().pixels,
                    .taps = sizes(axes, &Axis::kernel),
                    .inputs = channels.inputs,
                    .outputs = channels.outputs};

  const auto estimate = [&](const Block& block) -> Estimate {
    const double vectors = ceil_div(block.outputs, lanes), depth = block.taps[0] * block.inputs;
    const double loads = ceil_div(whole.inputs, block.inputs);
    const double chunks = loads * ceil_div(whole.taps[0], block.taps[0]);
    const int64_t quads = count_quads(block.images, block.pixels);
    const double each = multiply_add_cycles(Lanes::kOutputs, vectors);
    const double multiply = round_up(quads, kRowsAtOnce) * vectors * (depth * each + kDeposit) +
                            ceil_div(quads, kTileRows) * ceil_div(block.outputs, panel) * kNewTile;
    const double transform =
        quads *
        (block.taps[0] * (ceil_div(block.inputs, lanes) + 4) * kToPoint + vectors * kFromPoint);
    // A thread packs again only when it moves to other weights.
    const double boxes = count_boxes(whole, block);
    const double repeats = chunks > 1 ? 1 : std::min(1.0, machine.cores / boxes);
    const double pack =
        depth * (vectors * (points * kToPoint + taps * taps * (is_forward ? kCopy : 4 * kStream)) +
                 taps * taps * kNewRow);
    // The next weights arrive meanwhile.
    const double fetch = repeats * fetch_cycles(depth * taps * taps, block.outputs);
    const Staging staging(plan, plan.operands.lhs, axes, block, block.inputs);
    const double waiting = chunks > 1 ? kQuadPixels * vectors * lanes : 0;
    const double floats = quads * (waiting + sizeof(Quad) / sizeof(float)) + 2 * staging.floats +
                          2 * image_sums_floats(plan, block);
    return {copies * boxes * ceil_div(whole.outputs, block.outputs),
            chunks * (std::max(points * (multiply + transform), fetch) + repeats * pack +
                      kNewBlock + box_row_cycles(plan, block)) +
                loads * staging.cycles + count_pixels(block) * vectors * kCopy,
            floats / l2_floats};
  };

  // The points of a chunk's weights take about half of the second cache. A long chunk transforms
  // the outputs less often, and a wide one the windows. Only the cores decide between them, since
  // the order of the sum follows.
  Block granule{.pixels = {1, kQuadSide, kQuadSide}, .outputs = output_granule(plan, machine)};
  const int64_t room = l2_floats * 9 / 16 / points;
  Block best;
  double best_cycles = INFINITY;
  for (int64_t most : {384, 192, 128, 96, 64, 48, 32, 16}) {
    Block block = whole;
    const int64_t depth =
        std::min(most, room / round_up(std::min(granule.outputs, whole.outputs), panel));
    block.inputs = even_block(whole.inputs, depth, depth < lanes ? 1 : lanes);
    block.taps[0] = even_block(whole.taps[0], depth / block.inputs);
    block.outputs =
        even_block(whole.outputs, room / (block.taps[0] * block.inputs), granule.outputs);
    granule.taps = whole.taps, granule.inputs = whole.inputs;
    Search search(whole, granule, block);
    search.fit(estimate);
    block = search.block();
    search.fit_and_spread(estimate, machine, machine.cores);
    const double cycles =
        estimate(search.block())
            .cycles_on(machine.threads_worth_waking(estimate(block).cycles(), machine.cores));
    if (cycles < best_cycles) best = block, best_cycles = cycles;
  }

  // The order of a sum over pixels depends on the boxes, and so do the quads of a segment.
  const Fusion& fusion = plan.problem.fusion;
  if (fusion.has(kMean) || fusion.has(kScaleGradient) || fusion.has(kSegments))
    threads = machine.cores;
  Search search(whole, granule, best);
  const double cycles = search.fit_and_spread(estimate, machine, threads);
  plan.block = search.block();
  return cycles;
}

double block_winograd_gradient(Plan& plan, const Machine& machine) {
  const Problem& problem = plan.problem;
  const Channels channels(problem);
  const int lanes = plan.isa.variant->lanes, panel = lanes * plan.isa.variant->panel_vectors;
  constexpr int kTaps = 3, kPoints = quad_points(kTaps);
  const Block whole{.images = plan.pixels().images,
                    .pixels = plan.pixels().pixels,
                    .taps = {1, kTaps, kTaps},
                    .inputs = channels.inputs,
                    .outputs = channels.outputs};
  const auto boxes = [&](const Block& block) -> int64_t { return count_boxes(whole, block); };

  const auto estimate = [&](const Block& block) -> Estimate {
    const double quads = count_quads(block.images, block.pixels);
    const double vectors = ceil_div(block.outputs, lanes),
                 rows = round_up(block.inputs, kRowsAtOnce);
    const double multiply =
        rows * vectors * (quads * multiply_add_cycles(Lanes::kOutputs, vectors) + 2 * kDeposit);
    const double transform = quads * (ceil_div(block.inputs, lanes) + vectors + 2) * kToPoint;
    const Staging x(plan, plan.operands.lhs, with_taps(problem.axes, block.taps), block,
                    block.inputs);
    const Staging dy(plan, plan.operands.rhs, pointwise({problem.axes}).axes, block, block.outputs);
    const double box = kPoints * (multiply + transform) + x.cycles + dy.cycles + 2 * kNewBlock +
                       box_row_cycles(plan, block);
    const double write = rows * (vectors * (kPoints * kToPoint + kTaps * kTaps * kStream / 2) +
                                 kTaps * kTaps * kNewRow);
    const double columns = round_up(block.outputs, panel);
    const double floats =
        kPoints * (quads * (block.inputs + columns) + rows * columns) + x.floats + dy.floats;
    return {double(channels.groups) * problem.axes[0].kernel *
                ceil_div(whole.inputs, block.inputs) * ceil_div(whole.outputs, block.outputs),
            boxes(block) * box + write, floats * sizeof(float) / machine.l2_bytes};
  };
  Search search(
      whole,
      {.pixels = {1, kQuadSide, kQuadSide}, .taps = whole.taps, .inputs = lanes, .outputs = panel});
  return fit_and_split(plan, machine, search, estimate, boxes);
}

}  // namespace jaxconv::cpu
