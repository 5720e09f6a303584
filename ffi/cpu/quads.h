// Winograd's kernels work on quads: squares of 2x2 outputs, along the height and the width. With
// three taps, a quad's window has 4x4 positions:
//
//   a b c d
//   e f g h    ->    A B
//   i j k l          C D
//   m n o p
#pragma once

#include "cpu/geometry.h"

namespace jaxconv::cpu {

inline constexpr int kQuadSide = 2, kQuadPixels = kQuadSide * kQuadSide;

// The side of a quad's window, which is also that of its square of points.
constexpr int quad_window(int taps) { return taps + kQuadSide - 1; }
constexpr int quad_points(int taps) { return quad_window(taps) * quad_window(taps); }

// The taps that every phase has along both axes, if Winograd's kernels can take them. Else zero.
int winograd_taps(const Problem& problem);

inline int64_t count_quads(int64_t images, const Point& pixels) {
  return images * count_blocks(pixels, {1, kQuadSide, kQuadSide});
}

struct Quad {
  int64_t source;    // Where its window starts, under the first tap in depth. That may be padding.
  int64_t result;    // Of its first output.
  Range depth_taps;  // Those that read the source, and not its padding.
  // Row by row, a bit for each position of the window that is no padding,
  uint16_t positions;
  uint16_t outputs;  // and for each output that exists.
};

using Quads = std::vector<Quad>;

// Adds those that cover the outputs of a phase.
void add_quads(const Phase& phase, int64_t images, Quads& quads);

}  // namespace jaxconv::cpu
