// Packing for vectors whose lanes belong to different groups.
#pragma once

#include "cpu/kernels/pack.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Picks one column of a row for each lane.
class LanePicker {
 public:
  explicit LanePicker(auto column_of) {
    for (int i = 0; i < kLanes; ++i) columns_[i] = column_of(i);
    least_ = std::ranges::min(columns_);
    close_ = std::ranges::max(columns_) - least_ < kLanes;
    for (int i = 0; i < kLanes; ++i) lanes_[i] = columns_[i] - least_;
  }

  // One vector for each row. The source has no columns before `first_column`.
  [[gnu::noinline]] void pack(const Source source, std::span<const int64_t> rows, float* to,
                              int64_t first_column = 0) const {
    with_type(source.dtype, [&]<class T>() {
      if (!close_) return gather(static_cast<const T*>(source.data), rows, to, first_column);
      const Ints lanes = load_as<Ints>(lanes_);
      const int64_t least = least_ - first_column;
      for (int64_t row : rows) {
        store(to, row < 0 ? Vector{} : permute(source.read<T>(row + least), lanes));
        to += kLanes;
      }
    });
  }

 private:
  template <class T>
  void gather(const T* data, std::span<const int64_t> rows, float* to, int64_t first_column) const {
    for (int64_t row : rows) {
      T elements[kLanes] = {};
      if (row >= 0) {
        for (int i = 0; i < kLanes; ++i) elements[i] = data[row + columns_[i] - first_column];
      }
      store(to, load(elements));
      to += kLanes;
    }
  }

  int64_t columns_[kLanes], least_;
  bool close_;  // One vector holds them all, in these lanes.
  int32_t lanes_[kLanes];
};

// For each vector of outputs and each input, packs a plane that holds that input of each lane's
// group. No lane then needs anything from another.
class GroupPacker {
 public:
  void select(const Channels& channels, Range inputs, Range outputs) {
    const auto first_input = [&](int64_t output) {
      return output / channels.outputs * channels.inputs;
    };
    columns_ = {first_input(outputs.begin) + inputs.begin,
                first_input(outputs.end - 1) + inputs.end};
    pickers_.clear();
    if (channels.inputs == 1 && channels.outputs == 1) return;
    for (int64_t first = outputs.begin; first < outputs.end; first += kLanes) {
      for (int64_t input = inputs.begin; input < inputs.end; ++input) {
        pickers_.emplace_back(
            [&](int lane) { return first_input(std::min(first + lane, outputs.end - 1)) + input; });
      }
    }
  }

  // The channels of the source that it reads.
  Range columns() const { return columns_; }

  void pack(const Loaded& loaded, std::span<const int64_t> rows, float* to, int64_t pitch) const {
    const auto& [source, first_channel] = loaded;
    const Range columns = columns_ + -first_channel;
    if (pickers_.empty())
      return pack_panels<kLanes>({source, rows, columns.begin}, columns.size(), to, pitch);
    // A few rows at a time, which stay in the first cache for all the planes.
    constexpr size_t kBatch = 32;
    for (size_t first = 0; first < rows.size(); first += kBatch) {
      const auto batch = rows.subspan(first, std::min(kBatch, rows.size() - first));
      const auto next =
          rows.subspan(first + batch.size(), std::min(kBatch, rows.size() - first - batch.size()));
      const size_t share = ceil_div(next.size(), pickers_.size());
      for (size_t i = 0; i < pickers_.size(); ++i) {
        if (i * share < next.size()) {
          prefetch(source.data, source.dtype,
                   next.subspan(i * share, std::min(share, next.size() - i * share)), columns);
        }
        pickers_[i].pack(source, batch, to + i * pitch + first * kLanes, first_channel);
      }
    }
  }

 private:
  Range columns_;
  std::vector<LanePicker> pickers_;  // None if the planes are the columns as they lie.
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
