// The loops that do the arithmetic. Each keeps a block of sums in registers from its first term
// to its last, and knows nothing of convolution.
#pragma once

#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/simd.h"

namespace jaxconv::cpu::JAXCONV_ISA {

inline constexpr int kPanelVectors = JAXCONV_REGISTERS / 8;
inline constexpr int kPanelWidth = kPanelVectors * kLanes;
inline constexpr int kDepthwiseWidth = kDepthwiseVectors * kLanes;

// So many columns of a tile go from prefetch to epilogue together, which keeps loads, arithmetic
// and stores close enough for the processor to overlap them.
inline constexpr int64_t kStripWidth = 64;

// The packed operand. What a panel holds depends on the kernel.
struct Panels {
  const float* data;
  int64_t pitch;  // From one panel to the next.

  Panels from(int64_t panel) const { return {data + panel * pitch, pitch}; }
};

JAXCONV_INLINE void deposit(Sums sums, int row, int column, Vector value) {
  float* to = sums.at(row, column).data;
  store(to, sums.add ? value + load(to) : value);
}

template <int kVectors>
JAXCONV_INLINE void deposit(const Sums sums, const Vector (&block)[kTileRows][kVectors]) {
  JAXCONV_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    JAXCONV_UNROLL
    for (int v = 0; v < kVectors; ++v) deposit(sums, r, v * kLanes, block[r][v]);
  }
}

// sums[r][c] = sum over i of tile[r][i] * panel[i][c], for kVectors vectors of columns.
template <int kVectors, bool kPairs>
[[gnu::noinline]] void outer_product(const Tile& tile, const float* panel, const Sums& sums,
                                     Stream ahead) {
  Vector block[kTileRows][kVectors] = {};
  for (const Step& step : tile.steps) {
    const float* packed = panel + int64_t{step.packed} * kPanelWidth;
    int64_t i = step.row;
    const int64_t end = i + step.length;
    do {
      Vector columns[kVectors];
      JAXCONV_UNROLL
      for (int v = 0; v < kVectors; ++v) columns[v] = load(packed + v * kLanes);
      JAXCONV_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const Vector value = broadcast(tile.rows[r] + i);
        JAXCONV_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          block[r][v] = kPairs ? multiply_add_pairs(value, columns[v], block[r][v])
                               : multiply_add(value, columns[v], block[r][v]);
        }
      }
      packed += kPanelWidth;
      ahead.advance();
    } while (++i < end);
  }
  deposit(sums, block);
}

// A tile times one panel, of up to kPanelWidth columns.
JAXCONV_INLINE void outer_product(const Tile& tile, const float* panel, int64_t columns, bool pairs,
                                  const Sums& sums, Stream ahead) {
  with_constant<kPanelVectors>(ceil_div(columns, kLanes), [&]<int kVectors>() {
    if constexpr (kHasPairs) {
      if (pairs) return outer_product<kVectors, true>(tile, panel, sums, ahead);
    }
    outer_product<kVectors, false>(tile, panel, sums, ahead);
  });
}

// block[r][c] += rows[r][i...] * panels[c][i...], lane by lane. May read up to a vector past the
// end of a step, but masks that in both operands, so that no NaN gets in.
template <int kRows, int kColumns>
JAXCONV_INLINE void multiply_lanes(const float* const* rows, std::span<const Step> steps,
                                   Panels panels, Vector (&block)[kRows][kColumns], Stream& ahead) {
  for (const Step& step : steps) {
    const auto add_terms = [&](int64_t i, auto mask) __attribute__((always_inline)) {
      ahead.advance();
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

// sums[r][c] = sum over i of tile[r][i] * panels[c][i].
template <int kColumns>
[[gnu::noinline]] void dot_product(const Tile& tile, Panels panels, const Sums& sums,
                                   Stream ahead) {
  // With 16 registers, several columns leave room for only half of the rows.
  constexpr int kRows = kColumns == 1 || JAXCONV_REGISTERS == 32 ? kTileRows : kTileRows / 2;
  ahead.step = ceil_div(ahead.step * kRows, kTileRows);
  for (int first = 0; first < kTileRows; first += kRows) {
    Vector block[kRows][kColumns] = {};
    multiply_lanes(tile.rows + first, tile.steps, panels, block, ahead);
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* row = sums.at(first + r, 0).data;
      JAXCONV_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        row[c] = sum_of_lanes(block[r][c]) + (sums.add ? row[c] : 0);
      }
    }
  }
}

// A tile times up to kDotColumns panels, of one column each.
JAXCONV_INLINE void dot_product(const Tile& tile, Panels panels, int64_t columns, const Sums& sums,
                                Stream ahead) {
  with_constant<kDotColumns>(
      columns, [&]<int kColumns>() { dot_product<kColumns>(tile, panels, sums, ahead); });
}

// sums[r][lane] = sum over vectors i of tile[r][i][lane] * panel[i][lane].
[[gnu::noinline]] inline void lane_product(const Tile& tile, const float* panel, const Sums& sums,
                                           Stream ahead) {
  Vector block[kTileRows][1] = {};
  multiply_lanes(tile.rows, tile.steps, {panel, 0}, block, ahead);
  deposit(sums, block);
}

// sums[r][c] = sum over steps of source[rows[r] + step.row + c] * panel[step.packed][c].
// read(pointer, c) loads the vector that starts c elements on.
template <class T>
JAXCONV_INLINE void depthwise_product(const T* source, auto read, std::span<const int64_t> rows,
                                      std::span<const Step> steps, const float* panel, Sums sums) {
  const T* starts[kTileRows];
  JAXCONV_UNROLL
  for (size_t r = 0; r < kTileRows; ++r) starts[r] = source + rows[std::min(r, rows.size() - 1)];
  Vector block[kTileRows][kDepthwiseVectors] = {};
  for (const Step& step : steps) {
    JAXCONV_UNROLL
    for (int v = 0; v < kDepthwiseVectors; ++v) {
      const Vector weights = load(panel + step.packed * kDepthwiseWidth + v * kLanes);
      JAXCONV_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        block[r][v] = multiply_add(read(starts[r] + step.row, v * kLanes), weights, block[r][v]);
      }
    }
  }
  deposit(sums, block);
}

// Slides all chains of kLength or more taps over the patch. Each input is loaded once for all the
// taps of a chain.
template <int kWidth, int kLength = 1>
JAXCONV_INLINE void slide(const float* patch, const Chains& chains, const float* weights,
                          Vector (&block)[kWidth]) {
  for (int32_t start : chains[kLength - 1]) {
    const float* inputs = patch + start;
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
  if constexpr (kLength < kMaxChain) slide<kWidth, kLength + 1>(patch, chains, weights, block);
}

// sums[i] = sum over taps of patch[start of the tap + i] * weights[tap], for `count` vectors i,
// rounded up to a multiple of kWidth. The weights are in the order of the chains.
template <int kWidth>
[[gnu::noinline]] void stencil(const float* patch, const Chains& chains, const float* weights,
                               int64_t count, Sums sums) {
  for (int64_t first = 0; first < count; first += kWidth) {
    Vector block[kWidth] = {};
    slide(patch + first * kLanes, chains, weights, block);
    JAXCONV_UNROLL
    for (int i = 0; i < kWidth; ++i) deposit(sums.at(first, 0), i, 0, block[i]);
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
