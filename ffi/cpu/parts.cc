#include "cpu/parts.h"

namespace jaxconv::cpu {
namespace {

// The first i in the range that is not `before`. Whatever the numbers are, it stays in the range.
int64_t bisect(Range range, auto before) {
  while (!range.empty()) {
    const int64_t middle = range.begin + range.size() / 2;
    range = before(middle) ? Range{middle + 1, range.end} : Range{range.begin, middle};
  }
  return range.begin;
}

Range segment_around(const float* numbers, int64_t length, int64_t position) {
  const float own = numbers[position];
  return {bisect({0, position}, [=](int64_t i) { return numbers[i] != own; }),
          bisect({position + 1, length}, [=](int64_t i) { return numbers[i] == own; })};
}

// The state comes before the first segment, and belongs to it.
Range after_state(Range segment, int64_t frames) {
  return {segment.begin == 0 ? 0 : segment.begin + frames, segment.end + frames};
}

}  // namespace

Segments::Segments(const Problem& problem, const Operands& operands, const Buffers& buffers)
    : numbers_(static_cast<const float*>(buffers.fused[kSegments])),
      axis_(kMaxRank - problem.rank),
      length_(operands.lhs.size[axis_]),
      source_frames_(operands.lhs.low[axis_]),
      output_frames_(operands.rhs.low[axis_]) {}

void Segments::cut(const Box& box, Parts& parts) const {
  parts.clear();
  if (!numbers_) return parts.push_back({box});
  for (int64_t image = box.images.begin; image < box.images.end; ++image) {
    for (Range rest = box.pixels[axis_]; !rest.empty();) {
      const Range segment = segment_around(numbers_ + image * length_, length_,
                                           std::max<int64_t>(rest.begin - output_frames_, 0));
      Part part{{{image, image + 1}, box.pixels}};
      part.box.pixels[axis_] = intersect(rest, after_state(segment, output_frames_));
      part.sources[axis_] = after_state(segment, source_frames_);
      parts.push_back(part);
      rest.begin = part.box.pixels[axis_].end;
    }
  }
}

Part peel(Part part, const Operand& source, const Axes& axes, Parts& edges) {
  for (int i = 0; i < kMaxRank && !empty(part.box.pixels); ++i) {
    const Axis& axis = axes[i];
    const Range all = part.box.pixels[i];
    // The first output for which this position of its window is at `position` or after it.
    const auto reaching = [&](int64_t position, int64_t in_window) {
      const int64_t way = std::max<int64_t>(position + axis.padding_low - in_window, 0);
      return std::clamp(ceil_div(way, axis.stride), all.begin, all.end);
    };
    Range inner = all;
    if (source.low[i] > 0) inner.begin = reaching(source.low[i], 0);
    if (source.high[i] > 0) {
      inner.end =
          std::max(inner.begin, reaching(source.low[i] + source.size[i], axis.window() - 1));
    }
    for (Range edge : {Range{all.begin, inner.begin}, Range{inner.end, all.end}}) {
      part.box.pixels[i] = edge;
      if (!edge.empty()) edges.push_back(part);
    }
    part.box.pixels[i] = inner;
  }
  return part;
}

}  // namespace jaxconv::cpu
