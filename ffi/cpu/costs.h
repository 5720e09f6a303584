// What the estimates of several macrokernels share. The costs are rough counts of cycles on a core
// that issues two multiply-adds in each. They only have to rank the choices.
#pragma once

#include <cmath>

#include "cpu/halo.h"
#include "cpu/patch.h"
#include "cpu/plan.h"

namespace jaxconv::cpu {

inline constexpr double kMultiplyAdd = 0.5;  // For each vector.
inline constexpr double kCopy = 3;           // For each vector, from outside the core's caches.
inline constexpr double kTranspose = 6;      // Likewise.
inline constexpr double kNewRow = 12;        // For a copy to start somewhere else in memory.
inline constexpr double kStream = 14;        // For each cache line, at a core's share of memory.
inline constexpr double kNewTile = 60;       // To find its rows, and those of its sums.
inline constexpr double kNewBlock = 600;     // To work out a block's geometry.

// Pixels at the edge of an image are done apart from their neighbours, which should still be in
// the cache by then. Charging each pixel of a block this many floats sees to that.
inline constexpr int64_t kListedPixel = 128;

inline double halo_slots(const Axes& axes, const Block& block) {
  double slots = block.images;
  for (int i = 0; i < kMaxRank; ++i) {
    slots *= HaloAxis(axes[i], block.pixels[i], block.taps[i]).size();
  }
  return slots;
}

inline double count_pixels(const Block& block) {
  return double(block.images) * volume(block.pixels);
}

inline double count_boxes(const Block& whole, const Block& block) {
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
    axes[2] = {};
    const double rows = block.images * staged_pixels(axes, {block.pixels[0], block.pixels[1], 1});
    const double vectors = pixels * channels / plan.isa.variant->lanes;
    cycles = vectors * (operand.changes_in_patches() ? 4 : 2) * kCopy + rows * 4 * kNewRow +
             (channels < operand.channels ? pixels * kNewRow : 0);
    floats = pixels * channels * size_of(plan.problem.lhs_dtype) / sizeof(float) +
             rows * sizeof(Copy) / sizeof(float);
  }
};

inline Axes with_taps(Axes axes, const Point& taps) {
  for (int i = 0; i < kMaxRank; ++i) axes[i].kernel = taps[i];
  return axes;
}

// The rows of ChannelSums, where each image has its own.
inline double image_sums_floats(const Plan& plan, const Block& block) {
  const PerFusedTensor<bool>& per_image = plan.problem.fusion.per_image;
  return per_image[kMean] || per_image[kScaleGradient]
             ? 4.0 * block.images * (block.outputs + 2 * kMostLanes)
             : 0;
}

// A box that is narrower than the image jumps through memory at the end of each row.
inline double box_row_cycles(const Plan& plan, const Block& block) {
  return plan.takes_boxes() ? count_pixels(block) / block.pixels[2] * 8 * kNewRow : 0;
}

// To fetch some rows of w from memory. A short row takes longer than its share.
inline double fetch_cycles(double rows, int64_t columns) {
  return rows * (double(columns) / kMostLanes + 4) * kStream;
}

// What a task's outputs are a multiple of, where w's way from memory may bound it. Whole panels
// multiply best, but narrower blocks put more cores to fetching.
inline int64_t output_granule(const Plan& plan, const Machine& machine) {
  const int64_t outputs = Channels(plan.problem).outputs;
  const int64_t panel = plan.isa.variant->lanes * plan.isa.variant->panel_vectors;
  if (plan.problem.fusion.has(kNormStep)) return outputs;
  return ceil_div(outputs, panel) * ceil_div(most_pixels(plan.problem), 64) >= machine.cores
             ? panel
             : std::min<int64_t>(panel, kMostLanes);
}

// For each row of a tile and each vector of the packed operand.
inline double multiply_add_cycles(Lanes lanes, int64_t vectors) {
  // A lone column of six sums waits for its own results.
  return (lanes == Lanes::kChannels || vectors == 1 ? 1.4 : 1) * kMultiplyAdd;
}

// For each row and each vector, by AMX, in pairs. It is bound by its loads from the second cache.
inline double stack_cycles(double terms) { return std::ceil(terms / kStackTerms) * 1.5 + 3; }

// For each row: its copy to a stack.
inline double stacking_cycles(double terms, double steps) {
  return 2 * (terms / kMostLanes + steps);
}

// The most terms of a stack that fits the first cache.
inline int64_t most_stacked(const Machine& machine) {
  return std::max<int64_t>(machine.l1_bytes * 3 / 4 / (kStackRows * sizeof(float)), kStackTerms);
}

// For one pixel of one plane, when the lanes hold channels of several groups.
inline double spread_cycles(const Channels& channels, int lanes) {
  const int64_t groups = std::min(channels.groups, ceil_div(lanes, channels.outputs));
  return (groups - 1) * channels.inputs < lanes ? kCopy : 2 * lanes;
}

// For one pixel of a streak, to cut some columns into planes. Pixels start `step` elements apart.
inline double plane_cycles(int64_t step, int64_t columns, int lanes) {
  if (step <= kMostUnzipped) return 2 * kCopy * step / lanes;
  const double lines = std::min<double>(step, kMostLanes) / kMostLanes * kCopy;
  return lines + (columns < kLeastTransposed ? 2 * columns : ceil_div(columns, lanes) * kTranspose);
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

}  // namespace jaxconv::cpu
