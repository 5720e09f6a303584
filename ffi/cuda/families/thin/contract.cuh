// Wide to thin: a layer that ends in an image, or a stem's backward-data. Reading the source is the
// cost. Each of its pixels meets all the taps at once, so the taps fill the columns of mma.
//
//   wide --> registers --mma--> a region of products for each term --add up, epilogue--> thin
#pragma once

#include "cuda/common/halo/rows.cuh"
#include "cuda/common/writer.cuh"
#include "cuda/families/thin/terms.cuh"

namespace jaxconv::cuda {

template <Scheme kScheme, Dtype kDtype>
struct Contract {
  using Arguments = ThinArguments;
  static constexpr ThinLayout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    const auto [first_tile, group_index] = a.groups.divmod(blockIdx.x);
    const Group group(a, group_index);
    stage_weights(a, group);
#pragma unroll 1
    for (uint32_t index = first_tile; index < a.tiling.tiles; index += a.tile_step) {
      const Tile tile(a.tiling, index);
      __syncthreads();
#pragma unroll 1
      for (int first = threadIdx.x / 32 * kRows; first < region_pixels(a);
           first += kScheme.stage.m) {
        multiply(a, tile, group, first);
      }
      __syncthreads();
      add_up(a, tile, group);
    }
  }

 private:
  static constexpr int kRows = kScheme.partition.m, kTerms = kScheme.stage.n, kPairs = kTerms / 16;
  // A lane loads 16 bytes at a time, which are its share of two steps of K. The weights' rows are
  // shuffled to match.
  static constexpr int kSteps = kScheme.partition.k * Scheme::kKUnitBytes / 32, kLoads = kSteps / 2;
  static constexpr int kRun = 4;

  using Sums = float[kRows / 16][2 * kPairs][4];
  using Pixels = Words<4>[kRows / 8][kLoads];

  __device__ static int region_pixels(const Arguments& a) {
    return a.tiling.axes[kDepth].extent * a.pixels.pitch[kDepth] / sizeof(float);
  }
  __device__ static char* products(const Arguments& a, int term) {
    return ptx::shared_memory() + a.tile_offset + term * a.pixels.bytes;
  }

  __device__ static void stage_weights(const Arguments& a, Group group) {
    const int pairs = a.term_blocks.value * a.k_steps * kPairs;
    stage_fragment_pairs<kDtype, kThreads>(
        ptx::shared_memory(), pairs, a.weights, [&](int pair, int word, int element) {
          const auto [step, block] = a.term_blocks.divmod(pair / kPairs);
          const int term = block * kTerms + pair % kPairs * 16 + word / 2 * 8 + ptx::mma_row();
          const int byte = step / 2 * 64 + ptx::mma_slot() * 16 + step % 2 * 8 + word % 2 * 4;
          const int channel = byte / size_of(kDtype) + element;
          const auto [tap, thin_channel] = a.thin_channels.divmod(term);
          const bool exists = term < a.terms && channel < a.wide_channels;
          const int first = group.weight + weight_index(a, tap, thin_channel);
          return exists ? first + channel * a.wide_stride : kAbsent;
        });
  }

  __device__ static Row source_row(const Arguments& a, const Tile& tile, int pixel) {
    const int w = take_digit(pixel, a.pixels.width);
    const auto [d, h] = a.pixels.height.divmod(pixel);
    Row row = row_in_tensor(a.pixels, tile.source, {d, h, w});
    row.exists &= d < a.tiling.axes[kDepth].extent;
    return row;
  }

  __device__ static void load(Pixels& pixels, const Arguments& a, const Row (&rows)[kRows / 8],
                              Group group, int step) {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const uint32_t byte = 32 * step + 16 * ptx::mma_slot();
      const char* address =
          address_in(a.wide, rows[i].index, group.wide_channel * size_of(kDtype) + byte);
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        const bool exists = rows[i].exists && byte + 64 * j < a.wide_channels * size_of(kDtype);
        pixels[i][j] = exists ? load_words<4>(address + 64 * j) : Words<4>{};
      }
    }
  }

  __device__ static void multiply(const Arguments& a, const Tile& tile, Group group, int first) {
    Row rows[kRows / 8];
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i)
      rows[i] = source_row(a, tile, first + 8 * i + ptx::mma_row());
    Pixels pixels;
#pragma unroll 1
    for (int block = 0; block < a.term_blocks.value; ++block) {
      Sums sums = {};
#pragma unroll 1
      for (int step = 0; step < a.k_steps; step += kSteps) {
        if (block == 0 || a.k_steps > kSteps) load(pixels, a, rows, group, step);
#pragma unroll
        for (int k = 0; k < kSteps; ++k) {
          uint32_t fragments[kRows / 16][4];
#pragma unroll
          for (int i = 0; i < kRows / 4; ++i) {
            fragments[i / 4][i % 4] = pixels[i / 4 * 2 + i % 2][k / 2].word[k % 2 * 2 + i % 4 / 2];
          }
          const int weights = (step + k) * a.term_blocks.value + block;
          multiply_by_pairs<kDtype, kRows / 16, kPairs>(
              sums, fragments, ptx::shared_memory() + weights * kLayout.weight_step_bytes());
        }
      }
      keep(sums, a, block * kTerms, first);
    }
  }

  __device__ static void keep(const Sums& sums, const Arguments& a, int first_term, int first) {
#pragma unroll
    for (int column = 0; column < 4 * kPairs; ++column) {
      const int term = first_term + column / 2 * 8 + 2 * ptx::mma_slot() + column % 2;
      float* region = reinterpret_cast<float*>(products(a, term)) + first + ptx::mma_row();
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i) {
        if (term < a.terms) region[8 * i] = sums[i / 2][column / 2][i % 2 * 2 + column % 2];
      }
    }
  }

  // A warp takes 32 positions of one phase at a time.
  __device__ static void add_up(const Arguments& a, const Tile& tile, Group group) {
    const int channels = a.thin_channels.value;
    const auto add_batch = [&](int index, int first) {
      const TilePhase phase(a.tiling, tile, index);
      const Position position = position_at(first + threadIdx.x % 32, a.walk_height, a.walk_width);
      const Row row{int(phase.result_pixel(position)), phase.holds(position)};
#pragma unroll 1
      for (int channel = 0; row.exists && channel < channels; channel += kRun) {
        float sums[1][kRun] = {};
        add_taps(sums[0], a, phase, position, channel);
        Writer<kDtype, kRun>(a.destination, 0, group.thin_channel + channel, channels - channel)
            .write(sums, [&](int) { return row; });
      }
    };
    const int warp = threadIdx.x / 32;
    share_positions(a.walk_length, a.tiling.phases, 32, warp, kLayout.warps(), add_batch);
  }

  __device__ static void add_taps(float (&sums)[kRun], const Arguments& a, const TilePhase& phase,
                                  Position position, int channel) {
    const TileAxis& width = a.tiling.axes[kWidth];
    const int tap_bytes = a.thin_channels.value * a.pixels.bytes;
    const char* window = products(a, channel) + offset_in_region(a.pixels, position);
    phase.for_each_tap_row(a.pixels, [&](int offset, int tap) {
      const char* product = window + offset + tap * tap_bytes;
#pragma unroll 1
      for (int t = 0; t < phase.taps[kWidth].taps; ++t) {
#pragma unroll
        for (int c = 0; c < kRun; ++c) {
          if (channel + c >= a.thin_channels.value) continue;
          sums[c] += *reinterpret_cast<const float*>(product + c * a.pixels.bytes);
        }
        product += width.tap_step * tap_bytes + width.spacing * int(sizeof(float));
      }
    });
  }
};

}  // namespace jaxconv::cuda
