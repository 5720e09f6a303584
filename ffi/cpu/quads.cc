#include "cpu/quads.h"

namespace jaxconv::cpu {
namespace {

// Of a square with this side, a bit for each position that lies in the given rows and columns.
uint16_t square_bits(Range rows, Range columns, int side) {
  const unsigned row = (1u << columns.end) - (1u << columns.begin);
  unsigned bits = 0;
  for (int64_t i = rows.begin; i < rows.end; ++i) bits |= row << i * side;
  return bits;
}

}  // namespace

int winograd_taps(const Problem& problem) {
  const Axes axes = largest_phase(problem);
  const int64_t taps = axes[2].kernel;
  for (int i : {1, 2}) {
    const Axis& given = problem.axes[i];
    const int64_t phases = problem.operation == Operation::kBackwardData ? given.stride : 1;
    if (given.kernel != taps * phases || given.stride != phases || given.dilation != 1) return 0;
  }
  return taps == 2 || taps == 3 ? taps : 0;
}

void add_quads(const Phase& phase, int64_t images, Quads& quads) {
  const auto& [depth, height, width] = phase.axes;
  const int side = quad_window(width.kernel);
  const auto positions = [=](const Axis& axis, int64_t output) {
    return inside(output - axis.padding_low, 1, side, axis.input);
  };
  const auto outputs = [](const Axis& axis, int64_t first) {
    return inside(first, 1, kQuadSide, axis.output);
  };
  for (int64_t image = 0; image < images; ++image) {
    for (int64_t d = 0; d < depth.output; ++d) {
      const Range depth_taps = taps_inside(depth, d);
      for (int64_t h = 0; h < height.output; h += kQuadSide) {
        for (int64_t w = 0; w < width.output; w += kQuadSide) {
          const Point first{d * depth.stride - depth.padding_low, h - height.padding_low,
                            w - width.padding_low};
          quads.push_back({phase.source.at(first, image), phase.result.at({d, h, w}, image),
                           depth_taps, square_bits(positions(height, h), positions(width, w), side),
                           square_bits(outputs(height, h), outputs(width, w), kQuadSide)});
        }
      }
    }
  }
}

}  // namespace jaxconv::cpu
