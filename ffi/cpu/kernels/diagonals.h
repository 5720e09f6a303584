// The weights of small groups with as many inputs as outputs, in the order that needs no shuffle
// while the taps are summed. Lane i of the source meets output i ^ turn of its group:
//
//   input          a     b     c     d
//   turn 0       a->A  b->B  c->C  d->D
//   turn 1       a->B  b->A  c->D  d->C      Each row is a diagonal: one vector for each tap.
//   turn 2       a->C  b->D  c->A  d->B
//   turn 3       a->D  b->C  c->B  d->A
//
// A depthwise layer has one turn. No lane ever meets another group, so neither does a NaN.
#pragma once

#include "cpu/kernels/elements.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Diagonals {
 public:
  explicit Diagonals(const Problem& problem)
      : channels_(problem),
        turns_(channels_.inputs),
        taps_(problem.taps()),
        tap_step_(problem.w_elements() / taps_) {
    for (int turn = 0; turn < turns_; ++turn) {
      for (int i = 0; i < kLanes; ++i) {
        lanes_[turn][i] = channels_.weight(i / turns_, i % turns_, (i ^ turn) % turns_);
      }
    }
  }

  int turns() const { return turns_; }

  // Floats from one diagonal to the next. They are ordered by vector of outputs, then turn.
  int64_t pitch() const { return taps_ * kLanes; }
  int64_t floats(int64_t channels) const {
    return round_up(channels, kDiagonalsAtOnce * kLanes) * turns_ * taps_;
  }
  // Where in a diagonal the tap at this offset of w lies.
  int64_t place_of(int64_t offset) const { return offset / tap_step_ * kLanes; }

  void pack(const Source& w, Range channels, float* packed) const {
    with_type(w.dtype, [&]<class T>() {
      each_vector(channels, packed, [&](float* vector, int64_t offset, auto lanes) {
        if (turns_ == 1) return store(vector, w.read<T>(offset));
        T elements[kLanes] = {};
        const T* const from = static_cast<const T*>(w.data) + offset;
        for (size_t i = 0; i < lanes.size(); ++i) elements[i] = from[lanes[i]];
        store(vector, load(elements));
      });
    });
  }

  template <class T>
  void unpack(float* packed, Range channels, T* dw) const {
    each_vector(channels, packed, [&](float* vector, int64_t offset, auto lanes) {
      if (turns_ == 1 && lanes.size() == kLanes) return store(dw + offset, load(vector));
      T elements[kLanes];
      store(elements, load(vector));
      for (size_t i = 0; i < lanes.size(); ++i) dw[offset + lanes[i]] = elements[i];
    });
  }

 private:
  // Calls body(vector, offset, lanes): lane i of the vector is element offset + lanes[i] of w.
  [[gnu::always_inline]] void each_vector(Range channels, float* vector, auto body) const {
    for (int64_t first = channels.begin; first < channels.end; first += kLanes) {
      const int64_t offset = channels_.weight(first / turns_, 0, 0);
      const size_t count = std::min<int64_t>(channels.end - first, kLanes);
      for (int turn = 0; turn < turns_; ++turn) {
        for (int64_t tap = 0; tap < taps_; ++tap, vector += kLanes) {
          body(vector, offset + tap * tap_step_, std::span(lanes_[turn], count));
        }
      }
    }
  }

  const Channels channels_;
  const int turns_;
  const int64_t taps_, tap_step_;
  int64_t lanes_[kLanes][kLanes];
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
