// Instructions that apply one function to every lane, in loops that the compiler vectorises.
#pragma once

#include "simulator/decoder.h"

namespace jaxconv::simulator {

template <class T>
T lane_value(const Row* rows, int lane) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(rows[0][lane]);
  } else if constexpr (std::is_same_v<T, bool>) {
    return rows[0][lane] & 1;
  } else if constexpr (sizeof(T) == 8) {
    return T(rows[0][lane] | uint64_t(rows[1][lane]) << 32);
  } else {
    return T(rows[0][lane]);
  }
}

template <class Result, class... Inputs>
void emit_map_to(Decoder& d, Register target, auto function,
                 std::conditional_t<true, Register, Inputs>... sources) {
  d.emit([=](Warp& warp, Mask lanes) {
    Row low, high;
    // Idle lanes compute too, so `function` must be harmless on any input.
    for (int i = 0; i < kLanes; ++i) {
      const Result result = function(lane_value<Inputs>(warp.rows + sources.row, i)...);
      if constexpr (std::is_same_v<Result, float>) {
        low[i] = result == result ? std::bit_cast<uint32_t>(result) : INT32_MAX;
      } else {
        low[i] = result;
        if constexpr (sizeof(Result) == 8) high[i] = result >> 32;
      }
    }
    warp.write(target.row, low, lanes);
    if (sizeof(Result) == 8 && target.wide) warp.write(target.row + 1, high, lanes);
  });
}

// Operand 0 becomes function(operand 1, operand 2, ...).
template <class Result, class... Inputs>
void emit_map(Decoder& d, auto function) {
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    emit_map_to<Result, Inputs...>(d, d.out(0), function, d.in(1 + kIndices)...);
  }(std::index_sequence_for<Inputs...>{});
}

// For rare instructions: one lane at a time, on the raw bits of up to four operands.
using RawOperands = std::array<uint64_t, 4>;

void emit_scalar(Decoder& d, Register target, auto function) {
  std::array<Register, 4> sources;
  for (int i = 0; i < 4; ++i) sources[i] = i + 1 < d.operands() ? d.in(i + 1) : d.constant(0);
  d.emit_per_lane([=](Warp& warp, int lane) {
    warp.set(target, lane,
             function(RawOperands{warp.get(sources[0], lane), warp.get(sources[1], lane),
                                  warp.get(sources[2], lane), warp.get(sources[3], lane)}));
  });
}

// A comparison is the set of outcomes for which it holds.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// Emits setp, given `compare(target, outcomes)`, which emits the comparison itself.
void decode_setp(Decoder& d, void (*compare)(Decoder&, Type, Register target, int outcomes));

}  // namespace jaxconv::simulator
