// The outer product of pairs by AMX. Its rows must lie evenly apart, so five tiles are first copied
// to a stack in the first cache, with zeros between their steps. Then each 16 terms take four loads
// and four multiplications:
//
//                          panel
//                    +-------+-------+
//                    | left  | right |   16 pairs
//         +--------+ +-------+-------+
//   stack | top    | | sums  | sums  |   15 rows
//         | bottom | | sums  | sums  |   15 rows
//         +--------+ +-------+-------+
#pragma once

#include "cpu/kernels/amx.h"
#include "cpu/kernels/elements.h"
#include "cpu/kernels/microkernels.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Stack {
 public:
  Stack() {
    amx::Shapes shapes;
    for (int i = 0; i <= amx::kRight; ++i) {
      shapes.row_bytes[i] = sizeof(Vector), shapes.rows[i] = i < amx::kLeft ? kHalf : kStackTerms;
    }
    amx::configure(shapes);
  }
  Stack(const Stack&) = delete;
  ~Stack() { amx::release(); }

  // For panels with so many terms, and zeros after them up to a multiple of kStackTerms.
  void clear(int64_t terms) {
    terms_ = round_up(terms, kStackTerms), pitch_ = spread_pitch(terms_);
    data_ = scratch(Buffer::kStack, kStackRows * pitch_);
    height_ = 0;
    used_ = {terms_, 0};
  }

  [[gnu::noinline]] void push(const Tile& tile) {
    float* const first = data_ + height_ * pitch_;
    const int64_t pitch = pitch_;
    const auto write = [=](int64_t term, auto value) JAXCONV_INLINED {
      JAXCONV_UNROLL
      for (int r = 0; r < kTileRows; ++r) store(first + r * pitch + term, value(r));
    };
    int64_t done = 0;
    const auto zero_until = [&](int64_t end) JAXCONV_INLINED {
      for (; done < end; done += kLanes) {
        JAXCONV_UNROLL
        for (int r = 0; r < kTileRows; ++r)
          SomeLanes(end - done).store(first + r * pitch + done, Vector{});
      }
    };
    const Tile from = tile;
    for (const Step step : from.steps) {
      zero_until(step.packed);
      int64_t i = 0;
      for (; i + kLanes <= step.length; i += kLanes) {
        write(step.packed + i,
              [&](int r) JAXCONV_INLINED { return load(from.rows[r] + step.row + i); });
      }
      if (const SomeLanes rest(step.length - i); i < step.length) {
        JAXCONV_UNROLL
        for (int r = 0; r < kTileRows; ++r)
          rest.store(first + r * pitch + step.packed + i, rest.load(from.rows[r] + step.row + i));
      }
      done = step.packed + step.length;
    }
    if (!from.steps.empty()) used_ = hull(used_, {from.steps[0].packed, done});
    zero_until(terms_);
    height_ += kTileRows;
  }

  bool has_terms() const { return !used_.empty(); }

  // With some columns, the first of which starts a panel. It may write all kStackRows rows of sums.
  void multiply(const Panels& panels, Range columns, Sums sums, Queue& ahead) const {
    for (int64_t column = columns.begin; column < columns.end; column += 2 * kLanes) {
      const float* const panel = panels.from(column / kPanelWidth).data + column % kPanelWidth;
      with_constant<2>(ceil_div(height_, kHalf), [&]<int kHalves>() {
        with_constant<2>(ceil_div(columns.end - column, kLanes), [&]<int kVectors>() {
          ahead = multiply<kHalves, kVectors>(panel, sums.at(0, column), ahead);
        });
      });
    }
  }

  // Does nothing but multiply and add, and returns how many operations that were.
  double spin(int64_t rounds) const {
    for (int64_t round = 0; round < rounds; ++round) multiply_add<2, 2>();
    return 4.0 * rounds * kStackRows * kStackTerms * 2 * kLanes;
  }

 private:
  static constexpr int kHalf = kStackRows / 2;
  template <int kHalves, int kVectors>
  [[gnu::always_inline]] static void multiply_add() {
    amx::for_each_sums<kHalves, kVectors>([]<int kSums, int h, int v>() JAXCONV_INLINED {
      amx::multiply_add<kSums, amx::kTop + h, amx::kLeft + v>();
    });
  }

  template <int kHalves, int kVectors>
  [[gnu::always_inline]] Queue multiply(const float* panel, Sums sums, Queue ahead) const {
    const int64_t pitch = pitch_, end = used_.end;
    const float *const top = data_, *const bottom = top + kHalf * pitch;
    amx::for_each_sums<kHalves, kVectors>([&]<int kSums, int h, int v>() JAXCONV_INLINED {
      if (!sums.add) return amx::zero<kSums>();
      amx::load<kSums>(sums.at(h * kHalf, v * kLanes).data, sums.pitch);
    });
    for (int64_t i = used_.begin / kStackTerms * kStackTerms; i < end; i += kStackTerms) {
      amx::load<amx::kTop>(top + i, pitch);
      amx::stream<amx::kLeft>(panel + i * kPanelWidth, kPanelWidth);
      if (kVectors > 1) amx::stream<amx::kRight>(panel + i * kPanelWidth + kLanes, kPanelWidth);
      if (kHalves > 1) amx::load<amx::kBottom>(bottom + i, pitch);
      multiply_add<kHalves, kVectors>();
      ahead.ask(4);
    }
    ahead.ask(kStackRows);
    amx::for_each_sums<kHalves, kVectors>([&]<int kSums, int h, int v>() JAXCONV_INLINED {
      amx::store<kSums>(sums.at(h * kHalf, v * kLanes).data, sums.pitch);
    });
    return ahead;
  }

  float* data_ = nullptr;
  int64_t terms_ = 0, pitch_ = 0, height_ = 0;
  Range used_;  // The terms that are not zero in every row.
};

// What a stack will read past the terms of some panels.
inline void zero_spare_terms(float* panels, int64_t pitch, int64_t terms, int64_t columns) {
  for (int64_t panel = 0; panel < ceil_div(columns, kPanelWidth); ++panel, panels += pitch) {
    std::fill(panels + terms * kPanelWidth, panels + round_up(terms, kStackTerms) * kPanelWidth,
              0.0f);
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
