#include "cpu/halo.h"

#include <numeric>

namespace jaxconv::cpu {

HaloAxis::HaloAxis(const Axis& axis, int64_t outputs, int64_t taps) {
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  period_ = axis.stride / common;
  shift_ = std::min(axis.dilation / common, outputs);
  segments_ = std::min(period_, taps);
  segment_size_ = outputs + (ceil_div(taps, period_) - 1) * shift_;
  unbroken_ = shift_ < outputs ? segment_size_ : outputs;
}

void HaloAxis::list(const Axis& axis, PadMode mode, int64_t step, Streaks& streaks) const {
  streaks.restart(std::min(axis.stride, axis.input) * step);
  for (int64_t segment = 0; segment < segments_; ++segment) {
    for (int64_t run = 0; run * unbroken_ < segment_size_; ++run) {
      const int64_t first = (segment + run * period_) * axis.dilation - axis.padding_low;
      const auto add_padding = [&](Range slots) {
        if (mode == PadMode::kConstant) return streaks.add({kOutside, slots.size()});
        for (int64_t i = slots.begin; i < slots.end; ++i) {
          streaks.add({repeated(first + i * axis.stride, axis.input, mode) * step, 1});
        }
      };
      const Range real = inside(first, axis.stride, unbroken_, axis.input);
      add_padding({0, real.begin});
      if (!real.empty()) streaks.add({(first + real.begin * axis.stride) * step, real.size()});
      add_padding({real.end, unbroken_});
    }
  }
}

std::vector<Chain> HaloAxis::chains(int64_t taps, int64_t distance) const {
  // Within a segment, taps this far apart are neighbours in a chain.
  const int64_t link = distance % shift_ == 0 ? distance / shift_ * period_ : taps;
  std::vector<Chain> chains;
  for (int64_t start = 0; start < taps; start += kMaxChain * link) {
    for (int64_t first = start; first < std::min(start + link, taps); ++first) {
      Chain& chain = chains.emplace_back();
      for (int64_t tap = first; tap < taps && chain.length < kMaxChain; tap += link) {
        chain.taps[chain.length++] = tap;
      }
    }
  }
  std::ranges::stable_sort(chains, {}, &Chain::length);
  return chains;
}

void Halo::shape(const Axes& axes, const Point& outputs, const Point& taps, int64_t images) {
  for (int i = 0; i < kMaxRank; ++i) axes_[i] = HaloAxis(axes[i], outputs[i], taps[i]);
  slots_ = Strides::dense({axes_[0].size(), axes_[1].size(), axes_[2].size()}, images);
}

void Halo::list_along(int axis, const Phase& phase, const PadModes& modes) {
  axes_[axis].list(phase.axes[axis], modes[axis], phase.source.step[axis], streaks_);
  along_[axis].resize(axes_[axis].size());
  int64_t* slot = along_[axis].data();
  for (const auto [offset, count] : streaks_.list) {
    for (int64_t i = 0; i < count; ++i) *slot++ = offset < 0 ? offset : offset + i * streaks_.step;
  }
}

void Halo::list(const Phase& phase, Streaks& streaks, const PadModes& modes) {
  list_along(0, phase, modes), list_along(1, phase, modes);
  axes_[2].list(phase.axes[2], modes[2], phase.source.step[2], streaks_);
  streaks.restart(streaks_.step);
  for (int64_t d : along_[0]) {
    for (int64_t h : along_[1]) {
      for (const auto [offset, count] : streaks_.list) {
        streaks.add({phase.source.origin + d + h + offset, count});
      }
    }
  }
}

void Halo::list(const Phase& phase, Offsets& offsets, const PadModes& modes) {
  for (int i = 0; i < kMaxRank; ++i) list_along(i, phase, modes);
  offsets.resize(size());
  const int64_t images = slots_.step[2], width = along_[2].size();
  const int64_t* columns = along_[2].data();
  int64_t* row = offsets.data();
  for (int64_t d : along_[0]) {
    for (int64_t h : along_[1]) {
      for (int64_t n = 0; n < images; ++n) {
        const int64_t first = phase.source.at({}, n) + d + h;
        for (int64_t w = 0; w < width; ++w) row[w * images + n] = first + columns[w];
      }
      row += width * images;
    }
  }
}

}  // namespace jaxconv::cpu
