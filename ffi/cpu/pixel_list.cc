#include "cpu/pixel_list.h"

#include <tuple>

namespace jaxconv::cpu {
namespace {

// Where the first tap inside the source reads.
int64_t first_input(const Axis& axis, int64_t output, Range taps) {
  return taps.empty() ? 0 : output * axis.stride + taps.begin * axis.dilation - axis.padding_low;
}

// The first output after this one that may have other taps.
int64_t end_of_taps(const Axis& axis, int64_t output, Range taps) {
  if (taps.empty()) return output + 1;
  // They stay the same until the last one leaves the source or an earlier one enters.
  const int64_t leaves = outputs_inside(axis, taps.end - 1).end;
  if (taps.begin == 0) return leaves;
  const int64_t earlier = (taps.begin - 1) * axis.dilation - axis.padding_low;
  return std::min(leaves, ceil_div(-earlier, axis.stride));
}

}  // namespace

void PixelList::clear() {
  runs_.clear();
  size_ = 0;
}

void PixelList::add(const Phase& phase, int64_t images, Range pixels) {
  pixels.end =
      std::clamp(images * volume(sizes(phase.axes, &Axis::output)), pixels.begin, pixels.end);
  const int64_t width = phase.axes[2].output;
  rows_.clear();
  for (int64_t row = pixels.begin / width; !pixels.empty() && row * width < pixels.end; ++row) {
    add_row(phase, row, intersect({0, width}, pixels + -row * width));
  }
  const auto taps_of = [](const Row& row) { return std::tie(row.depth_taps, row.height_taps); };
  std::ranges::sort(rows_, {}, [](const Row& row) {
    return std::tie(row.depth_taps, row.height_taps, row.result);
  });

  size_ += pixels.size();
  run_of_pixel_.resize(std::max<size_t>(size_, run_of_pixel_.size()));
  sources_.resize(run_of_pixel_.size());
  results_.resize(run_of_pixel_.size());
  for (auto first = rows_.begin(), end = first; first != rows_.end(); first = end) {
    while (end != rows_.end() && taps_of(*end) == taps_of(*first)) ++end;
    add_runs(phase, {first, end});
  }
}

void PixelList::add_row(const Phase& phase, int64_t row, Range columns) {
  const auto& [depth, height, width] = phase.axes;
  BlockIndex index(row);
  const int64_t h = index.take(height.output), d = index.take(depth.output);
  const int64_t image = row / (height.output * depth.output);
  const Range depth_taps = taps_inside(depth, d), height_taps = taps_inside(height, h);
  const Point first{first_input(depth, d, depth_taps), first_input(height, h, height_taps), 0};
  rows_.push_back({depth_taps, height_taps, phase.result.at({d, h, 0}, image),
                   phase.source.at(first, image), columns});
}

// The rows have the same taps in depth and height, so each stretch of columns is one run.
void PixelList::add_runs(const Phase& phase, std::span<const Row> rows) {
  const Axis& width = phase.axes[2];
  Range all = rows[0].columns;
  for (const Row& row : rows) all = hull(all, row.columns);

  for (Range same{0, all.begin}; same.end < all.end;) {
    const Range taps = taps_inside(width, same.end);
    same = {same.end, end_of_taps(width, same.end, taps)};
    const int64_t source_step = std::min(width.stride, width.input) * phase.source.step[2];
    const int64_t result_step = phase.result.step[2];
    const int64_t begin = runs_.empty() ? 0 : runs_.back().end;
    int64_t end = begin;
    for (const Row& row : rows) {
      const Range columns = intersect(row.columns, same);
      if (columns.empty()) continue;
      int64_t source = row.source + first_input(width, columns.begin, taps) * phase.source.step[2];
      int64_t result = row.result + columns.begin * result_step;
      for (int64_t i = 0; i < columns.size(); ++i, source += source_step, result += result_step) {
        sources_[end] = source;
        results_[end++] = result;
      }
    }
    if (end == begin) continue;
    Ranges valid_taps{rows[0].depth_taps, rows[0].height_taps, taps};
    if (empty(valid_taps)) valid_taps = {};
    if (runs_.empty() || runs_.back().valid_taps != valid_taps) runs_.push_back({valid_taps});
    runs_.back().end = end;
    std::fill(&run_of_pixel_[begin], run_of_pixel_.data() + end, runs_.size() - 1);
  }
}

void list_steps(const Phase& phase, const Chunk& chunk, const Ranges& valid_taps, Steps& steps) {
  const auto& [depth, height, width] = phase.axes;
  const int64_t inputs = chunk.inputs.size();
  // Taps along a row make one step if they read adjacent memory, as they do in a stem.
  const bool adjacent = width.dilation == 1 && phase.source.step[2] == inputs;
  steps.clear();
  for (int64_t d = valid_taps[0].begin; d < valid_taps[0].end; ++d) {
    for (int64_t h = valid_taps[1].begin; h < valid_taps[1].end; ++h) {
      const int64_t row = (d * height.kernel + h) * width.kernel;
      const Range taps = intersect(valid_taps[2], {chunk.taps.begin - row, chunk.taps.end - row});
      const int64_t together = adjacent ? taps.size() : 1;
      for (int64_t w = taps.begin; w < taps.end; w += together) {
        steps.add(
            phase.source.across(distance(phase.axes, valid_taps, {d, h, w})) + chunk.inputs.begin,
            (row + w - chunk.taps.begin) * inputs, together * inputs);
      }
    }
  }
}

void list_taps(const Phase& phase, const Chunk& chunk, Offsets& offsets) {
  offsets.clear();
  for (int64_t tap = chunk.taps.begin; tap < chunk.taps.end; ++tap) {
    const Ranges at = BlockIndex(tap).take(sizes(phase.axes, &Axis::kernel), {1, 1, 1});
    offsets.push_back(phase.weights.at(corner(at)));
  }
}

}  // namespace jaxconv::cpu
