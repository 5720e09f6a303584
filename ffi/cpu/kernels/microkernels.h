// The loops that do the arithmetic. Each keeps a block of sums in registers from its first term
// to its last, and knows nothing of convolution.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/prefetch.h"

namespace jaxconv::cpu::JAXCONV_ISA {

inline constexpr int kPanelVectors = JAXCONV_REGISTERS / 8;
inline constexpr int kPanelWidth = kPanelVectors * kLanes;

// So many columns of a tile go from prefetch to epilogue together, which keeps loads, arithmetic
// and stores close enough for the processor to overlap them.
inline constexpr int64_t kStripWidth = 64;

// The packed operand. What a panel holds depends on the kernel.
struct Panels {
  const float* data;
  int64_t pitch;                    // From one panel to the next,
  int64_t row_pitch = kPanelWidth;  // and from one term of an outer product to the next.

  Panels from(int64_t panel) const { return {data + panel * pitch, pitch, row_pitch}; }
};

// Calls body(sum, its row, its first column).
template <int kRows, int kVectors>
JAXCONV_INLINE void for_each_sum(Vector (&block)[kRows][kVectors], auto body) {
  JAXCONV_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JAXCONV_UNROLL
    for (int v = 0; v < kVectors; ++v) body(block[r][v], r, v * kLanes);
  }
}

template <int kRows, int kVectors>
JAXCONV_INLINE void finish_in_registers(const Finish& finish, int64_t column,
                                        Vector (&block)[kRows][kVectors]) {
  const float *const scale = finish.scale + column, *const bias = finish.bias + column;
  if (finish.is_scaled) {
    for_each_sum(block, [=](Vector& sum, int, int i) JAXCONV_INLINED {
      sum = multiply_add(sum, load(scale + i), load(bias + i));
    });
  } else {
    for_each_sum(block, [=](Vector& sum, int, int i) JAXCONV_INLINED { sum += load(bias + i); });
  }
  const auto apply = [&](auto activate) JAXCONV_INLINED {
    for_each_sum(block, [=](Vector& sum, int, int) JAXCONV_INLINED { sum = activate(sum); });
  };
  switch (finish.shape) {
    case Finish::Shape::kLine:
      return;
    case Finish::Shape::kRelu:
      return apply([](Vector x) JAXCONV_INLINED { return at_least(x, Vector{}); });
    case Finish::Shape::kClamp:
      return apply(Clamp{finish.floor, finish.ceiling});
    case Finish::Shape::kLeaky:
      return apply(Ramp{.leaky = true, .slope = finish.slope});
    case Finish::Shape::kHardSwish:
      return apply(Ramp{.leaky = false});
  }
}

template <int kRows, int kVectors>
JAXCONV_INLINE void deposit(const TileSums& sums, int64_t column, Vector (&block)[kRows][kVectors],
                            bool add, bool last) {
  if (add) {
    for_each_sum(block, [&](Vector& sum, int r, int i)
                            JAXCONV_INLINED { sum += load(sums.rows[r] + column + i); });
  }
  if (last && sums.finish) finish_in_registers(*sums.finish, column, block);
  JAXCONV_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* const to = sums.rows[r] + column;
    JAXCONV_UNROLL
    for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, block[r][v]);
  }
}

template <int kRows, int kVectors>
JAXCONV_INLINE void deposit(const TileSums& sums, int64_t column,
                            Vector (&block)[kRows][kVectors]) {
  deposit(sums, column, block, sums.add, /*last=*/true);
}

// block[r][c] += rows[r][i] * packed[c].
template <bool kPairs, int kRows, int kVectors>
JAXCONV_INLINE void add_outer(const float* const* rows, int64_t i, const float* packed,
                              Vector (&block)[kRows][kVectors]) {
  Vector columns[kVectors];
  JAXCONV_UNROLL
  for (int v = 0; v < kVectors; ++v) columns[v] = load(packed + v * kLanes);
  JAXCONV_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Vector value = broadcast(rows[r] + i);
    JAXCONV_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kPairs) {
        block[r][v] = multiply_add_pairs(value, columns[v], block[r][v]);
      } else {
        accumulate(block[r][v], value, columns[v]);
      }
    }
  }
}

// sums[r][c] = sum over i of tile[r][i] * panel[i][c], for kVectors vectors of each panel.
template <int kRows, int kVectors, bool kPairs>
[[gnu::noinline]] Queue outer_product(const Tile& given, const Panels& panels, Range columns,
                                      const TileSums& sums, Queue ahead) {
  constexpr int kTerms = 8 / kPanelVectors;  // So that a round of the loop is 48 multiply-adds.
  const Tile tile = given;  // No store can change a copy, so its rows stay in registers.
  const int64_t pitch = panels.row_pitch;
  for (int64_t column = columns.begin; column < columns.end; column += kPanelWidth) {
    const float* const panel = panels.from(size_t(column) / kPanelWidth).data;
    Vector block[kRows][kVectors] = {};
    for (const Step& step : tile.steps) {
      const float* packed = panel + step.packed * pitch;
      int64_t i = step.row;
      const int64_t end = i + step.length;
      for (; i + kTerms <= end; i += kTerms) {
        ahead.ask();
        JAXCONV_UNROLL
        for (int t = 0; t < kTerms; ++t, packed += pitch) {
          add_outer<kPairs>(tile.rows, i + t, packed, block);
        }
      }
      for (; i < end; ++i, packed += pitch) add_outer<kPairs>(tile.rows, i, packed, block);
    }
    // A short sum has had too few rounds to ask for as many lines as it writes.
    ahead.ask(kRows * kVectors * sizeof(Vector) / kCacheLine);
    deposit(sums, column, block);
  }
  return ahead;
}

// Calls body.template operator()<rows, vectors>(some columns) for the blocks of registers that
// cover `rows` rows of some columns. Only whole panels are worth the code for fewer rows.
JAXCONV_INLINE void for_each_block(int rows, Range columns, auto body) {
  const int64_t ragged = ceil_div(columns.size(), kLanes) % kPanelVectors;
  const int64_t middle = round_up(columns.end, kLanes) - ragged * kLanes;
  if (middle > columns.begin) {
    with_constant<kTileRows / kRowsAtOnce>(ceil_div(rows, kRowsAtOnce), [&]<int kThirds>() {
      body.template operator()<kThirds * kRowsAtOnce, kPanelVectors>({columns.begin, middle});
    });
  }
  if (ragged == 0) return;
  with_constant<kPanelVectors - 1>(ragged, [&]<int kVectors>() {
    body.template operator()<kTileRows, kVectors>({middle, columns.end});
  });
}

// A tile times the panels of some columns, the first of which starts a panel.
JAXCONV_INLINE void outer_product(const Tile& tile, const Panels& panels, Range columns, bool pairs,
                                  const TileSums& sums, Queue& ahead) {
  for_each_block(tile.height, columns, [&]<int kRows, int kVectors>(Range some) {
    ahead = kHasPairs && pairs
                ? outer_product<kRows, kVectors, kHasPairs>(tile, panels, some, sums, ahead)
                : outer_product<kRows, kVectors, false>(tile, panels, some, sums, ahead);
  });
}

// block[r][c] += rows[r][i...] * panels[c][i...], lane by lane. May read up to a vector past the
// end of a step, but masks that in both operands, so that no NaN gets in.
template <int kRows, int kColumns>
JAXCONV_INLINE void multiply_lanes(const float* const* rows, std::span<const Step> steps,
                                   Panels panels, Vector (&block)[kRows][kColumns], Queue& ahead) {
  for (const Step& step : steps) {
    const auto add_terms = [&](int64_t i, auto mask) JAXCONV_INLINED {
      ahead.ask();
      Vector values[kRows];
      JAXCONV_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const Vector column =
            in_register(mask(load(panels.data + c * panels.pitch + step.packed + (i - step.row))));
        JAXCONV_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (c == 0) values[r] = mask(load(rows[r] + i));
          if (c == 0 && kColumns > 1) values[r] = in_register(values[r]);
          block[r][c] = multiply_add(values[r], column, block[r][c]);
        }
      }
    };
    const int64_t end = step.row + step.length;
    int64_t i = step.row;
    for (; i + kLanes <= end; i += kLanes) add_terms(i, [](Vector all) { return all; });
    if (i < end) add_terms(i, [&](Vector some) { return keep_first(some, end - i); });
  }
}

// A dot product has too few sums for more than a clamp to be worth its code.
template <int kColumns>
JAXCONV_INLINE void finish_in_memory(const TileSums& sums, int64_t column) {
  const Finish finish = *sums.finish;
  for (int64_t c = column; c < column + kColumns; ++c) {
    const float scale = finish.scale[c], bias = finish.bias[c];
    for (float* row : sums.rows) {
      row[c] = at_most(at_least(row[c] * scale + bias, finish.floor), finish.ceiling);
    }
  }
}

// sums[r][c] = sum over i of tile[r][i] * panels[c][i], for the first kHeight rows.
template <int kHeight, int kColumns>
[[gnu::noinline]] Queue dot_product(const Tile& tile, const Panels& panels, int64_t column,
                                    const TileSums& sums, Queue ahead) {
  // With 16 registers, several columns leave room for only half of the rows.
  constexpr int kRows =
      std::min(kHeight, kColumns == 1 || JAXCONV_REGISTERS == 32 ? kTileRows : kTileRows / 2);
  for (int first = 0; first < kHeight; first += kRows) {
    Vector block[kRows][kColumns] = {};
    multiply_lanes(tile.rows + first, tile.steps, panels.from(column), block, ahead);
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* row = sums.rows[first + r] + column;
      JAXCONV_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        row[c] = sum_of_lanes(block[r][c]) + (sums.add ? row[c] : 0);
      }
    }
  }
  if (sums.finish) finish_in_memory<kColumns>(sums, column);
  return ahead;
}

// A tile times some panels, of one column each.
JAXCONV_INLINE void dot_product(const Tile& tile, const Panels& panels, Range columns,
                                const TileSums& sums, Queue& ahead) {
  for (int64_t column = columns.begin; column < columns.end; column += kDotColumns) {
    with_constant<kDotColumns>(columns.end - column, [&]<int kColumns>() {
      ahead = tile.height <= kRowsAtOnce
                  ? dot_product<kRowsAtOnce, kColumns>(tile, panels, column, sums, ahead)
                  : dot_product<kTileRows, kColumns>(tile, panels, column, sums, ahead);
    });
  }
}

// sums[r][column + lane] = sum over vectors i of tile[r][i][lane] * panel[i][lane].
[[gnu::noinline]] inline Queue lane_product(const Tile& tile, const float* panel, int64_t column,
                                            const TileSums& sums, Queue ahead) {
  Vector block[kTileRows][1] = {};
  multiply_lanes(tile.rows, tile.steps, {panel, 0}, block, ahead);
  deposit(sums, column, block);
  return ahead;
}

// Slides all chains of kLength or more taps over the halo. Each input is loaded once for all the
// taps of a chain.
template <int kWidth, int kLength = 1>
JAXCONV_INLINE void slide(const float* halo, const Chains& chains, const float* weights,
                          Vector (&block)[kWidth]) {
  for (int32_t start : chains[kLength - 1]) {
    const float* inputs = halo + start;
    Vector taps[kLength];
    JAXCONV_UNROLL
    for (int t = 0; t < kLength; ++t, weights += kLanes) taps[t] = in_register(load(weights));
    JAXCONV_UNROLL
    for (int i = 0; i < kWidth + kLength - 1; ++i) {
      const Vector input = in_register(load(inputs + i * kLanes));
      JAXCONV_UNROLL
      for (int t = 0; t < kLength; ++t) {
        if (0 <= i - t && i - t < kWidth) block[i - t] = multiply_add(input, taps[t], block[i - t]);
      }
    }
  }
  if constexpr (kLength < kMaxChain) slide<kWidth, kLength + 1>(halo, chains, weights, block);
}

// sums[i] = sum over taps of halo[start of the tap + i] * weights[tap], for `count` vectors i,
// rounded up to a multiple of kWidth. The weights are in the order of the chains.
template <int kWidth>
[[gnu::noinline]] void stencil(const float* halo, const Chains& chains, const float* weights,
                               int64_t count, Sums sums) {
  for (int64_t first = 0; first < count; first += kWidth) {
    Vector block[kWidth] = {};
    slide(halo + first * kLanes, chains, weights, block);
    JAXCONV_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      float* const to = sums.at(first + i, 0).data;
      store(to, sums.add ? block[i] + load(to) : block[i]);
    }
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
