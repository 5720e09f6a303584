// One block's share of the portable kernel's matrix product, and the copies that feed it.
#pragma once

#include "cuda/common/tile.cuh"
#include "cuda/families/portable/im2col.cuh"

namespace jaxconv::cuda {

struct GemmBlock {
  int m, n;  // Of its first sum.
  int group, phase[kMaxRank], part;

  __device__ GemmBlock(const GemmArguments& a, Extent stage) {
    int index = blockIdx.x;
    n = take_digit(index, a.n_tiles) * stage.n;
    group = take_digit(index, a.groups);
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i) phase[i] = take_digit(index, a.phases[i]);
    m = take_digit(index, a.m_tiles) * stage.m;
    part = index;
  }
};

// A tile's rows run the way that its tensor's channels do, so nothing is transposed on the way in.
template <Scheme kScheme, Operation kOperation, Dtype kDtype, bool kHasBoundary>
class GemmLoader {
  static constexpr GemmLayout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads(), kElementBytes = size_of(kDtype);
  static constexpr int kK = kLayout.k_bytes() / kElementBytes;
  static constexpr bool kPixelsInK = kOperation == Operation::kBackwardWeight;

  template <int kSize, bool kAlongK>
  using Tile = SwizzledRows<kAlongK ? kSize : kK, (kAlongK ? kK : kSize) * kElementBytes>;

 public:
  static constexpr bool kAAlongK = !kPixelsInK, kBAlongK = kOperation == Operation::kBackwardData;
  using ATile = Tile<kScheme.stage.m, kAAlongK>;
  using BTile = Tile<kScheme.stage.n, kBAlongK>;
  static constexpr int kBOffset = ATile::kRows * ATile::kRowBytes;  // Within a stage.

  // The block must synchronise after this, and between one load and the next.
  __device__ GemmLoader(const GemmArguments& a, const GemmBlock& block,
                        const Im2col<kOperation>& im2col)
      : a_(a), block_(block), im2col_(im2col) {
    const int all_steps = ceil_div(kPixelsInK ? a.pixels : im2col.columns(), kK);
    const int each = all_steps / a.splits, longer = all_steps % a.splits;
    steps_ = each + (block.part < longer);
    k_ = (block.part * each + min(block.part, longer)) * kK;
    tabulate_pixels(kPixelsInK ? k_ : block.m);
  }

  __device__ int steps() const { return steps_; }

  // Starts the copies of the next step.
  __device__ void load(char* stage) {
    const Column column =
        im2col_.column((kPixelsInK ? block_.m : k_) + ACopy::column(a_.gathered.copy_bytes));
    kHasBoundary ? gather_a_with_boundary(stage, column) : gather_a(stage, column);
    if constexpr (kBAlongK) {
      gather_b(stage + kBOffset, column);
    } else if constexpr (kPixelsInK && kHasBoundary) {
      gather_b_with_boundary(stage + kBOffset);
    } else {
      copy_b(stage + kBOffset);
    }
    k_ += kK;
    if constexpr (kPixelsInK) tabulate_pixels(k_);
  }

 private:
  using ACopy = TileCopy<ATile, kThreads, kDtype>;
  using BCopy = TileCopy<BTile, kThreads, kDtype>;

  // Many threads copy from each row of A, but just one finds its pixel.
  __device__ void tabulate_pixels(int first) {
#pragma unroll
    for (int done = 0; done < ATile::kRows; done += kThreads) {
      const int row = done + threadIdx.x;
      if (row >= ATile::kRows) continue;
      if constexpr (kHasBoundary) {
        positions()[row] = {pixel_of_row(a_.boundary, first + row)};
      } else {
        pixels()[row] = im2col_.pixel(first + row);
      }
    }
  }

  __device__ IndexedPixel* pixels() const {
    IndexedPixel* table =
        reinterpret_cast<IndexedPixel*>(ptx::shared_memory() + kLayout.ring_bytes());
    return kPixelsInK ? table + (k_ & kK) : table;
  }

  // With a boundary, the table holds these instead.
  struct alignas(IndexedPixel) Position : Pixel {};
  __device__ Position* positions() const { return reinterpret_cast<Position*>(pixels()); }

  __device__ void gather_a(char* tile, const Column& column) const {
    const Source& source = a_.gathered;
    const int rows = a_.pixels - (kPixelsInK ? k_ : block_.m);
    const uint32_t byte = channel_byte(a_.gathered_channels.value, column.channel);
    ACopy::start(tile, source.copy_bytes, rows, [&](int row) -> ACopy::RowStart {
      const IndexedPixel pixel = pixels()[row];
      return {address_in(source, pixel.index + column.shift.index, byte),
              im2col_.inside(pixel, column)};
    });
  }

  __device__ void gather_a_with_boundary(char* tile, const Column& column) const {
    copy_located<ATile>(tile, a_.gathered.copy_bytes, a_.pixels - (kPixelsInK ? k_ : block_.m),
                        channel_byte(a_.gathered_channels.value, column.channel),
                        [&](const Pixel& row) { return im2col_.locate(row, column); });
  }

  __device__ void gather_b_with_boundary(char* tile) const {
    const int n = block_.n + BCopy::column(a_.dense.copy_bytes);
    copy_located<BTile>(
        tile, a_.dense.copy_bytes, n < a_.n ? a_.pixels - k_ : 0, channel_byte(a_.n, n),
        [&](const Pixel& row) { return Location(a_.dense, a_.boundary.dense, row); });
  }

  // Like TileCopy::start, but finding a row takes so much code that this loop does not unroll.
  template <class Tile>
  __device__ void copy_located(char* tile, int copy_bytes, int present_rows, uint32_t byte,
                               auto locate) const {
#pragma unroll 1
    for (uint32_t at = threadIdx.x * copy_bytes; at < Tile::kRows * Tile::kRowBytes;
         at += kThreads * copy_bytes) {
      const int row = at / Tile::kRowBytes;
      Copy copy{tile + Tile::offset(row, at % Tile::kRowBytes), a_.gathered.data, false};
      if (row < present_rows) {
        const Location location = locate(Position(positions()[row]));
        if (location.exists) copy.source = location.row + byte, copy.present = true;
      }
      __builtin_assume(__isGlobal(copy.source));
      with_copy_bytes<kDtype>(
          copy_bytes, [&]<int kBytes>() { start_copies<kBytes, 1>([&](int) { return copy; }); });
    }
  }

  // Backward-data's weights. Both operands have one width of copy, so they share the column.
  __device__ void gather_b(char* tile, const Column& column) const {
    const uint32_t first_row = uint32_t(column.tap) * a_.n + block_.n;
    const uint32_t byte = channel_byte(a_.gathered_channels.value, column.channel);
    const int rows = column.present ? a_.n - block_.n : 0;
    BCopy::start(tile, a_.dense.copy_bytes, rows, [&](int row) -> BCopy::RowStart {
      return {address_in(a_.dense, first_row + row, byte)};
    });
  }

  __device__ void copy_b(char* tile) const {
    const int n = block_.n + BCopy::column(a_.dense.copy_bytes);
    const int rows = n < a_.n ? (kPixelsInK ? a_.pixels : im2col_.columns()) - k_ : 0;
    BCopy::start(tile, a_.dense.copy_bytes, rows, [&](int row) -> BCopy::RowStart {
      return {address_in(a_.dense, k_ + row, channel_byte(a_.n, n))};
    });
  }

  __device__ uint32_t channel_byte(uint32_t group_channels, int channel) const {
    return (block_.group * group_channels + channel) * kElementBytes;
  }

  const GemmArguments& a_;
  const GemmBlock& block_;
  const Im2col<kOperation>& im2col_;
  int steps_, k_;
};

}  // namespace jaxconv::cuda
