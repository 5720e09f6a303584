// Which pixels and taps meet. Nothing here touches data or depends on the instruction set.
#pragma once

#include <algorithm>
#include <vector>

#include "core/problem.h"

namespace jaxconv::cpu {

using Axes = std::array<Axis, kMaxRank>;
using Point = std::array<int64_t, kMaxRank>;

// Where some rows of a tensor start, in elements. A negative one stands for a row of zeros.
using Offsets = std::vector<int64_t>;

struct Range {
  int64_t begin = 0, end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range operator+(int64_t shift) const { return {begin + shift, end + shift}; }
  auto operator<=>(const Range&) const = default;
};

inline constexpr Range kAll{0, int64_t{1} << 60};  // Of any axis.

inline Range intersect(Range a, Range b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

inline Range hull(Range a, Range b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }

inline int64_t modulo(int64_t value, int64_t modulus) {
  return (value % modulus + modulus) % modulus;
}

// One of `parts` nearly equal parts of [0, size).
inline Range share_of(int64_t size, int64_t part, int64_t parts) {
  const auto start = [=](int64_t i) { return size / parts * i + size % parts * i / parts; };
  return {start(part), start(part + 1)};
}

// A block of pixels or of taps: a range on each axis.
using Ranges = std::array<Range, kMaxRank>;

inline bool empty(const Ranges& ranges) {
  return ranges[0].empty() || ranges[1].empty() || ranges[2].empty();
}
inline Ranges intersect(const Ranges& a, const Ranges& b) {
  return {intersect(a[0], b[0]), intersect(a[1], b[1]), intersect(a[2], b[2])};
}
inline bool contains(const Ranges& ranges, const Point& point) {
  const auto along = [&](int i) { return ranges[i].begin <= point[i] && point[i] < ranges[i].end; };
  return along(0) && along(1) && along(2);
}
inline Point sizes(const Ranges& ranges) {
  return {ranges[0].size(), ranges[1].size(), ranges[2].size()};
}
inline Ranges all_of(const Point& sizes) { return {{{0, sizes[0]}, {0, sizes[1]}, {0, sizes[2]}}}; }
inline Point corner(const Ranges& ranges) {
  return {ranges[0].begin, ranges[1].begin, ranges[2].begin};
}
inline int64_t volume(const Point& sizes) { return sizes[0] * sizes[1] * sizes[2]; }
inline Point sizes(const Axes& axes, int64_t Axis::* size) {
  return {axes[0].*size, axes[1].*size, axes[2].*size};
}

// The same pixels of some images.
struct Box {
  Range images;
  Ranges pixels;
  int64_t place = 0;  // Its number among the boxes of those images.
};

// The smallest block that holds both.
Ranges hull(const Ranges& a, const Ranges& b);

// The i below `count` for which first + i * step lies in [0, size).
Range inside(int64_t first, int64_t step, int64_t count, int64_t size);

// The taps of one output, and the outputs of one tap, that read the input and not its padding.
Range taps_inside(const Axis& axis, int64_t output);
Range outputs_inside(const Axis& axis, int64_t tap);

// The taps outside these read nothing but padding, as most do if the kernel outgrows the input.
Ranges live_taps(const Axes& axes);

// From the input of the first valid tap to that of another.
inline Point distance(const Axes& axes, const Ranges& valid_taps, const Point& tap) {
  const auto along = [&](int i) { return (tap[i] - valid_taps[i].begin) * axes[i].dilation; };
  return {along(0), along(1), along(2)};
}

// Takes a flat index apart into one block on each axis, the fastest axis first.
class BlockIndex {
 public:
  explicit BlockIndex(int64_t index) : rest_(index) {}

  int64_t take(int64_t count) {
    const int64_t digit = rest_ % count;
    rest_ /= count;
    return digit;
  }
  Range take(int64_t size, int64_t block) {
    const int64_t begin = take(ceil_div(size, block)) * block;
    return {begin, std::min(begin + block, size)};
  }
  Ranges take(const Point& sizes, const Point& block) {
    Ranges ranges;
    for (int i = kMaxRank - 1; i >= 0; --i) ranges[i] = take(sizes[i], block[i]);
    return ranges;
  }

 private:
  int64_t rest_;
};

inline int64_t count_blocks(const Point& sizes, const Point& block) {
  return volume(
      {ceil_div(sizes[0], block[0]), ceil_div(sizes[1], block[1]), ceil_div(sizes[2], block[2])});
}

// Maps a position to an offset in a tensor.
struct Strides {
  int64_t origin = 0;
  int64_t image_step = 0;
  Point step{};

  static Strides dense(const Point& sizes, int64_t elements_per_point);

  int64_t across(const Point& way) const {
    return way[0] * step[0] + way[1] * step[1] + way[2] * step[2];
  }
  int64_t at(const Point& point, int64_t image = 0) const {
    return origin + image * image_step + across(point);
  }
};

// Lists the points of a block in row-major order, with the images innermost.
void list_offsets(const Strides& strides, const Ranges& ranges, Range images, Offsets& offsets);

// Some rows of a tensor that lie evenly apart. A negative offset stands for rows of zeros.
struct Streak {
  int64_t offset, count;
};

// Offsets in short, for rows so narrow that to list them would take longer than to copy them.
struct Streaks {
  int64_t step = 0;  // From one row of a streak to the next.
  std::vector<Streak> list;

  void restart(int64_t new_step) { step = new_step, list.clear(); }
  void add(Streak next);  // Lengthens the last one where it can.
};

// Lists the points of a block of one image, from its corner on.
void list_streaks(const Strides& strides, const Point& sizes, Streaks& streaks);

// The channels of an operation. `inputs` and `outputs` count those of one group, on the side that
// is read and the side that is written, so backward-data swaps them.
struct Channels {
  int64_t groups, inputs, outputs;
  int64_t input_step, output_step, group_step;  // In w.

  explicit Channels(const Problem& problem);

  int64_t all_outputs() const { return groups * outputs; }
  int64_t weight(int64_t group, int64_t input, int64_t output) const {
    return group * group_step + input * input_step + output * output_step;
  }
};

// A part of the result that is a plain forward convolution of the source, x or dy.
//
// Forward has one phase. Backward-data has one for each remainder of the position in dx by the
// stride: those positions meet the same taps, which run over dy in reverse and with stride 1.
struct Phase {
  Axes axes;  // `kernel` is zero if no tap reaches this phase.
  Strides source, weights, result;
};

// With a stride beyond the kernel's size, no tap reaches some phases of dx. Unless a step changes
// their zeros, they are not counted as phases, and the whole result must be cleared beforehand.
bool skips_phases(const Problem& problem);

int64_t count_phases(const Problem& problem);
Phase make_phase(const Problem& problem, int64_t index);

// The same outputs under some of their taps.
Phase under_taps(Phase phase, const Ranges& taps);
inline Phase under_live_taps(const Phase& phase) {
  return under_taps(phase, live_taps(phase.axes));
}

// The part of a box that a phase has.
inline Box within(const Phase& phase, Box box) {
  for (int i = 0; i < kMaxRank; ++i) {
    box.pixels[i] = intersect(box.pixels[i], {0, phase.axes[i].output});
  }
  return box;
}

// Reads the result of a phase as the source of a 1x1 convolution. That is how a weight gradient
// reads dy.
Phase pointwise(Phase phase);

bool is_pointwise(const Axis& axis);

// Sizes that no phase exceeds.
Axes largest_phase(const Problem& problem);
Axes largest_live_phase(const Problem& problem);  // Likewise, under their live taps.
inline int64_t most_pixels(const Problem& problem) {
  return problem.batch * volume(sizes(largest_phase(problem), &Axis::output));
}

// The taps of the average phase, over those of the largest.
double mean_phase(const Problem& problem);

// The same memory read as a problem that suits the kernels better. A bias and a scale repeat along
// the new channels.
Problem simplify(Problem problem);

}  // namespace jaxconv::cpu
