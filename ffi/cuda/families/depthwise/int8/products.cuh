// The two ways to add one tap's products to a strip. Each has add(a, tap, channel, pixel_at, sums),
// where pixel_at(i) is the source's row under position i.
#pragma once

#include "cuda/common/ptx/bytes.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/families/depthwise/int8/arguments.h"

namespace jaxconv::cuda::depthwise_int8 {

// Groups from kGroup to kGroup channels. The source stays packed: each channel of the result takes
// dot products with the words that hold its group, against weights that are zero elsewhere. An
// integer has no NaN that this could spread.
template <int kGroup, bool kTransposed>
struct Packed {
  template <int kStrip, int kRun>
  __device__ static void add(const Arguments& a, uint32_t tap, int channel, auto pixel_at,
                             int (&sums)[kStrip][kRun]) {
    using Run = Words<kRun / 4>;
    Run pixels[kStrip] = {}, weights[kGroup];
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      const Row row = pixel_at(i);
      if (row.exists) pixels[i] = load_words<kRun / 4>(address_in(a.source, row.index, channel));
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      weights[i] = load_words<kRun / 4>(address_in(a.weights, tap * kGroup + i, channel));
    }
#pragma unroll
    for (int to = 0; to < kRun; ++to) {
#pragma unroll
      for (int word = 0; word < kRun / 4; ++word) {
        if (word / ceil_div(kGroup, 4) != to / 4 / ceil_div(kGroup, 4)) continue;
        const uint32_t factors = factors_of(weights, to, word);
#pragma unroll
        for (int i = 0; i < kStrip; ++i) {
          sums[i][to] = ptx::dot_product(pixels[i].word[word], factors, sums[i][to]);
        }
      }
    }
  }

 private:
  // What multiplies a word of the source, on the way to the run's channel `to`.
  __device__ static uint32_t factors_of(const auto& weights, int to, int word) {
    uint32_t factors = 0;
#pragma unroll
    for (int from = 4 * word; from < 4 * word + 4; ++from) {
      if (from / kGroup != to / kGroup) continue;
      const int input = kTransposed ? to : from, output = kTransposed ? from : to;
      const uint32_t bits = weights[input % kGroup].word[output / 4];
      const int place = from % 4 * 4;  // In a selector, which otherwise keeps `factors`.
      factors = __byte_perm(factors, bits, 0x3210 & ~(15 << place) | (4 + output % 4) << place);
    }
    return factors;
  }
};

// Any groups, at any address. The loads of a whole run would not fit the registers, so its halves
// take turns in the first places.
struct Bytewise {
  template <int kStrip, int kRun>
  __device__ static void add(const Arguments& a, uint32_t tap, int channel, auto pixel_at,
                             int (&sums)[kStrip][kRun]) {
    const auto load = [](const char* at) { return __ldg(reinterpret_cast<const int8_t*>(at)); };
#pragma unroll 1
    for (int turn = 0; turn < 2 * a.depth; ++turn) {
      const int k = turn / 2;
#pragma unroll
      for (int j = 0; j < kRun / 2; ++j) {
        const int to = min(channel + turn % 2 * kRun / 2 + j, a.destination.channels - 1);
        const auto [group, column] = a.columns.divmod(to);
        const int from = group * a.depth + k;
        const uint32_t row = a.is_transposed ? tap * a.columns.value + column : tap * a.depth + k;
        const int weight = load(address_in(a.weights, row, a.is_transposed ? from : to));
#pragma unroll
        for (int i = 0; i < kStrip; ++i) {
          const Row pixel = pixel_at(i);
          const int value = pixel.exists ? load(address_in(a.source, pixel.index, from)) : 0;
          const int sum = uint32_t(sums[i][j]) + weight * value;
          sums[i][j] = sums[i][j + kRun / 2], sums[i][j + kRun / 2] = sum;
        }
      }
    }
  }
};

}  // namespace jaxconv::cuda::depthwise_int8
