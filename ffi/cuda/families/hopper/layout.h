// How a Hopper block divides its threads and its shared memory. Planner and kernel both read it.
//
//   | stage 0: A, B | stage 1: A, B | ... | the consumers' staging buffers, or slabs | barriers |
#pragma once

#include <algorithm>
#include <utility>

#include "cuda/common/ring.h"
#include "cuda/common/scheme.h"
#include "cuda/families/hopper/shares.h"

namespace jaxconv::cuda::hopper {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kConsumers = 2;  // Warpgroups. One more holds the producers.
inline constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
inline constexpr int kSharedBytes = 227 * 1024, kBarriersStart = kSharedBytes - 1024;

inline constexpr int kFragmentRows = 64;  // M of one wgmma...
inline constexpr int kWarpRows = 16;      // ...of which each warp holds this many.
inline constexpr int kKBlockBytes = 32;   // K of one wgmma.

inline constexpr int kWidestSpan = 128;  // Of a swizzled row, in bytes.

// A line of a region is one period of the swizzle, so an operand may start at any line.
inline constexpr int kRegionWidth = 8;

// Swizzle patterns follow absolute addresses, and the longest repeats after so many bytes.
inline constexpr int kSwizzlePeriod = 1024;

// The 16-byte vectors of each `span`-byte row are permuted so that the same vector of eight
// consecutive rows never shares a bank. TMA and wgmma apply the same rule.
JAXCONV_HOST_DEVICE constexpr uint32_t swizzled(uint32_t address, int span) {
  return address ^ (address >> 3 & (span - 16));
}

// One operand of a stage: `chunks` blocks, each of `rows` swizzled rows of `span` bytes.
// If K is contiguous, a row is one M or N index. If not, a row is one K index, and a chunk is as
// many M or N indices as fit in the span.
struct Operand {
  bool k_contiguous;
  int span, rows, chunks;
  int element_bytes = 0;  // Matters only across K.

  static constexpr Operand along_k(int size, int span) { return {true, span, size, 1}; }
  static constexpr Operand across_k(int size, int k_bytes, int span, int element_bytes) {
    return {false, span, k_bytes / element_bytes, size * element_bytes / span, element_bytes};
  }

  constexpr int chunk_bytes() const { return rows * span; }
  constexpr int bytes() const { return chunks * chunk_bytes(); }
  constexpr int chunk_width() const { return k_contiguous ? 0 : span / element_bytes; }

  // Where the wgmma operand that starts at M or N index `first`, in k-block `k_block`, begins.
  constexpr int offset(int first, int k_block) const {
    return k_contiguous ? first * span + k_block * kKBlockBytes
                        : first / chunk_width() * chunk_bytes() +
                              k_block * kKBlockBytes / element_bytes * span;
  }
};

// Of which call a kernel has the steps, beyond the common ones.
enum class Fuses { kNoMore, kValue, kInputGradient, kWeightGradient };

// For each thread of a role. A block starts with an equal share of 65536.
struct Registers {
  int producer, helper, consumer;
  int helper_runs = 0, consumer_runs = 0;  // That those hold at once, in a fused kernel.
};

// What sets the Hopper families apart.
struct Variant {
  // What one load of A serves. With a halo, that is several taps: part of the reduction in forward
  // and backward-data, and successive rows in backward-weight.
  int k_taps = 1, m_taps = 1;
  // The layer is 1D: a region's lines are positions, and its columns are images.
  bool series = false;
  // wgmma takes the tile's 64 columns as its M, and all the tile's rows as its N.
  bool swapped = false;
  // float32 lies across K, and one more warpgroup transposes B: see tf32.cuh.
  bool transposes = false;
  // One more warpgroup rewrites A, and forward and backward-data leave through slabs: see
  // fused.cuh.
  Fuses fuses = Fuses::kNoMore;
  // With two, float32 keeps all its bits, and a stage holds both limbs of B: see tf32x3.cuh.
  int limbs = 1;

  constexpr int taps() const { return k_taps * m_taps; }
  constexpr int products() const { return limbs > 1 ? 3 : 1; }  // Of limbs, for each term.
  constexpr bool has_helpers() const { return transposes || fuses != Fuses::kNoMore; }
  constexpr bool has_slabs() const {
    return fuses == Fuses::kValue || fuses == Fuses::kInputGradient;
  }
  // Whether the helpers can bring in input_residual or saved.
  constexpr bool reads_second() const {
    return fuses == Fuses::kInputGradient || (fuses == Fuses::kValue && taps() == 1);
  }
};

inline constexpr Variant kImageHalo{.k_taps = 3}, kImageWeightHalo{.m_taps = 3};
inline constexpr Variant kSwappedImageHalo{.k_taps = 3, .swapped = true};
inline constexpr Variant kSeriesHalo{.k_taps = 4, .series = true};
inline constexpr Variant kSeriesWeightHalo{.m_taps = 16, .series = true};
inline constexpr Variant kTf32Weights{.transposes = true};
inline constexpr Variant kTf32x3{.limbs = 2}, kTf32x3Weights{.transposes = true, .limbs = 2};
inline constexpr Variant kFusedValue{.fuses = Fuses::kValue};
inline constexpr Variant kFusedValueHalo{.k_taps = 3, .fuses = Fuses::kValue};
inline constexpr Variant kGated{.fuses = Fuses::kInputGradient};
inline constexpr Variant kGatedHalo{.k_taps = 3, .fuses = Fuses::kInputGradient};
inline constexpr Variant kFusedWeights{.fuses = Fuses::kWeightGradient};
inline constexpr Variant kFusedWeightsHalo{.m_taps = 3, .fuses = Fuses::kWeightGradient};

struct Layout : Variant {
  Scheme scheme;

  constexpr Layout(const Scheme& scheme, const Variant& variant)
      : Variant(variant), scheme(scheme) {}

  constexpr int threads() const { return (1 + kConsumers + has_helpers()) * kWarpgroupWarps * 32; }
  // The widest tiles keep all their sums in registers until the last slab has left.
  constexpr Registers registers() const {
    const bool is_widest = scheme.partition.n == 256;
    switch (fuses) {
      case Fuses::kNoMore:
        return transposes ? Registers{24, 56, 216} : Registers{24, 0, 240};
      case Fuses::kValue:
        return {32, 96, 192, has_halo() ? 5 : 4, is_widest ? 2 : 4};
      case Fuses::kInputGradient:
        if (has_halo()) return {24, 104, 192, 3, 2};
        return is_widest ? Registers{24, 88, 200, 2, 2} : Registers{24, 120, 184, 4, 2};
      case Fuses::kWeightGradient:
        return {24, 88, 200, 5};
    }
    __builtin_unreachable();
  }

  // Of an operand that lies across K. wgmma itself can transpose only 16-bit elements.
  constexpr int across_k_bytes() const { return transposes ? 4 : 2; }

  // Consumers either share each tile, or take whole tiles in turn ("ping-pong"), so that one
  // multiplies while the other stores.
  constexpr bool ping_pong() const {
    return scheme.partition.m == scheme.stage.m && scheme.partition.n == scheme.stage.n;
  }
  constexpr int warps_of_tile() const { return ping_pong() ? kWarpgroupWarps : kConsumerWarps; }
  constexpr int fragments() const { return ceil_div(scheme.partition.m, kFragmentRows); }
  constexpr int tap_k_bytes() const { return scheme.stage_k_bytes() / k_taps; }
  constexpr int k_blocks() const { return tap_k_bytes() / kKBlockBytes; }
  // In backward-weight, K is pixels.
  constexpr int step_pixels() const { return scheme.stage_k_bytes() / across_k_bytes(); }

  constexpr bool has_halo() const { return taps() > 1; }
  constexpr int halo_lines() const { return taps() - 1; }
  constexpr int halo_rows() const { return halo_lines() * kRegionWidth; }
  constexpr int region_height() const {
    return (m_taps > 1 ? step_pixels() : scheme.stage.m) / kRegionWidth;
  }
  // Forward and backward-data leave a region of series as it is in memory, one series after the
  // other. Eight neighbouring rows of the product are then eight lines of one column.
  constexpr bool by_columns() const { return series && k_taps > 1; }
  constexpr int column_bytes() const { return (region_height() + halo_lines()) * scheme.swizzle; }
  // In backward-weight, so many rows have one tap, and the next ones the tap below. A series stacks
  // narrow chunks this way, so that 48 channels fill whole fragments.
  constexpr int tap_rows() const {
    return series && m_taps > 1 ? scheme.swizzle / across_k_bytes() : kFragmentRows;
  }
  // Which of the loaded rows a row of the product is, and how many lines down it reads.
  constexpr std::pair<int, int> source_of_row(uint32_t row) const {
    const uint32_t block = row / tap_rows();
    return {block / m_taps * tap_rows() + row % tap_rows(), block % m_taps};
  }
  // What a tile's `row` counts: rows, or whole regions.
  constexpr int positions_per_tile() const { return k_taps > 1 ? 1 : scheme.stage.m; }

  // Loads and stores move at least 32 columns at a time, whatever wgmma multiplies.
  static constexpr int padded(int columns) { return round_up(columns, 32); }

  // The widest swizzled row that divides a consumer's columns: a chunk of B, or a staging buffer.
  constexpr int span_of(int element_bytes) const {
    return padded(scheme.partition.n) * element_bytes % kWidestSpan ? kWidestSpan / 2 : kWidestSpan;
  }

  constexpr Operand a_along_k() const {
    return Operand::along_k(scheme.stage.m + halo_rows(), scheme.swizzle);
  }
  constexpr Operand a_across_k() const {
    const int k_bytes = scheme.stage_k_bytes() + halo_rows() * across_k_bytes();
    return Operand::across_k(scheme.stage.m / m_taps, k_bytes, scheme.swizzle, across_k_bytes());
  }
  constexpr Operand b_along_k() const {
    return Operand::along_k(padded(scheme.stage.n), scheme.swizzle);
  }
  constexpr Operand b_across_k() const {
    return Operand::across_k(padded(scheme.stage.n), tap_k_bytes(), span_of(across_k_bytes()),
                             across_k_bytes());
  }

  constexpr int a_bytes() const { return (k_taps > 1 ? a_along_k() : a_across_k()).bytes(); }
  constexpr int b_bytes() const { return limbs * padded(scheme.stage.n) * scheme.stage_k_bytes(); }
  constexpr int b_start() const { return round_up(a_bytes(), kSwizzlePeriod); }
  constexpr int stage_bytes() const { return b_start() + b_bytes(); }

  // A staging buffer is some columns of a fragment. `size` is that of a result, in bytes.
  constexpr int buffer_bytes(int size) const { return kFragmentRows * span_of(size); }
  constexpr int buffer_columns(int size) const {
    return size == 2 ? span_of(2) / 2 : span_of(4) / 4;
  }
  constexpr int buffers_in_partition(int size) const {
    return fragments() * padded(scheme.partition.n) / buffer_columns(size);
  }
  // For each consumer, beside a ring of so many stages.
  constexpr int room_for_buffers(int stages, int size) const {
    return (kBarriersStart - stages * stage_bytes()) / (kConsumers * buffer_bytes(size));
  }

  // The helpers take a load in batches of so many passes, as large as their registers allow.
  constexpr Passes passes() const {
    return {(has_slabs() ? a_along_k() : a_across_k()).rows, scheme.swizzle};
  }
  constexpr int runs_reworked() const {
    return ceil_div(passes().count(), ceil_div(passes().count(), registers().helper_runs));
  }

  // Slabs take the place of the staging buffers. Each is as high as fits.
  constexpr int slabs_start() const { return scheme.stages * stage_bytes(); }
  constexpr Slab slab() const {
    Slab slab{kWarpRows, scheme.partition.n};
    while (slabs_start() + kConsumerWarps * slab.bytes() > kBarriersStart) slab.rows /= 2;
    return slab;
  }

  constexpr RingLayout ring() const {
    return {.most_stages = scheme.stages,
            .stage_bytes = stage_bytes(),
            .b_start = b_start(),
            .barriers_start = kBarriersStart,
            .cluster = scheme.cluster,
            .consumers = kConsumers,
            .consumer_warps = kWarpgroupWarps,
            .ping_pong = ping_pong(),
            .take_turns = ping_pong() || limbs > 1,
            .helper_warps = has_helpers() * kWarpgroupWarps};
  }
  // One for each consumer warp.
  constexpr int residual_barriers_start() const { return kBarriersStart + ring().barrier_bytes(); }
};

}  // namespace jaxconv::cuda::hopper
