#include "cpu/halo.h"

#include <numeric>
#include <utility>

namespace jaxconv::cpu {

HaloAxis::HaloAxis(const Axis& axis, int64_t outputs, int64_t taps) {
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  period_ = axis.stride / common;
  shift_ = std::min(axis.dilation / common, outputs);
  segments_ = std::min(period_, taps);
  segment_size_ = outputs + (ceil_div(taps, period_) - 1) * shift_;
  unbroken_ = shift_ < outputs ? segment_size_ : outputs;
}

void HaloAxis::list(const Axis& axis, PadMode mode, int64_t step, Offsets& offsets) const {
  offsets.assign(size(), kOutside);
  int64_t* slots = offsets.data();
  for (int64_t segment = 0; segment < segments_; ++segment) {
    for (int64_t run = 0; run * unbroken_ < segment_size_; ++run, slots += unbroken_) {
      const int64_t first = (segment + run * period_) * axis.dilation - axis.padding_low;
      const Range real = inside(first, axis.stride, unbroken_, axis.input);
      for (int64_t i = real.begin; i < real.end; ++i) slots[i] = (first + i * axis.stride) * step;
      for (int64_t i = 0; mode != PadMode::kConstant && i < unbroken_; ++i) {
        if (slots[i] < 0) slots[i] = repeated(first + i * axis.stride, axis.input, mode) * step;
      }
    }
  }
}

void Halo::shape(const Axes& axes, const Point& outputs, const Point& taps, int64_t images) {
  for (int i = 0; i < kMaxRank; ++i) axes_[i] = HaloAxis(axes[i], outputs[i], taps[i]);
  slots_ = Strides::dense({axes_[0].size(), axes_[1].size(), axes_[2].size()}, images);
}

std::vector<Chain> Halo::chains(int64_t taps, int64_t distance) const {
  const HaloAxis& row = axes_[2];
  std::vector<int64_t> tap_in_slot(row.size(), -1);
  for (int64_t tap = 0; tap < taps; ++tap) tap_in_slot[row.slot(tap)] = tap;

  std::vector<Chain> chains;
  for (int64_t first = 0; first < row.size(); ++first) {
    Chain chain{};
    for (int64_t slot = first;
         slot < row.size() && tap_in_slot[slot] >= 0 && chain.length < kMaxChain;
         slot += distance) {
      chain.taps[chain.length++] = std::exchange(tap_in_slot[slot], -1);
    }
    if (chain.length > 0) chains.push_back(chain);
  }
  std::ranges::stable_sort(chains, {}, &Chain::length);
  return chains;
}

void Halo::list(const Phase& phase, Offsets& offsets, const PadModes& modes) {
  for (int i = 0; i < kMaxRank; ++i)
    axes_[i].list(phase.axes[i], modes[i], phase.source.step[i], along_[i]);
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
