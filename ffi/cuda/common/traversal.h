// Which pixels the rows of the im2col matrix are, and which taps they need.
// The kernel follows these rules, and the planner counts work by them.
#pragma once

#include <algorithm>

#include "cuda/common/fast_divisor.h"
#include "cuda/common/pixel.h"

namespace jaxconv::cuda {

// The walk of an im2col map. On each axis it visits `positions` places, `step` apart, from
// `lower`; width runs fastest, and images slowest.
struct Traversal {
  FastDivisor positions[kMaxRank];
  int lower[kMaxRank], step[kMaxRank];

  // A row's image, and how far along each axis it is.
  constexpr Pixel count_to(int row) const {
    Pixel pixel{};
    for (int i = kMaxRank - 1; i >= 0; --i) pixel.position[i] = take_digit(row, positions[i]);
    pixel.image = row;
    return pixel;
  }

  // The same in the tensor's coordinates: where an im2col load for that row starts.
  constexpr Pixel cursor_at(int row) const {
    Pixel pixel = count_to(row);
    for (int i = 0; i < kMaxRank; ++i) pixel.position[i] = lower[i] + pixel.position[i] * step[i];
    return pixel;
  }
};

// A range of taps. On each axis: how many, the first one's offset from the cursor, and its index
// in the flattened kernel.
struct Taps {
  int count[kMaxRank], offset[kMaxRank], first[kMaxRank];

  constexpr int total() const { return count[0] * count[1] * count[2]; }
};

// The PhasedAxes (see phases.h) of a forward or backward-data problem. All phases share a
// traversal.
struct Gather {
  static constexpr int kMaxPhases = 16;  // On one axis.

  struct Axis {
    FastDivisor phases;
    int source_size, result_size;
    uint32_t result_pitch;  // In pixels.
    FastDivisor spacing;
    int tap_step;
    int extent;  // How far a load reaches past its cursor: nothing, unless it is a region.
    struct {
      int count, offset, first;
    } taps[kMaxPhases];
  };

  Traversal traversal;
  int images;
  uint32_t image_pitch;
  bool trims;  // Whether to look for taps that see only padding; it delays every tile.
  Axis axes[kMaxRank];

  constexpr Taps all_taps(int phase) const {
    Taps taps{};
    for (int i = kMaxRank - 1; i >= 0; --i) {
      const auto& all = axes[i].taps[phase ? take_digit(phase, axes[i].phases) : 0];
      taps.count[i] = all.count, taps.offset[i] = all.offset, taps.first[i] = all.first;
    }
    return taps;
  }

  // The taps of a phase, less those at either end that see only padding from all the rows.
  // With causal padding or a wide dilation, that saves much of the work.
  constexpr Taps taps_for(int phase, int first_row, int rows) const {
    Taps taps = all_taps(phase);
    if (!trims) return taps;
    const Pixel low = traversal.cursor_at(first_row);
    const Pixel high = traversal.cursor_at(first_row + rows - 1);
    bool between = low.image == high.image;  // Do the rows lie between the two, on this axis?
    for (int i = 0; i < kMaxRank; ++i) {
      if (between) trim(taps, i, low.position[i], high.position[i] + axes[i].extent);
      between &= low.position[i] == high.position[i];
    }
    return taps;
  }

  // The pixel of the result that a position of a phase is, or -1 if it lies outside.
  constexpr int result_pixel(int phase, const Pixel& at) const {
    bool inside = at.image < images;
    uint32_t index = at.image * image_pitch;
    for (int i = kMaxRank - 1; i >= 0; --i) {
      const int position =
          at.position[i] * axes[i].phases.value + take_digit(phase, axes[i].phases);
      inside &= position < axes[i].result_size;
      index += position * axes[i].result_pitch;
    }
    return inside ? int(index) : -1;
  }

 private:
  constexpr void trim(Taps& taps, int i, int low, int high) const {
    const FastDivisor& spacing = axes[i].spacing;
    auto taps_within = [&](int distance) {
      return spacing.divide(std::max(distance, 0) + spacing.value - 1);
    };
    const int last_offset = taps.offset[i] + (taps.count[i] - 1) * spacing.value;
    const int early = taps_within(-(high + taps.offset[i]));
    const int late = taps_within(low + last_offset + 1 - axes[i].source_size);
    taps.count[i] = std::max(taps.count[i] - early - late, 0);
    taps.offset[i] += early * spacing.value;
    taps.first[i] += early * axes[i].tap_step;
  }
};

}  // namespace jaxconv::cuda
