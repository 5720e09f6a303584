// The int8 microkernels. Each multiplies a tile of pixels by a strip of outputs, into int32 sums.
#pragma once

#include "cpu/kernels/amx.h"
#include "cpu/kernels/int8/weights.h"
#include "cpu/kernels/microkernels.h"

namespace jaxconv::cpu::JAXCONV_ISA::int8 {

struct Product {
  std::span<const int32_t> runs;  // In bytes after a pixel.
  int64_t run_words;
  Columns weights;
  int64_t outputs;
  char* sums;
  int64_t sums_pitch;  // In bytes.
  bool adds;           // To what an earlier chunk left there.
};

using PixelRows = std::array<const char*, kTileRows>;

// A word of a pixel meets all outputs or, if depthwise, each lane has its own.
template <class Format, bool kIsDepthwise, int kRows, int kVectors>
[[gnu::noinline]] Queue multiply_panel(const PixelRows& pixels, const Product& product,
                                       int64_t output, Queue ahead) {
  const PixelRows rows = pixels;
  char* const to = product.sums + output * kWordBytes;
  const int64_t sums_pitch = product.sums_pitch;
  Words sums[kRows][kVectors];
  JAXCONV_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    sums[r][v] = product.adds ? load_as<Words>(to + r * sums_pitch + v * kVectorBytes) : Words{};
  }

  auto [weights, pitch] = product.weights.from(output);
  const auto multiply_word = [&](int64_t offset) JAXCONV_INLINED {
    Words w[kVectors];
    JAXCONV_UNROLL
    for (int v = 0; v < kVectors; ++v) w[v] = load_as<Words>(weights + v * pitch);
    JAXCONV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const char* const word = rows[r] + offset;
      const Words input = kIsDepthwise ? Words{} : broadcast_word(word);
      JAXCONV_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Format::accumulate(sums[r][v],
                           kIsDepthwise ? load_as<Words>(word + v * kVectorBytes) : input, w[v]);
      }
    }
    weights += kVectorBytes;
  };
  const int64_t run_bytes = product.run_words * kWordBytes;
  for (int64_t run : product.runs) {
    if constexpr (kIsDepthwise) {
      multiply_word(run + output * kWordBytes), ahead.ask();
    } else {
      int64_t offset = run;
      for (; offset < run + run_bytes && ahead.next != ahead.end; offset += kWordBytes) {
        multiply_word(offset), ahead.ask();
      }
      for (; offset < run + run_bytes; offset += kWordBytes) multiply_word(offset);
    }
  }

  JAXCONV_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    store_words(to + r * sums_pitch + v * kVectorBytes, sums[r][v]);
  }
  return ahead;
}

// Six rows at a time. Where fewer are left, the last is repeated.
template <class Format, bool kIsDepthwise>
JAXCONV_INLINE void multiply_in_vectors(const char* patch,
                                        std::span<const Int8Pixels::Place> places, Product product,
                                        Queue& ahead) {
  constexpr int kLeastRows = kIsDepthwise ? kTileRows : kRowsAtOnce;
  for (int64_t first = 0; first < std::ssize(places); first += kTileRows) {
    const int64_t height = std::ssize(places) - first;
    PixelRows rows;
    JAXCONV_UNROLL
    for (int64_t r = 0; r < kTileRows; ++r)
      rows[r] = patch + places[first + std::min(r, height - 1)].source;
    for (int64_t output = 0; output < product.outputs; output += kPanelWidth) {
      with_constant<kPanelVectors>(ceil_div(product.outputs - output, kLanes), [&]<int kVectors>() {
        with_constant<kTileRows / kLeastRows>(ceil_div(height, kLeastRows), [&]<int kParts>() {
          ahead = multiply_panel<Format, kIsDepthwise, kParts * kLeastRows, kVectors>(
              rows, product, output, ahead);
        });
      });
    }
    product.sums += kTileRows * product.sums_pitch;
  }
}

// AMX reads a pixel's runs where they lie in the patch, for 16 pixels at a time.
class Matrices {
 public:
  Matrices() = default;
  Matrices(const Matrices&) = delete;
  ~Matrices() {
    if (amx::kIsBuilt && step_words_) amx::release();
  }

  void select(int64_t step_words, int64_t pixel_bytes) {
    pixel_bytes_ = pixel_bytes;
    if (std::exchange(step_words_, step_words) == step_words) return;
    amx::Shapes shapes;
    for (int i = 0; i <= amx::kRight; ++i) {
      const bool holds_pixels = i == amx::kTop || i == amx::kBottom;
      shapes.row_bytes[i] = (holds_pixels ? step_words : kMatrixSide) * kWordBytes;
      shapes.rows[i] = i < amx::kLeft ? kMatrixSide : step_words;
    }
    amx::configure(shapes);
  }

  // `bottom` is null if the tile has one half.
  void multiply(const char* top, const char* bottom, const Product& product, Queue& ahead) const {
    for (int64_t output = 0; output < product.outputs; output += 2 * kLanes) {
      with_constant<2>(bottom ? 2 : 1, [&]<int kHalves>() {
        with_constant<2>(ceil_div(product.outputs - output, kLanes), [&]<int kVectors>() {
          ahead = multiply<kHalves, kVectors>(top, bottom, product, output, ahead);
        });
      });
    }
  }

  template <int kHalves, int kVectors>
  [[gnu::always_inline]] static void multiply_add() {
    amx::for_each_sums<kHalves, kVectors>([]<int kSums, int h, int v>() JAXCONV_INLINED {
      amx::multiply_add_bytes<kSums, amx::kTop + h, amx::kLeft + v>();
    });
  }

 private:
  template <int kHalves, int kVectors>
  [[gnu::always_inline]] Queue multiply(const char* top, const char* bottom, const Product& product,
                                        int64_t output, Queue ahead) const {
    const auto sums = [&](int half, int vector) JAXCONV_INLINED {
      return product.sums + half * kMatrixSide * product.sums_pitch +
             (output + vector * kLanes) * kWordBytes;
    };
    amx::for_each_sums<kHalves, kVectors>([&]<int kSums, int h, int v>() JAXCONV_INLINED {
      product.adds ? amx::load<kSums>(sums(h, v), product.sums_pitch) : amx::zero<kSums>();
    });
    auto [weights, pitch] = product.weights.from(output);
    const int64_t step = step_words_ * kWordBytes, run_bytes = product.run_words * kWordBytes;
    const int64_t pixel_bytes = pixel_bytes_;
    for (int64_t run : product.runs) {
      for (int64_t i = run; i < run + run_bytes; i += step, weights += step * kLanes) {
        amx::load<amx::kTop>(top + i, pixel_bytes);
        amx::stream<amx::kLeft>(weights, kVectorBytes);
        if (kVectors > 1) amx::stream<amx::kRight>(weights + pitch, kVectorBytes);
        if (kHalves > 1) amx::load<amx::kBottom>(bottom + i, pixel_bytes);
        multiply_add<kHalves, kVectors>();
        ahead.ask(4);
      }
    }
    amx::for_each_sums<kHalves, kVectors>([&]<int kSums, int h, int v>() JAXCONV_INLINED {
      amx::store<kSums>(sums(h, v), product.sums_pitch);
    });
    return ahead;
  }

  int64_t step_words_ = 0, pixel_bytes_ = 0;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA::int8
