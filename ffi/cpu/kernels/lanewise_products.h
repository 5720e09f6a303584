// The microkernels that multiply vectors of a tensor where they lie, lane by lane. Each keeps the
// sums of two diagonals (diagonals.h) in registers: two vectors of a depthwise layer, or two turns
// of one vector of groups.
#pragma once

#include "cpu/kernels/diagonals.h"
#include "cpu/kernels/microkernels.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// cursor[i] is the vector that starts i elements on.
template <class T>
struct Cursor {
  const T* data;

  Cursor(const Source& source = {}) : data(static_cast<const T*>(source.data)) {}
  [[gnu::always_inline]] Cursor operator+(int64_t count) const {
    Cursor moved = *this;
    moved.data += count;
    return moved;
  }
  [[gnu::always_inline]] Vector operator[](int64_t i) const { return load(data + i); }
};

// For the few pixels whose last vector would pass the end of the tensor.
struct CheckedCursor {
  const Source* source = nullptr;
  int64_t offset = 0;

  CheckedCursor() = default;
  CheckedCursor(const Source& source, int64_t offset = 0) : source(&source), offset(offset) {}
  CheckedCursor operator+(int64_t count) const { return {*source, offset + count}; }
  [[gnu::noinline]] Vector operator[](int64_t i) const {
    Vector vector{};
    with_type(source->dtype, [&]<class T>() { vector = source->read<T>(offset + i); });
    return vector;
  }
};

// Calls body.template operator()<C>() with the type of cursor to use.
JAXCONV_INLINE void with_cursor(Dtype dtype, bool checked, auto&& body) {
  if (checked) return body.template operator()<CheckedCursor>();
  with_type(dtype, [&]<class T>() { body.template operator()<Cursor<T>>(); });
}

// block[r][s] += rows[r][i + s vectors] * factors[s], or with rows[r][i] for both turns.
template <bool kTurns, int kRows>
JAXCONV_INLINE void add_lanewise(const auto (&rows)[kRows], int64_t i,
                                 const Vector (&factors)[kDiagonalsAtOnce],
                                 Vector (&block)[kRows][kDiagonalsAtOnce]) {
  JAXCONV_UNROLL
  for (int r = 0; r < kRows; ++r) {
    Vector input;
    JAXCONV_UNROLL
    for (int s = 0; s < kDiagonalsAtOnce; ++s) {
      if (!kTurns || s == 0) input = rows[r][i + s * kLanes];
      if (kTurns && s == 0) input = in_register(input);
      block[r][s] = multiply_add(input, factors[s], block[r][s]);
    }
  }
}

// Lane i of the result is lane i ^ turn of the vector.
JAXCONV_INLINE Vector turn_by(Vector vector, int turn) {
  return permute(vector, lane_numbers() ^ turn);
}
JAXCONV_INLINE Vector turn_by_one(Vector vector) { return shuffle<SwapNeighbours>(vector, vector); }

// The sums over some taps, of the two diagonals from `weights` on.
template <bool kTurns>
JAXCONV_INLINE void add_taps(const auto (&pixels)[kTileRows], int64_t column,
                             std::span<const Step> taps, const float* weights, int64_t pitch,
                             Vector (&block)[kTileRows][kDiagonalsAtOnce], Queue& ahead) {
  // Each column of a cache line reads a line of each pixel, and writes one.
  ahead.ask(kTurns ? kTileRows : 2 * kTileRows * kDiagonalsAtOnce * sizeof(Vector) / kCacheLine);
  for (const Step& tap : taps) {
    const float* const first = weights + tap.packed;
    add_lanewise<kTurns>(pixels, tap.row + column, {load(first), load(first + pitch)}, block);
  }
}

// Some columns of six pixels of the result. `source` is at the first of the packed channels.
template <class C>
[[gnu::noinline]] Queue lanewise_product(C source, std::span<const int64_t> sources,
                                         std::span<const Step> taps, const Diagonals& diagonals,
                                         const float* packed, Range columns, const TileSums& sums,
                                         Queue ahead) {
  C pixels[kTileRows];
  JAXCONV_UNROLL
  for (size_t r = 0; r < kTileRows; ++r) {
    pixels[r] = source + sources[std::min(r, sources.size() - 1)];
  }
  const int64_t pitch = diagonals.pitch();
  const int turns = diagonals.turns();
  if (turns == 1) {
    for (int64_t column = columns.begin; column < columns.end;
         column += kDiagonalsAtOnce * kLanes) {
      Vector block[kTileRows][kDiagonalsAtOnce] = {};
      add_taps<false>(pixels, column, taps, packed + size_t(column) / kLanes * pitch, pitch, block,
                      ahead);
      deposit(sums, column, block);
    }
    return ahead;
  }

  for (int64_t column = columns.begin; column < columns.end; column += kLanes) {
    const float* const weights = packed + column / kLanes * turns * pitch;
    for (int turn = 0; turn < turns; turn += kDiagonalsAtOnce) {
      Vector block[kTileRows][kDiagonalsAtOnce] = {};
      add_taps<true>(pixels, column, taps, weights + turn * pitch, pitch, block, ahead);
      Vector outputs[kTileRows][1];
      JAXCONV_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        outputs[r][0] = turn_by(block[r][0] + turn_by_one(block[r][1]), turn);
      }
      deposit(sums, column, outputs, /*add=*/turn > 0, /*last=*/turn + kDiagonalsAtOnce == turns);
    }
  }
  return ahead;
}

// Some pixels of dy, and where their windows start in x.
struct PixelPairs {
  const int64_t *x, *dy;
  int64_t count;
};

// Adds the sums over some pixels to the two diagonals from `packed` on, kGradientTaps at a time.
template <bool kTurns, class C>
JAXCONV_INLINE void add_pixels(C x, C dy, PixelPairs pixels, std::span<const Step> taps, int turn,
                               float* packed, int64_t pitch, Queue& ahead) {
  for (size_t first = 0; first < taps.size(); first += kGradientTaps) {
    const size_t count = std::min<size_t>(taps.size() - first, kGradientTaps);
    C rows[kGradientTaps];
    JAXCONV_UNROLL
    for (size_t r = 0; r < kGradientTaps; ++r)
      rows[r] = x + taps[first + std::min(r, count - 1)].row;

    Vector block[kGradientTaps][kDiagonalsAtOnce] = {};
    for (int64_t p = 0; p < pixels.count; ++p) {
      ahead.ask();
      const Vector one = kTurns ? turn_by(dy[pixels.dy[p]], turn) : dy[pixels.dy[p]];
      const Vector other = kTurns ? turn_by_one(one) : dy[pixels.dy[p] + kLanes];
      add_lanewise<kTurns>(rows, pixels.x[p], {one, other}, block);
    }
    JAXCONV_UNROLL
    for (size_t r = 0; r < kGradientTaps; ++r) {
      if (r >= count) break;
      float* const to = packed + taps[first + r].packed;
      JAXCONV_UNROLL
      for (int s = 0; s < kDiagonalsAtOnce; ++s)
        store(to + s * pitch, block[r][s] + load(to + s * pitch));
    }
  }
}

// Adds some pixels to the diagonals of dw. x and dy are at the first of its channels.
template <class C>
[[gnu::noinline]] void lanewise_gradient(C x, C dy, PixelPairs pixels, std::span<const Step> taps,
                                         const Diagonals& diagonals, float* packed, int64_t columns,
                                         Queue ahead) {
  const int64_t pitch = diagonals.pitch();
  const int turns = diagonals.turns();
  if (turns == 1) {
    for (int64_t column = 0; column < columns; column += kDiagonalsAtOnce * kLanes) {
      add_pixels<false>(x + column, dy + column, pixels, taps, 0, packed + column / kLanes * pitch,
                        pitch, ahead);
    }
    return;
  }

  for (int64_t column = 0; column < columns; column += kLanes) {
    float* const sums = packed + column / kLanes * turns * pitch;
    for (int turn = 0; turn < turns; turn += kDiagonalsAtOnce) {
      add_pixels<true>(x + column, dy + column, pixels, taps, turn, sums + turn * pitch, pitch,
                       ahead);
    }
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
