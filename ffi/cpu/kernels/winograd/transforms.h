// Winograd's minimal filtering, F(2, 3) and F(2, 2). Along one axis, two outputs of three taps take
// four products and not six:
//
//   point   window     weights
//   0       d0 - d2    g0                    y0 = m0 + m1 + m2
//   1       d1 + d2    (g0 + g1 + g2) / 2    y1 = m1 - m2 - m3
//   2       d2 - d1    (g0 - g1 + g2) / 2
//   3       d1 - d3    g2                    where m is a point's window times its weights
//
// A square is transformed along its rows and then along its columns. The weight gradient runs the
// transforms of the outputs and of the weights backwards.
#pragma once

#include "cpu/kernels/elements.h"
#include "cpu/kernels/microkernels.h"

namespace jaxconv::cpu::JAXCONV_ISA {

struct WindowToPoints {
  JAXCONV_INLINE static void line(const Vector (&d)[4], Vector (&to)[4]) {
    to[0] = d[0] - d[2], to[1] = d[1] + d[2], to[2] = d[2] - d[1], to[3] = d[1] - d[3];
  }
  JAXCONV_INLINE static void line(const Vector (&d)[3], Vector (&to)[3]) {
    to[0] = d[0] - d[1], to[1] = d[1], to[2] = d[2] - d[1];
  }
};

struct TapsToPoints {
  JAXCONV_INLINE static void line(const Vector (&g)[3], Vector (&to)[4]) {
    const Vector ends = (g[0] + g[2]) * 0.5f;
    to[0] = g[0], to[1] = ends + g[1] * 0.5f, to[2] = ends - g[1] * 0.5f, to[3] = g[2];
  }
  JAXCONV_INLINE static void line(const Vector (&g)[2], Vector (&to)[3]) {
    to[0] = g[0], to[1] = g[0] + g[1], to[2] = g[1];
  }
};

struct PointsToOutputs {
  JAXCONV_INLINE static void line(const Vector (&m)[4], Vector (&y)[2]) {
    y[0] = m[0] + (m[1] + m[2]), y[1] = (m[1] - m[2]) - m[3];
  }
  JAXCONV_INLINE static void line(const Vector (&m)[3], Vector (&y)[2]) {
    y[0] = m[0] + m[1], y[1] = m[1] + m[2];
  }
};

struct OutputsToPoints {
  JAXCONV_INLINE static void line(const Vector (&y)[2], Vector (&to)[4]) {
    to[0] = y[0], to[1] = y[0] + y[1], to[2] = y[0] - y[1], to[3] = -y[1];
  }
};

struct PointsToTaps {
  JAXCONV_INLINE static void line(const Vector (&m)[4], Vector (&g)[3]) {
    const Vector middle = (m[1] + m[2]) * 0.5f;
    g[0] = m[0] + middle, g[1] = (m[1] - m[2]) * 0.5f, g[2] = middle + m[3];
  }
};

// Takes a square of side kFrom to one of side kTo. read(i) and write(i, value) count row by row.
template <class Transform, int kFrom, int kTo>
JAXCONV_INLINE void transform_square(auto read, auto write) {
  Vector rows[kFrom][kTo];
  JAXCONV_UNROLL
  for (int r = 0; r < kFrom; ++r) {
    Vector row[kFrom];
    JAXCONV_UNROLL
    for (int c = 0; c < kFrom; ++c) row[c] = read(r * kFrom + c);
    Transform::line(row, rows[r]);
  }
  JAXCONV_UNROLL
  for (int c = 0; c < kTo; ++c) {
    Vector column[kFrom], transformed[kTo];
    JAXCONV_UNROLL
    for (int r = 0; r < kFrom; ++r) column[r] = rows[r][c];
    Transform::line(column, transformed);
    JAXCONV_UNROLL
    for (int r = 0; r < kTo; ++r) write(r * kTo + c, transformed[r]);
  }
}

// A matrix for each point.
struct Points {
  float* data;
  int64_t point_pitch;

  Points operator+(int64_t floats) const { return {data + floats, point_pitch}; }
  float* operator[](int64_t point) const { return data + point * point_pitch; }
};

// Where the rows of channels of a square start.
template <class T, int kSide>
struct Square {
  const T* rows[kSide * kSide];

  // Bit i says that there is a row i. The others are `zeros`.
  [[gnu::always_inline]] Square(const void* tensor, int64_t first, const Point& step, unsigned bits,
                                const void* zeros) {
    JAXCONV_UNROLL
    for (int i = 0; i < kSide * kSide; ++i) {
      const int64_t offset = first + i / kSide * step[1] + i % kSide * step[2];
      rows[i] =
          bits >> i & 1 ? static_cast<const T*>(tensor) + offset : static_cast<const T*>(zeros);
    }
  }

  // Writes whole vectors of each point, in panels that lie `panel_pitch` apart.
  template <class Transform, int kTo>
  [[gnu::always_inline]] void to_points(int64_t channels, Points to, int64_t panel_pitch) const {
    const auto transform = [&](size_t i, SomeLanes lanes) JAXCONV_INLINED {
      const Points place = to + (i / kPanelWidth * panel_pitch + i % kPanelWidth);
      transform_square<Transform, kSide, kTo>(
          [&](int row) JAXCONV_INLINED { return lanes.load(rows[row] + i); },
          [&](int point, Vector value) JAXCONV_INLINED { store(place[point], value); });
    };
    int64_t i = 0;
    for (; i + kLanes <= channels; i += kLanes) transform(i, SomeLanes(kLanes));
    if (i < channels) transform(i, SomeLanes(channels % kLanes));
  }
};

// A square of pixels or of taps in a tensor, with its channels side by side.
struct Place {
  Source tensor;
  int64_t first;
  const Point& step;
  unsigned bits = ~0u;
};

// One copy of each transform serves all callers.
template <class Transform, int kFrom, int kTo>
[[gnu::noinline]] void to_points(const Place& place, const void* zeros, int64_t channels, Points to,
                                 int64_t panel_pitch = kPanelWidth) {
  with_type(place.tensor.dtype, [&]<class T>() {
    Square<T, kFrom>(place.tensor.data, place.first, place.step, place.bits, zeros)
        .template to_points<Transform, kTo>(channels, to, panel_pitch);
  });
}

// Takes whole vectors of the points to kTo x kTo rows of sums. Returns NaN in some lane if a sum is
// not finite, and else zeros.
template <class Transform, int kFrom, int kTo>
[[gnu::noinline]] Vector from_points(Points from, int64_t columns, Sums sums) {
  Vector doubt{};
  for (int64_t i = 0; i < columns; i += kLanes) {
    Vector total{};
    transform_square<Transform, kFrom, kTo>([&](int point)
                                                JAXCONV_INLINED { return load(from[point] + i); },
                                            [&](int row, Vector value) JAXCONV_INLINED {
                                              float* const to = sums.at(row, i).data;
                                              if (sums.add) value += load(to);
                                              store(to, value);
                                              total += value;
                                            });
    doubt += SomeLanes(columns - i).keep(total - total);
  }
  return doubt;
}

inline void require_finite(Vector doubt) {
  if (sum_of_lanes(doubt) != 0) throw NotFinite{};
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
