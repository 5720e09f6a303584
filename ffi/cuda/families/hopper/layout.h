// How a Hopper block divides its threads and its shared memory. Planner and kernel both read it.
//
//   | stage 0: A, B | stage 1: A, B | ... | each consumer warp's staging buffers | barriers |
#pragma once

#include <algorithm>
#include <utility>

#include "cuda/common/ring.h"
#include "cuda/common/scheme.h"

namespace jaxconv::cuda::hopper {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kConsumers = 2;  // Warpgroups. One more holds the producers.
inline constexpr int kThreads = (1 + kConsumers) * kWarpgroupWarps * 32;
inline constexpr int kSharedBytes = 227 * 1024;

inline constexpr int kFragmentRows = 64;  // M of one wgmma...
inline constexpr int kWarpRows = 16;      // ...of which each warp holds this many.
inline constexpr int kKBlockBytes = 32;   // K of one wgmma.

// wgmma can transpose only elements of this size, so no others lie across K.
inline constexpr int kAcrossKElementBytes = 2;

// A warp hands results to TMA in boxes of kWarpRows rows.
inline constexpr int kStagingBytes = kWarpRows * 128;

// A line of a region is one period of the swizzle, so an operand may start at any line.
inline constexpr int kRegionWidth = 8;

// Swizzle patterns follow absolute addresses, and the longest repeats after so many bytes.
inline constexpr int kSwizzlePeriod = 1024;

// The 16-byte vectors of each `span`-byte row are permuted so that the same vector of eight
// consecutive rows never shares a bank. TMA and wgmma apply the same rule.
JAXCONV_HOST_DEVICE constexpr uint32_t swizzled(uint32_t address, int span) {
  return address ^ ((address >> 7) % (span / 16) << 4);
}

// One operand of a stage: `chunks` blocks, each of `rows` swizzled rows of `span` bytes.
// If K is contiguous, a row is one M or N index. If not, a row is one K index, and a chunk is as
// many M or N indices as fit in the span.
struct Operand {
  bool k_contiguous;
  int span, rows, chunks;

  static constexpr Operand along_k(int size, int span) { return {true, span, size, 1}; }
  static constexpr Operand across_k(int size, int k_bytes, int span) {
    return {false, span, k_bytes / kAcrossKElementBytes, size * kAcrossKElementBytes / span};
  }

  constexpr int chunk_bytes() const { return rows * span; }
  constexpr int bytes() const { return chunks * chunk_bytes(); }
  constexpr int chunk_width() const { return span / kAcrossKElementBytes; }

  // Where the wgmma operand that starts at M or N index `first`, in k-block `k_block`, begins.
  constexpr int offset(int first, int k_block) const {
    return k_contiguous ? first * span + k_block * kKBlockBytes
                        : first / chunk_width() * chunk_bytes() +
                              k_block * kKBlockBytes / kAcrossKElementBytes * span;
  }
};

// What one load of A serves. With a halo, that is several taps: part of the reduction in forward
// and backward-data, and successive rows in backward-weight.
struct Halo {
  int k_taps = 1, m_taps = 1;
  // The layer is 1D: a region's lines are positions, and its columns are images.
  bool series = false;

  constexpr int taps() const { return k_taps * m_taps; }
};

inline constexpr Halo kImageHalo{.k_taps = 3}, kImageWeightHalo{.m_taps = 3};
inline constexpr Halo kSeriesHalo{.k_taps = 4, .series = true};
inline constexpr Halo kSeriesWeightHalo{.m_taps = 16, .series = true};

struct Layout : Halo {
  Scheme scheme;

  constexpr Layout(const Scheme& scheme, const Halo& halo) : Halo(halo), scheme(scheme) {}

  // Consumers either share each tile, or take whole tiles in turn ("ping-pong"), so that one
  // multiplies while the other stores.
  constexpr bool ping_pong() const {
    return scheme.partition.m == scheme.stage.m && scheme.partition.n == scheme.stage.n;
  }
  constexpr int fragments() const { return scheme.partition.m / kFragmentRows; }
  constexpr int tap_k_bytes() const { return scheme.stage_k_bytes() / k_taps; }
  constexpr int k_blocks() const { return tap_k_bytes() / kKBlockBytes; }
  // In backward-weight, K is pixels.
  constexpr int step_pixels() const { return scheme.stage_k_bytes() / kAcrossKElementBytes; }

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
    return series && m_taps > 1 ? scheme.swizzle / kAcrossKElementBytes : kFragmentRows;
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

  // The widest chunk of B, and subtile of the sums, that divides a consumer's columns.
  constexpr int subtile_columns() const { return padded(scheme.partition.n) % 64 == 0 ? 64 : 32; }
  constexpr int staging_span(int element_bytes) const {
    return std::min(subtile_columns() * element_bytes, kStagingBytes / kWarpRows);
  }

  constexpr Operand a_along_k() const {
    return Operand::along_k(scheme.stage.m + halo_rows(), scheme.swizzle);
  }
  constexpr Operand a_across_k() const {
    const int k_bytes = scheme.stage_k_bytes() + halo_rows() * kAcrossKElementBytes;
    return Operand::across_k(scheme.stage.m / m_taps, k_bytes, scheme.swizzle);
  }
  constexpr Operand b_along_k() const {
    return Operand::along_k(padded(scheme.stage.n), scheme.swizzle);
  }
  constexpr Operand b_across_k() const {
    return Operand::across_k(padded(scheme.stage.n), tap_k_bytes(),
                             subtile_columns() * kAcrossKElementBytes);
  }

  constexpr int a_bytes() const { return (k_taps > 1 ? a_along_k() : a_across_k()).bytes(); }
  constexpr int b_bytes() const { return padded(scheme.stage.n) * scheme.stage_k_bytes(); }
  constexpr int b_start() const { return round_up(a_bytes(), kSwizzlePeriod); }
  constexpr int stage_bytes() const { return b_start() + b_bytes(); }

  constexpr int barrier_bytes() const {
    return RingLayout::barrier_bytes(scheme.stages, kConsumers);
  }

  // For each warp: as many as there is room for, up to four.
  constexpr int staging_buffers() const {
    const int room = kSharedBytes - staging_start() - barrier_bytes();
    return std::min(4, room / (kConsumers * kWarpgroupWarps * kStagingBytes));
  }
  constexpr int staging_start() const { return scheme.stages * stage_bytes(); }
  constexpr int barriers_start() const {
    return staging_start() + kConsumers * kWarpgroupWarps * staging_buffers() * kStagingBytes;
  }
  constexpr int shared_bytes() const { return barriers_start() + barrier_bytes(); }

  constexpr RingLayout ring() const {
    return {.stages = scheme.stages,
            .stage_bytes = stage_bytes(),
            .b_start = b_start(),
            .transaction_bytes = a_bytes() + b_bytes(),
            .barriers_start = barriers_start(),
            .cluster = scheme.cluster,
            .consumers = kConsumers,
            .consumer_warps = kWarpgroupWarps,
            .ping_pong = ping_pong()};
  }
};

}  // namespace jaxconv::cuda::hopper
