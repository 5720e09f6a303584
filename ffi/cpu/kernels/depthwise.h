// Forward and backward-data for depthwise layers with few taps. Memory limits them, so they make
// one pass over it and copy nothing but the weights:
//
//   source --six pixels, in place--+
//                                  +--lane by lane--> sums --epilogue--> result
//   w ------packed-----------------+
//
// A task is a block of pixels and of channels, in one phase.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/microkernels.h"
#include "cpu/kernels/pack.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Depthwise {
 public:
  Depthwise(const Plan& plan, const Buffers& buffers)
      : plan_(plan),
        most_pixels_(most_pixels(plan.problem)),
        source_{buffers.lhs, plan.problem.dtype, plan.problem.lhs_elements()},
        w_{buffers.rhs, plan.problem.dtype, plan.problem.rhs_elements()},
        epilogue_(plan, buffers),
        panel_pitch_(plan.block.taps[2] * kDepthwiseWidth),
        panels_(
            scratch(Buffer::kPacked, ceil_div(plan.block.outputs, kDepthwiseWidth) * panel_pitch_)),
        sums_{scratch(Buffer::kSums, kTileRows * kStripWidth), kStripWidth, false} {}

  void run(int64_t task) {
    if (!start(task)) return;
    for (Range same{0, 0}; same.end < pixels_.size();) {
      same = {same.end, pixels_.end_of_window(same.end)};
      select(pixels_.window(same.begin));
      with_type(source_.dtype, [&]<class T>() {
        for (int64_t i = same.begin; i < same.end; i += kTileRows) {
          convolve<T>({i, std::min(i + kTileRows, same.end)});
        }
      });
    }
  }

 private:
  // False if the task is empty, in one of the smaller phases.
  bool start(int64_t task) {
    // Tasks that read the same pixels follow each other.
    BlockIndex index(task);
    phase_ = make_phase(plan_.problem, index.take(count_phases(plan_.problem)));
    channels_ = index.take(plan_.problem.groups, plan_.block.outputs);
    pixels_.fill(phase_, plan_.problem.batch, index.take(most_pixels_, plan_.block.pixels[2]));
    if (pixels_.size() == 0) return false;

    all_taps_ = {{0, volume(sizes(phase_.axes, &Axis::kernel))}, {0, 1}};
    list_taps(phase_, all_taps_, taps_);
    pack_panels<kDepthwiseWidth>({w_, taps_, channels_.begin}, channels_.size(), panels_,
                                 panel_pitch_);
    epilogue_.select(channels_);
    return true;
  }

  void select(const Box& window) {
    list_steps(phase_, all_taps_, window, steps_);
    // The last rows of the window are those that the row of pixels above has not read.
    const auto steps = steps_.list();
    unseen_rows_.clear();
    for (int64_t i = std::ssize(steps) - 1; i >= 0; i -= window[2].size()) {
      if (std::ssize(unseen_rows_) < phase_.axes[1].stride) unseen_rows_.push_back(steps[i].row);
    }
  }

  // A tile is read a column at a time, an order that defeats the hardware's prefetcher. So each
  // panel asks for its share of the next tile, in the order of memory.
  void prefetch_next(Range pixels, Range columns) const {
    const Range next = pixels_.tile_after(pixels);
    if (next.empty()) return;
    epilogue_.prefetch(pixels_.results(next), columns);
    const int64_t stride = phase_.axes[2].stride, spanned = kTileRows * stride;
    if (channels_.size() < plan_.problem.groups || stride > phase_.axes[2].kernel) return;
    prefetch(source_.data, source_.dtype, unseen_rows_,
             Range{columns.begin * spanned, columns.end * spanned} + pixels_.sources(next)[0]);
  }

  // The pixels have the selected window.
  template <class T>
  void convolve(Range pixels) {
    const T* const data = static_cast<const T*>(source_.data);
    const auto steps = steps_.list();
    const auto sources = pixels_.sources(pixels), results = pixels_.results(pixels);
    const auto in_place = epilogue_.in_place(results, kDepthwiseWidth);
    const int64_t reach = steps.empty() ? 0 : sources.back() + steps.back().row;
    for (int64_t first = 0; first < channels_.size(); first += kStripWidth) {
      const Range strip{first, std::min(first + kStripWidth, channels_.size())};
      for (int64_t column = strip.begin; column < strip.end; column += kDepthwiseWidth) {
        prefetch_next(pixels, {column, std::min(column + kDepthwiseWidth, strip.end)});
        const int64_t channel = channels_.begin + column;
        const auto multiply = [&](auto read) __attribute__((always_inline)) {
          depthwise_product(data + channel, read, sources, steps,
                            panels_ + column / kDepthwiseWidth * panel_pitch_,
                            in_place ? in_place->at(0, column) : sums_.at(0, column - first));
        };
        if (reach + channel + kDepthwiseWidth <= source_.size) [[likely]] {
          multiply([](const T* row, int i) { return load(row + i); });
        } else {
          multiply([&](const T* row, int i) { return source_.read_at_end<T>(row - data + i); });
        }
      }
      if (!in_place) epilogue_.write_pixels(sums_, results, strip);
    }
  }

  const Plan& plan_;
  const int64_t most_pixels_;
  const Source source_, w_;
  Epilogue epilogue_;
  const int64_t panel_pitch_;
  float* const panels_;
  const Sums sums_;

  // The task at hand.
  Phase phase_;
  Range channels_;
  PixelList pixels_;
  Chunk all_taps_;
  Offsets taps_, unseen_rows_;
  Steps steps_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
