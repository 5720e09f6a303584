#include "cpu/geometry.h"

#include <numeric>
#include <utility>

namespace jaxconv::cpu {
namespace {

// The x with value * x = 1 (mod modulus), by Euclid's algorithm. The two must be coprime.
int64_t modular_inverse(int64_t value, int64_t modulus) {
  int64_t x = 1, next_x = 0;
  for (int64_t a = value, b = modulus; b != 0; a = std::exchange(b, a % b)) {
    x = std::exchange(next_x, x - a / b * next_x);
  }
  return modulo(x, modulus);
}

int64_t phases_along(const Axis& axis) { return std::min(axis.stride, axis.input); }

// Taps this far apart fall on the same phase.
int64_t tap_period(const Axis& axis) { return axis.stride / std::gcd(axis.stride, axis.dilation); }

// Each of the first taps falls on a phase of its own, and the others on the same ones.
int64_t phases_with_taps(const Axis& axis) { return std::min(axis.kernel, tap_period(axis)); }

int64_t phases_along(const Axis& axis, bool skips) {
  return skips ? std::min(phases_with_taps(axis), phases_along(axis)) : phases_along(axis);
}

// Position i of dx meets tap t at position (i + padding - t * dilation) / stride of dy, wherever
// that division is exact. Returns the axis of a phase, and the tap of w that it applies first.
std::pair<Axis, int64_t> reverse(const Axis& axis, int64_t remainder) {
  const int64_t period = tap_period(axis), common = axis.stride / period;
  const int64_t position = remainder + axis.padding_low;
  Axis reversed{.input = axis.output,
                .output = ceil_div(axis.input - remainder, axis.stride),
                .kernel = 0,
                .dilation = axis.dilation / common};
  const int64_t lowest_tap =
      modulo(position / common, period) * modular_inverse(reversed.dilation, period) % period;
  if (position % common != 0 || lowest_tap >= axis.kernel) return {reversed, 0};

  reversed.kernel = ceil_div(axis.kernel - lowest_tap, period);
  const int64_t highest_tap = lowest_tap + (reversed.kernel - 1) * period;
  reversed.padding_low = (highest_tap * axis.dilation - position) / axis.stride;
  return {reversed, highest_tap};
}

// Moves axes of one pixel to the front, and joins the rest if no window spans them.
void lengthen_rows(Problem& problem) {
  // A boundary names its axes.
  if (problem.fusion.steps() & (kPadModesStep | kStateStep | kSegmentsStep)) return;
  Axes& axes = problem.axes;
  if (std::ranges::all_of(axes, is_pointwise)) {
    const int64_t images = std::ranges::count(problem.fusion.per_image, true) ? problem.batch : 1;
    const int64_t pixels = problem.input_pixels() / images;
    axes = {Axis{}, Axis{}, Axis{.input = pixels, .output = pixels}};
    problem.batch = images;
  }
  for (int i = 1; i < kMaxRank; ++i) {
    if (axes[i].input == 1 && is_pointwise(axes[i])) {
      std::rotate(axes.begin(), axes.begin() + i, axes.begin() + i + 1);
    }
  }
}

// A window that covers the width never moves, so it may be said to move by its own size.
void fold_width(Problem& problem) {
  Problem covered = problem;
  Axis& width = covered.axes.back();
  if (width.output == 1) width.stride = width.kernel;
  fold_width_into_channels(covered);
  if (is_pointwise(width)) problem = covered;
  fold_width_into_channels(problem);
}

}  // namespace

bool is_pointwise(const Axis& axis) {
  return axis.kernel == 1 && axis.padding_low == 0 && axis.output == axis.input &&
         (axis.stride == 1 || axis.input == 1);
}

Ranges hull(const Ranges& a, const Ranges& b) {
  if (empty(a) || empty(b)) return empty(a) ? b : a;
  return {hull(a[0], b[0]), hull(a[1], b[1]), hull(a[2], b[2])};
}

Range inside(int64_t first, int64_t step, int64_t count, int64_t size) {
  const int64_t begin = first >= 0 ? 0 : ceil_div(-first, step);
  const int64_t end = first + (count - 1) * step < size ? count : ceil_div(size - first, step);
  return begin < end ? Range{begin, end} : Range{};
}

Range taps_inside(const Axis& axis, int64_t output) {
  return inside(output * axis.stride - axis.padding_low, axis.dilation, axis.kernel, axis.input);
}

Range outputs_inside(const Axis& axis, int64_t tap) {
  return inside(tap * axis.dilation - axis.padding_low, axis.stride, axis.output, axis.input);
}

Ranges live_taps(const Axes& axes) {
  Ranges taps;
  for (int i = 0; i < kMaxRank; ++i) {
    const Axis& axis = axes[i];
    const int64_t travel = (axis.output - 1) * axis.stride;
    taps[i] = inside(travel - axis.padding_low, axis.dilation, axis.kernel, travel + axis.input);
  }
  return taps;
}

Strides Strides::dense(const Point& sizes, int64_t elements_per_point) {
  Strides strides{.image_step = elements_per_point};
  for (int i = kMaxRank - 1; i >= 0; --i) {
    strides.step[i] = strides.image_step;
    strides.image_step *= sizes[i];
  }
  return strides;
}

void list_offsets(const Strides& strides, const Ranges& ranges, Range images, Offsets& offsets) {
  offsets.resize(volume(sizes(ranges)) * images.size());
  const int64_t width = ranges[2].size(), count = images.size(), step = strides.step[2];
  int64_t* row = offsets.data();
  for (int64_t d = ranges[0].begin; d < ranges[0].end; ++d) {
    for (int64_t h = ranges[1].begin; h < ranges[1].end; ++h, row += width * count) {
      for (int64_t n = 0; n < count; ++n) {
        const int64_t first = strides.at({d, h, ranges[2].begin}, images.begin + n);
        for (int64_t w = 0; w < width; ++w) row[w * count + n] = first + w * step;
      }
    }
  }
}

void Streaks::add(Streak next) {
  if (next.count <= 0) return;
  if (!list.empty()) {
    Streak& last = list.back();
    if (last.offset < 0 ? next.offset < 0 : next.offset == last.offset + last.count * step) {
      last.count += next.count;
      return;
    }
  }
  list.push_back(next);
}

void list_streaks(const Strides& strides, const Point& sizes, Streaks& streaks) {
  streaks.restart(strides.step[2]);
  for (int64_t d = 0; d < sizes[0]; ++d) {
    for (int64_t h = 0; h < sizes[1]; ++h) streaks.add({strides.at({d, h, 0}), sizes[2]});
  }
}

Channels::Channels(const Problem& problem)
    : groups(problem.groups),
      inputs(problem.group_inputs()),
      outputs(problem.group_outputs()),
      input_step(problem.output_channels),
      output_step(1),
      group_step(problem.group_outputs()) {
  if (problem.operation == Operation::kBackwardData) {
    std::swap(inputs, outputs);
    std::swap(input_step, output_step);
  }
}

bool skips_phases(const Problem& problem) {
  const Fusion& fusion = problem.fusion;
  const bool changes_zeros = fusion.has(kBias) || fusion.has(kResidual) ||
                             fusion.epilogue.activation.kind != Activation::kNone ||
                             fusion.steps() & (kScaleStep | kKeptSumsStep | kNormStep |
                                               kStatisticsStep | kGateStep | kRequantiseStep);
  return problem.operation == Operation::kBackwardData && !changes_zeros &&
         std::ranges::any_of(problem.axes, [](const Axis& axis) {
           return phases_with_taps(axis) < phases_along(axis);
         });
}

int64_t count_phases(const Problem& problem) {
  if (problem.operation != Operation::kBackwardData) return 1;
  const bool skips = skips_phases(problem);
  const auto& [depth, height, width] = problem.axes;
  return phases_along(depth, skips) * phases_along(height, skips) * phases_along(width, skips);
}

Phase make_phase(const Problem& problem, int64_t index) {
  const Strides x = Strides::dense(sizes(problem.axes, &Axis::input), problem.input_channels);
  const Strides y = Strides::dense(sizes(problem.axes, &Axis::output), problem.output_channels);
  const Strides w = Strides::dense(sizes(problem.axes, &Axis::kernel),
                                   problem.group_inputs() * problem.output_channels);
  if (problem.operation != Operation::kBackwardData) return {problem.axes, x, w, y};

  Phase phase{.source = y, .weights = w, .result = x};
  const bool skips = skips_phases(problem);
  BlockIndex remainders(index);
  for (int i = kMaxRank - 1; i >= 0; --i) {
    const Axis& axis = problem.axes[i];
    int64_t remainder = remainders.take(phases_along(axis, skips));
    if (phases_along(axis, skips) < phases_along(axis)) {
      // The phases count by their taps. One that falls past the end of dx has no outputs.
      const int64_t position = remainder * axis.dilation - axis.padding_low;
      remainder = std::min(modulo(position, axis.stride), axis.input);
    }
    const auto [reversed, first_tap] = reverse(axis, remainder);
    phase.axes[i] = reversed;
    phase.result.origin += remainder * x.step[i];
    phase.result.step[i] *= phases_along(axis);
    phase.weights.origin += first_tap * w.step[i];
    phase.weights.step[i] *= -std::min(tap_period(axis), axis.kernel);
  }
  return phase;
}

Phase under_taps(Phase phase, const Ranges& taps) {
  for (int i = 0; i < kMaxRank; ++i) {
    phase.axes[i].kernel = taps[i].size();
    phase.axes[i].padding_low -= taps[i].begin * phase.axes[i].dilation;
  }
  phase.weights.origin = phase.weights.at(corner(taps));
  return phase;
}

Phase pointwise(Phase phase) {
  for (Axis& axis : phase.axes) axis = {.input = axis.output, .output = axis.output};
  return phase;
}

Axes largest_phase(const Problem& problem) {
  Axes axes = problem.axes;
  if (problem.operation != Operation::kBackwardData) return axes;
  for (Axis& axis : axes) {
    const int64_t taps = ceil_div(axis.kernel, tap_period(axis));
    axis = reverse(axis, 0).first;
    axis.kernel = taps;
  }
  return axes;
}

Axes largest_live_phase(const Problem& problem) {
  Axes axes = largest_phase(problem);
  const Point live = sizes(live_taps(axes));
  for (int i = 0; i < kMaxRank; ++i) {
    Axis& axis = axes[i];
    // The phases of backward-data differ in their padding.
    const int64_t most = problem.operation == Operation::kBackwardData
                             ? ceil_div(axis.input + axis.output - 1, axis.dilation)
                             : live[i];
    axis.kernel = std::clamp<int64_t>(most, 1, axis.kernel);
  }
  return axes;
}

double mean_phase(const Problem& problem) {
  const double most = volume(sizes(largest_phase(problem), &Axis::kernel));
  return std::min(1.0, problem.taps() / (count_phases(problem) * most));
}

Problem simplify(Problem problem) {
  lengthen_rows(problem);
  // Where the whole width becomes one pixel, the axis before it takes its place.
  for (int i = 0; i < problem.rank; ++i) {
    fold_width(problem);
    lengthen_rows(problem);
  }
  return problem;
}

}  // namespace jaxconv::cpu
