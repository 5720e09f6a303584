#include "cpu/pixel_list.h"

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

// The least block of an image that holds some pixels, which are counted in row-major order.
Ranges block_around(const Point& sizes, Range pixels) {
  Ranges block = all_of(sizes);
  for (int64_t i = 0, whole = volume(sizes); i < kMaxRank; whole /= sizes[i++]) {
    const int64_t first = pixels.begin, last = pixels.end - 1, part = whole / sizes[i];
    if (first / whole == last / whole) block[i] = {first % whole / part, last % whole / part + 1};
  }
  return block;
}

}  // namespace

void PixelList::clear() {
  runs_.clear();
  taps_ = {};
  size_ = 0;
}

void PixelList::add(const Phase& phase, int64_t images, Range pixels) {
  const Point image = sizes(phase.axes, &Axis::output);
  pixels = intersect(pixels, {0, images * volume(image)});
  if (pixels.empty()) return;
  run_of_pixel_.resize(std::max<size_t>(size_ + pixels.size(), run_of_pixel_.size()));
  sources_.resize(run_of_pixel_.size());
  results_.resize(run_of_pixel_.size());

  // Fewer pixels than an image has may still be the end of one and the start of the next.
  const int64_t seam = round_up(pixels.begin + 1, volume(image));
  if (pixels.size() < volume(image) && seam < pixels.end) {
    add(phase, images, {pixels.begin, seam});
    return add(phase, images, {seam, pixels.end});
  }
  const Ranges block = block_around(image, pixels);
  for (int i = 0; i < kMaxRank; ++i) list_bands(phase.axes[i], block[i], bands_[i]);
  for (const Band& depth : bands_[0]) {
    for (const Band& height : bands_[1]) {
      for (const Band& width : bands_[2]) add_run(phase, {depth, height, width}, pixels);
    }
  }
}

void PixelList::list_bands(const Axis& axis, Range outputs, std::vector<Band>& bands) {
  bands.clear();
  while (!outputs.empty()) {
    const Range taps = taps_inside(axis, outputs.begin);
    const int64_t end = std::min(end_of_taps(axis, outputs.begin, taps), outputs.end);
    if (bands.empty() || bands.back().taps != taps) bands.push_back({outputs, taps});
    bands.back().outputs.end = outputs.begin = end;
  }
}

void PixelList::add_run(const Phase& phase, const std::array<Band, kMaxRank>& bands, Range pixels) {
  const auto& [depth, height, width] = phase.axes;
  const int64_t image_size = depth.output * height.output * width.output;
  const Range images{pixels.begin / image_size, ceil_div(pixels.end, image_size)};
  const int64_t source_step = std::min(width.stride, width.input) * phase.source.step[2];
  const int64_t result_step = phase.result.step[2];
  int64_t end = size_;
  for (int64_t image = images.begin; image < images.end; ++image) {
    for (int64_t d = bands[0].outputs.begin; d < bands[0].outputs.end; ++d) {
      for (int64_t h = bands[1].outputs.begin; h < bands[1].outputs.end; ++h) {
        const int64_t row = image * image_size + (d * height.output + h) * width.output;
        const Range columns = intersect(bands[2].outputs, pixels + -row);
        if (columns.empty()) continue;
        const Point first{first_input(depth, d, bands[0].taps),
                          first_input(height, h, bands[1].taps),
                          first_input(width, columns.begin, bands[2].taps)};
        const int64_t source = phase.source.at(first, image);
        const int64_t result = phase.result.at({d, h, columns.begin}, image);
        for (int64_t i = 0; i < columns.size(); ++i, ++end) {
          sources_[end] = source + (bands[2].taps.empty() ? 0 : i * source_step);
          results_[end] = result + i * result_step;
        }
      }
    }
  }
  if (end == size_) return;

  Run run{.valid_taps{bands[0].taps, bands[1].taps, bands[2].taps}};
  if (empty(run.valid_taps)) {
    run.valid_taps = {};
  } else {
    const Strides numbers = Strides::dense(sizes(phase.axes, &Axis::kernel), 1);
    const auto& [d, h, w] = run.valid_taps;
    run.taps = {numbers.at(corner(run.valid_taps)), numbers.at({d.end - 1, h.end - 1, w.end})};
    taps_ = taps_.empty() ? run.taps : hull(taps_, run.taps);
  }
  if (runs_.empty() || runs_.back().valid_taps != run.valid_taps) runs_.push_back(run);
  std::fill(&run_of_pixel_[size_], run_of_pixel_.data() + end, runs_.size() - 1);
  runs_.back().end = size_ = end;
}

Range PixelList::tiles_under(Range taps) const {
  if (intersect(taps, taps_).empty()) return {};
  const auto misses = [=](const Run& run) { return intersect(taps, run.taps).empty(); };
  const auto first = std::find_if_not(runs_.begin(), runs_.end(), misses);
  if (first == runs_.end()) return {};
  const int64_t begin = first == runs_.begin() ? 0 : first[-1].end;
  return {begin - begin % kTileRows, std::find_if_not(runs_.rbegin(), runs_.rend(), misses)->end};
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
