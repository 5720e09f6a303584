// Blocks of the int8 kernels. Their sums are exact, so any cut gives the same bits.
#include <utility>

#include "cpu/blocking.h"
#include "cpu/costs.h"
#include "cpu/int8_layout.h"
#include "cpu/search.h"

namespace jaxconv::cpu {
namespace {

constexpr double kLineBytes = 64;
constexpr double kWrite = 5;  // For each vector of the result.
constexpr double kList = 8;   // For each pixel of the first box that a thread takes.

// A search starts from no more than this, so that no size of a layout overflows.
constexpr int64_t kMostPixels = 1 << 14, kMostTaps = 1 << 12, kMostChannels = 1 << 14;

Block first_block(const Block& whole, const Block& granule) {
  Block block{.inputs = even_block(whole.inputs, kMostChannels, granule.inputs),
              .outputs = even_block(whole.outputs, kMostChannels, granule.outputs)};
  for (int i = kMaxRank - 1; i >= 0; --i) {
    block.pixels[i] =
        even_block(whole.pixels[i], kMostPixels / volume(block.pixels), granule.pixels[i]);
    block.taps[i] = even_block(whole.taps[i], kMostTaps / volume(block.taps));
  }
  block.images = even_block(whole.images, kMostPixels / volume(block.pixels));
  return block;
}

// The rows that are multiplied for the pixels of a block.
double count_rows(const Int8Layout& layout, const Block& block) {
  if (!layout.by_matrices) return round_up(int64_t(count_pixels(block)), kRowsAtOnce);
  // Halves of a tile start again with each row of the block, or go on through rows and images.
  const int64_t row = layout.row_bytes / layout.pixel_bytes, width = block.pixels[2];
  const int64_t plane = (block.pixels[1] - 1) * row + width;
  const int64_t image = layout.rows.pixel_slot({block.pixels[0] - 1, 0, 0}) * row + plane;
  const int64_t planes = block.images * block.pixels[0];
  return std::min({planes * block.pixels[1] * round_up(width, kMatrixSide),
                   planes * round_up(plane, kMatrixSide),
                   round_up((block.images - 1) * layout.rows.size() * row + image, kMatrixSide)});
}

// Sizes that no phase exceeds, with the padding of the first phase's live taps.
Axes live_axes(const Problem& problem) {
  const Point taps = sizes(largest_live_phase(problem), &Axis::kernel);
  return with_taps(under_live_taps({largest_phase(problem)}).axes, taps);
}

// The share of the taps that the average box multiplies, judging by some boxes on each axis.
double live_share(const Axes& axes, const Block& block) {
  double share = 1;
  for (int i = 0; i < kMaxRank; ++i) {
    const Axis& axis = axes[i];
    if (axis.kernel == 1) continue;
    const int64_t boxes = ceil_div(axis.output, block.pixels[i]),
                  some = std::min<int64_t>(boxes, 8);
    int64_t taps = 0;
    for (int64_t n = 0; n < some; ++n) {
      BlockIndex box((2 * n + 1) * boxes / (2 * some));
      taps += live_taps(axis, box.take(axis.output, block.pixels[i])).size();
    }
    share *= std::max(1.0 * taps / some, 1.0) / axis.kernel;
  }
  return share;
}

class Int8Costs {
 public:
  Int8Costs(const Plan& plan, const Block& whole)
      : plan_(plan),
        whole_(whole),
        axes_(live_axes(plan.problem)),
        phases_(count_phases(plan.problem)),
        mean_phase_(mean_phase(plan.problem)),
        bundles_(plan.by_group() ? ceil_div(plan.problem.groups, plan.bundle) : 1) {}

  Estimate estimate(const Block& block, int64_t threads) const {
    const Problem& problem = plan_.problem;
    const Int8Layout layout(plan_, axes_, block);
    const int lanes = plan_.isa.variant->lanes;
    const int64_t vectors = ceil_div(block.outputs, lanes);
    const double runs = layout.count_runs(block.taps);
    const double words = runs * layout.run_words(block.taps, block.inputs);
    const double chunks =
        double(count_blocks(whole_.taps, block.taps)) * ceil_div(whole_.inputs, block.inputs);
    const double boxes = count_boxes(whole_, block);
    const double output_blocks = ceil_div(whole_.outputs, block.outputs);
    const double tasks = boxes * output_blocks * bundles_ * phases_;
    const double rows = count_rows(layout, block), pixels = count_pixels(block);

    const double packed_bytes = words * vectors * lanes * kWordBytes;
    const double terms = double(volume(block.taps)) * block.inputs;
    const double pack = words * vectors * kCopy + (problem.operation == Operation::kForward
                                                       ? terms * (block.outputs / kLineBytes + 0.5)
                                                       : block.outputs * volume(block.taps) *
                                                             (block.inputs / kLineBytes + 1)) *
                                                      kStream / 2;

    const int64_t channels = layout.is_depthwise ? block.outputs : block.inputs;
    const double patch_rows = double(block.images) * layout.rows.size();
    const double slots = patch_rows * layout.columns.size();
    const bool is_whole = channels == plan_.operands.lhs.channels;
    const double read_bytes = slots * channels * size_of(problem.lhs_dtype);
    const double stage =
        read_bytes / kLineBytes * kStream / 2 + patch_rows * 3 * kNewRow +
        (is_whole ? 0 : slots * kNewRow) +
        (layout.is_depthwise ? patch_rows * layout.row_bytes / (lanes * kWordBytes) * kCopy : 0);

    const double multiply =
        rows * vectors * (words * layout.product_cycles(vectors) + (chunks > 1 ? 4 : 1)) +
        rows / layout.tile_rows * ceil_div(block.outputs, layout.strip) * (kNewTile + 2 * runs);
    const double write = pixels * (vectors * kWrite + kNewRow);

    // What stays is made once for a stretch of tasks, and again by each thread that joins in.
    const auto share_of_tasks = [&](bool stays, double stretch) {
      if (!stays || chunks > 1) return 1.0;
      return std::min(1.0, std::max(1 / stretch, threads / tasks));
    };
    // Boxes whose live taps differ cannot share their weights.
    const double live = live_share(axes_, block);
    const double per_chunk =
        live * (multiply + pack * share_of_tasks(plan_.weights_stay && live == 1, boxes)) +
        stage * share_of_tasks(!plan_.weights_stay && plan_.by_group(), output_blocks) + kNewBlock;
    const double cycles =
        chunks * per_chunk + write + kNewBlock + pixels * kList * std::min(1.0, threads / tasks);

    // What streams through, and is fetched a task ahead, pushes the rest out of the cache too.
    const double written_bytes = pixels * block.outputs * size_of(problem.output_dtype());
    const double sums_bytes =
        chunks > 1 ? (rows + layout.tile_rows) * round_up(block.outputs, layout.strip) * 4 : 0;
    const bool repacks = !plan_.weights_stay || chunks > 1 || boxes == 1;
    const double bytes = packed_bytes * (repacks ? 2 : 1) + layout.patch_bytes(block.images) +
                         sums_bytes + (read_bytes + written_bytes) / 2 +
                         20.0 * block.images * block.outputs + 32 * pixels +
                         8 * words * layout.terms;
    return {tasks, cycles, bytes / plan_.l2_bytes, mean_phase_};
  }

 private:
  const Plan& plan_;
  const Block& whole_;
  const Axes axes_;
  const int64_t phases_;
  const double mean_phase_;
  const int64_t bundles_;
};

// For the plan's bundle and order of tasks. Returns the estimate, and the threads that it is for.
std::pair<Estimate, int64_t> search_blocks(Plan& plan, const Machine& machine, int64_t threads) {
  const Channels channels(plan.problem);
  const PixelCount all = plan.pixels();
  const Block whole{all.images, all.pixels, sizes(largest_live_phase(plan.problem), &Axis::kernel),
                    channels.inputs * plan.bundle,
                    plan.by_group() ? channels.outputs * plan.bundle : channels.all_outputs()};
  Block granule{.inputs = kMatrixSide * kWordBytes, .outputs = kOutputGranule};
  if (plan.products == Products::kMatrices) granule.pixels[2] = kMatrixSide;

  const Int8Costs costs(plan, whole);
  Search search(whole, granule, first_block(whole, granule));
  search.fit([&](const Block& block) { return costs.estimate(block, 1); });
  const Estimate alone = costs.estimate(search.block(), 1);
  threads = machine.threads_worth_waking(alone.cycles(), threads);
  search.spread(
      [&](const Block& block) { return costs.estimate(block, threads).cycles_on(threads); });
  plan.block = search.block();
  plan.cycles = alone.cycles();
  return {costs.estimate(plan.block, threads), threads};
}

}  // namespace

double block_int8(Plan& plan, const Machine& machine, int64_t threads) {
  plan.products = plan.isa.int8_products();
  const Channels channels(plan.problem);
  // So short a sum is bound by the writing of its result, and small tiles write more evenly.
  const bool is_short = channels.groups == 1 && plan.problem.taps() * channels.inputs <= 16;
  if (!plan.by_group() || is_short) plan.products = std::min(plan.products, Products::kBytes);

  Plan trial = plan;
  double best = INFINITY;
  int64_t tried = 0;
  for (int vectors : {0, 1, 2, 4}) {
    const int64_t fitting = vectors * plan.isa.variant->lanes / channels.outputs;
    trial.bundle = plan.by_group() ? std::clamp<int64_t>(fitting, 1, channels.groups) : 1;
    if (std::exchange(tried, trial.bundle) == trial.bundle) continue;
    for (bool weights_stay : {true, false}) {
      trial.weights_stay = weights_stay;
      const auto [estimate, woken] = search_blocks(trial, machine, threads);
      // Or the slower plan could win by being worth more threads.
      const double cycles = estimate.cycles_on(woken) * woken;
      if (cycles < best) best = cycles, plan = trial;
    }
  }
  return plan.cycles;
}

}  // namespace jaxconv::cpu
