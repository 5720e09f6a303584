#include "cpu/int8_layout.h"

namespace jaxconv::cpu {
namespace {

Point at_most(const Point& sizes, const Point& limits) {
  const auto along = [&](int i) { return std::max<int64_t>(std::min(sizes[i], limits[i]), 1); };
  return {along(0), along(1), along(2)};
}

}  // namespace

Int8Layout::Int8Layout(const Plan& plan, const Axes& axes, const Block& block)
    : is_depthwise(plan.kernel.lanes == Lanes::kChannels),
      by_matrices(plan.products == Products::kMatrices),
      terms(plan.products == Products::kWidened ? 2 : 4),
      strip(std::min<int64_t>(round_up(block.outputs, kMostLanes), by_matrices ? 256 : 128)),
      tile_rows(by_matrices ? 2 * kMatrixSide : kTileRows * std::max<int64_t>(128 / strip, 1)),
      pixels(block.pixels),
      taps(at_most(sizes(axes, &Axis::kernel), block.taps)),
      pitch(is_depthwise ? block.outputs : block.inputs),
      columns(axes[2], pixels[2], taps[2]),
      dilation_(axes[2].dilation) {
  rows.shape(axes, {pixels[0], pixels[1], 1}, {taps[0], taps[1], 1});
  const int64_t stride = axes[2].stride, element_bytes = kWordBytes / terms;
  const int64_t span = round_up((pixels[2] - 1) * stride + (taps[2] - 1) * dilation_ + 1, stride);
  is_in_order = !is_depthwise && span <= columns.size() + columns.size() / 4;
  if (is_in_order) columns = HaloAxis({}, span, 1);

  if (is_depthwise) {
    word_shift = taps[2] > terms ? std::min(slot(terms), pixels[2]) : pixels[2];
    pixel_bytes = pitch * kWordBytes;
    row_bytes = (pixels[2] + (runs_in_row(taps[2]) - 1) * word_shift) * pixel_bytes;
  } else {
    // Or the rows of a tile would crowd into a few sets of the first cache.
    if (pitch * element_bytes % 256 == 0) pitch += 64 / element_bytes;
    pixel_bytes = pitch * element_bytes * (is_in_order ? stride : 1);
    row_bytes = pitch * element_bytes * columns.size();
  }
  image_bytes = rows.size() * row_bytes;
  joins_ = is_in_order && dilation_ == 1 && pitch == block.inputs;
  if (by_matrices) step_words = std::min<int64_t>(run_words(taps, block.inputs), kMatrixSide);
}

int64_t Int8Layout::runs_in_row(int64_t taps) const {
  if (is_depthwise) return ceil_div(taps, terms);
  return joins_ ? std::min<int64_t>(taps, 1) : taps;
}

int64_t Int8Layout::count_runs(const Point& taps) const {
  return taps[0] * taps[1] * runs_in_row(taps[2]);
}

int64_t Int8Layout::run_words(const Point& taps, int64_t inputs) const {
  if (is_depthwise) return 1;
  const int64_t more_taps = joins_ ? std::max<int64_t>(taps[2] - 1, 0) : 0;
  return round_up(ceil_div(more_taps * pitch + inputs, terms), step_words);
}

void Int8Layout::list_runs(const Point& taps, std::vector<int32_t>& bytes_after_pixel) const {
  bytes_after_pixel.clear();
  for (int64_t d = 0; d < taps[0]; ++d) {
    for (int64_t h = 0; h < taps[1]; ++h) {
      const int64_t row = rows.tap_slot({d, h, 0}) * row_bytes;
      for (int64_t run = 0; run < runs_in_row(taps[2]); ++run) {
        bytes_after_pixel.push_back(row + (is_depthwise ? run * word_shift * pixel_bytes
                                                        : slot(run) * pitch * kWordBytes / terms));
      }
    }
  }
}

void Int8Layout::list_taps(const Phase& chunk, int64_t inputs, std::vector<TapTerms>& list) const {
  const Point taps = sizes(chunk.axes, &Axis::kernel);
  const int64_t run_terms = run_words(taps, inputs) * terms;
  const int64_t tap_terms = is_depthwise ? 1 : joins_ ? pitch : run_terms;
  list.clear();
  int64_t row = 0;
  for (int64_t d = 0; d < taps[0]; ++d) {
    for (int64_t h = 0; h < taps[1]; ++h, row += runs_in_row(taps[2]) * run_terms) {
      for (int64_t w = 0; w < taps[2]; ++w) {
        list.push_back({row + w * tap_terms, chunk.weights.at({d, h, w})});
      }
    }
  }
}

int64_t Int8Layout::patch_bytes(int64_t images) const {
  constexpr int64_t kSpareBytes = 8 * kMostLanes * kWordBytes;  // For whole vectors and steps.
  return images * image_bytes + (by_matrices ? kMatrixSide * pixel_bytes : 0) + kSpareBytes;
}

double Int8Layout::product_cycles(int64_t vectors) const {
  if (by_matrices) return (vectors == 1 ? 2.0 : 1.5) / step_words;
  // One vector has too few sums to hide their latency.
  return is_depthwise ? 1 : (terms == 2 ? 0.7 : 0.5) + (vectors == 1 ? 0.4 : 0);
}

Range live_taps(Axis axis, Range outputs) {
  axis.padding_low -= outputs.begin * axis.stride, axis.output = outputs.size();
  return live_taps(Axes{axis})[0];
}

void Int8Pixels::list(const Int8Layout& layout, const Strides& result, int64_t images,
                      const Point& sizes) {
  places.clear(), results.clear(), tiles.clear();
  const int64_t row_pixels = layout.row_bytes / layout.pixel_bytes;
  int64_t half_start = 0;  // In steps of a pixel through the patch, as `position` is.

  // The row that the next pixel takes in the last tile, or in a new one.
  const auto add_row = [&](int64_t position) -> int64_t {
    const int64_t number = std::ssize(places);
    if (!tiles.empty()) {
      Tile& tile = tiles.back();
      tile.pixels.end = number + 1;
      if (!layout.by_matrices) {
        if (tile.pixels.size() <= layout.tile_rows) return tile.pixels.size() - 1;
      } else if (position - half_start < kMatrixSide) {
        return position - half_start + (tile.second_half ? kMatrixSide : 0);
      } else if (!tile.second_half) {
        tile.second_half = number, half_start = position;
        return kMatrixSide;
      }
      tile.pixels.end = number;
    }
    tiles.push_back({{number, number + 1}, 0});
    half_start = position;
    return 0;
  };

  for (int64_t n = 0; n < images; ++n) {
    for (int64_t d = 0; d < sizes[0]; ++d) {
      for (int64_t h = 0; h < sizes[1]; ++h) {
        const int64_t row = n * layout.rows.size() + layout.rows.pixel_slot({d, h, 0});
        for (int64_t w = 0; w < sizes[2]; ++w) {
          const int64_t position = row * row_pixels + w;
          places.push_back(
              {int32_t(position * layout.pixel_bytes), int16_t(add_row(position)), int16_t(n)});
          results.push_back(n * result.image_step + result.across({d, h, w}));
        }
      }
    }
  }
}

}  // namespace jaxconv::cpu
