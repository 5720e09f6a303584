#include "cpu/windows.h"

#include <tuple>

namespace jaxconv::cpu {

void PixelList::fill(const Phase& phase, int64_t images, Range pixels) {
  pixels.end =
      std::clamp(images * volume(sizes(phase.axes, &Axis::output)), pixels.begin, pixels.end);
  const int64_t width = phase.axes[2].output;
  runs_.clear();
  for (int64_t row = pixels.begin / width; !pixels.empty() && row * width < pixels.end; ++row) {
    add_row(phase, row,
            intersect({0, width}, {pixels.begin - row * width, pixels.end - row * width}));
  }
  std::ranges::sort(runs_, [](const Run& a, const Run& b) {
    return std::tie(a.window, a.result) < std::tie(b.window, b.result);
  });

  windows_.resize(pixels.size());
  sources_.resize(pixels.size());
  results_.resize(pixels.size());
  const int64_t stride = std::min(phase.axes[2].stride, phase.axes[2].input);
  const Box* window = nullptr;
  int64_t pixel = 0;
  for (const Run& run : runs_) {
    if (!window || *window != run.window) window = &run.window;
    const int64_t source_step = empty(*window) ? 0 : stride * phase.source.step[2];
    for (int64_t i = 0; i < run.count; ++i, ++pixel) {
      windows_[pixel] = window;
      sources_[pixel] = run.source + i * source_step;
      results_[pixel] = run.result + i * phase.result.step[2];
    }
  }
}

void PixelList::add_row(const Phase& phase, int64_t row, Range columns) {
  const auto& [depth, height, width] = phase.axes;
  BlockIndex index(row);
  const int64_t h = index.take(height.output), d = index.take(depth.output);
  const int64_t image = row / (height.output * depth.output);

  for (int64_t w = columns.begin; w < columns.end;) {
    Box window{taps_inside(depth, d), taps_inside(height, h), taps_inside(width, w)};
    // The window stays the same until its last tap leaves the source or an earlier tap enters.
    int64_t end = empty(window) ? w + 1 : outputs_inside(width, window[2].end - 1).end;
    if (window[2].begin > 0) {
      const int64_t earlier = (window[2].begin - 1) * width.dilation - width.padding_low;
      end = std::min(end, ceil_div(-earlier, width.stride));
    }
    end = std::min(end, columns.end);

    const Point pixel{d, h, w};
    Run run{.result = phase.result.at(pixel, image), .count = end - w};
    if (!empty(window)) {
      Point first;
      for (int i = 0; i < kMaxRank; ++i) {
        const Axis& axis = phase.axes[i];
        first[i] = pixel[i] * axis.stride + window[i].begin * axis.dilation - axis.padding_low;
      }
      run.window = window;
      run.source = phase.source.at(first, image);
    }
    runs_.push_back(run);
    w = end;
  }
}

void list_steps(const Phase& phase, const Chunk& chunk, const Box& window, Steps& steps) {
  const auto& [depth, height, width] = phase.axes;
  const int64_t inputs = chunk.inputs.size();
  // Taps along a row make one step if they read adjacent memory, as they do in a stem.
  const bool adjacent = width.dilation == 1 && phase.source.step[2] == inputs;
  steps.clear();
  for (int64_t d = window[0].begin; d < window[0].end; ++d) {
    for (int64_t h = window[1].begin; h < window[1].end; ++h) {
      const int64_t row = (d * height.kernel + h) * width.kernel;
      const Range taps = intersect(window[2], {chunk.taps.begin - row, chunk.taps.end - row});
      const int64_t together = adjacent ? taps.size() : 1;
      for (int64_t w = taps.begin; w < taps.end; w += together) {
        const Point distance{(d - window[0].begin) * depth.dilation,
                             (h - window[1].begin) * height.dilation,
                             (w - window[2].begin) * width.dilation};
        steps.add(phase.source.at(distance) + chunk.inputs.begin,
                  (row + w - chunk.taps.begin) * inputs, together * inputs);
      }
    }
  }
}

void list_taps(const Phase& phase, const Chunk& chunk, Offsets& offsets) {
  offsets.clear();
  for (int64_t tap = chunk.taps.begin; tap < chunk.taps.end; ++tap) {
    const Box at = BlockIndex(tap).take(sizes(phase.axes, &Axis::kernel), {1, 1, 1});
    offsets.push_back(phase.weights.at(corner(at)));
  }
}

}  // namespace jaxconv::cpu
