// The way out, and the residual's way in:
//
//   residual --TMA--> buffers --ldmatrix--> sums --stmatrix--> buffers --TMA--> result
//
// A round moves as many buffers as there is room for, behind one wait and one fence. Each warp
// sends and fetches its own rows of them, so no warp waits for another unless operands are swapped.
#pragma once

#include "cuda/common/ptx/cp_async.cuh"
#include "cuda/common/ptx/tma.cuh"
#include "cuda/families/hopper/accumulator.cuh"
#include "cuda/families/hopper/arguments.h"
#include "cuda/families/hopper/buffer.cuh"
#include "cuda/families/hopper/tile.cuh"

namespace jaxconv::cuda::hopper {

template <class Tile>
class Staging {
  static constexpr Layout kLayout = Tile::kLayout;
  using Sums = Partition<kLayout>::Sums;
  static_assert(kLayout.room_for_buffers(kLayout.scheme.stages, 4) > 0,
                "the stages leave no shared memory for the epilogue");
  static_assert(kEveryFloat<Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat32>);

 public:
  // For one thread, before the block's first barrier.
  __device__ static void init_barriers() {
    for (int warp = 0; warp < kConsumerWarps; ++warp) ptx::mbarrier_init(barrier(warp), 1);
    ptx::fence_mbarrier_init();
  }

  __device__ Staging(const Output& output, const Buffering& buffering, int warp)
      : output_(output), buffering_(buffering), partition_{warp} {}

  // Starts the residual's first round, which lands while the tile is multiplied. The later rounds
  // come as far as L2.
  __device__ void prefetch_residual(const Tile& tile) const {
    fetch(tile, own_room(), 0);
    if (output_.route != Route::kTiled || !ptx::elect_one()) return;
    for_each_fragment({0, count()}, buffering_.own.buffers, size(),
                      [&](const Boxes& boxes) { tile.prefetch_residual(boxes); });
  }

  // After the block's last tile nothing more is loaded, so the ring's memory serves as buffers.
  __device__ void take_over(RingOf<kLayout>& ring) {
    if (buffering_.ring.buffers <= buffering_.own.buffers) return;
    ring.drain();
    has_ring_ = true;
  }

  __device__ void read_residual(const Tile& tile, Sums& sums, auto step) {
    using enum Dtype;
    Room room = own_room();
#pragma unroll 1
    for (int first = 0; first < count(); first += room.buffers) {
      if (first > 0) {
        ptx::fence_async_proxy();
        fetch(tile, room = best_room(), first);
      }
      await_fetch();
      const auto read = [&]<Dtype kDtype>(const auto& buffers) {
        for_each_buffer<size_of(kDtype)>(room, first, [&](int index, uint32_t address) {
          buffers.template read<kDtype>(index, address, sums, step);
        });
      };
      if (dtype() == kBfloat16) {
        read.template operator()<kBfloat16>(HalfBuffers<kLayout>(partition_));
      } else if (dtype() == kFloat16) {
        read.template operator()<kFloat16>(HalfBuffers<kLayout>(partition_));
      } else {
        read.template operator()<kFloat32>(FloatBuffers<kLayout>(partition_));
      }
    }
  }

  __device__ void store(const Tile& tile, const Sums& sums) const {
    dtype() == Dtype::kFloat32 ? store_as<FloatBuffers<kLayout>, 4>(tile, sums)
                               : store_as<HalfBuffers<kLayout>, 2>(tile, sums);
  }

  // Shared memory must outlive the stores that read it.
  __device__ static void drain() { ptx::wait_until_stores_have_read<0>(); }

 private:
  struct Room {
    uint32_t start;
    int buffers;
  };

  template <class Buffers, int kSize>
  __device__ void store_as(const Tile& tile, const Sums& sums) const {
    Buffers buffers(partition_);
    buffers.prepare(sums, dtype());
    const Room room = best_room();
#pragma unroll 1
    for (int first = 0; first < Buffers::kCount; first += room.buffers) {
      await_free_buffers();
      for_each_buffer<kSize>(room, first,
                             [&](int index, uint32_t address) { buffers.write(index, address); });
      send(tile, room, first, kSize);
    }
  }

  __device__ void send(const Tile& tile, Room room, int first, int size) const {
    if (is_scattered()) {
      sync();
      char* part = static_cast<char*>(output_.epilogue.result) + tile.split * output_.part_bytes;
      return for_each_vector(tile, room, first, size, [&](uint32_t address, int64_t byte) {
        *reinterpret_cast<uint4*>(part + byte) = ptx::load_shared_16(address);
      });
    }
    ptx::fence_async_proxy();
    sync();
    if (!ptx::elect_one()) return;
    for_each_fragment(room, first, size, [&](const Boxes& boxes) { tile.store_result(boxes); });
    ptx::commit_stores();
  }

  __device__ void fetch(const Tile& tile, Room room, int first) const {
    await_free_buffers();
    if (is_scattered()) {
      const char* residual = static_cast<const char*>(output_.epilogue.residual);
      for_each_vector(tile, room, first, size(), [&](uint32_t address, int64_t byte) {
        ptx::cp_async<16>(ptx::shared_memory() + (address - ptx::shared_base()), residual + byte,
                          true);
      });
      return ptx::cp_async_commit();
    }
    if (!ptx::elect_one()) return;
    const uint32_t landed = barrier(partition_.warp);
    ptx::mbarrier_arrive_expecting(landed, min(room.buffers, count() - first) * box_bytes(size()));
    for_each_fragment(room, first, size(),
                      [&](const Boxes& boxes) { tile.load_residual(boxes, landed); });
  }

  __device__ void await_fetch() {
    if (is_scattered()) {
      ptx::cp_async_wait<0>();
    } else {
      ptx::mbarrier_wait(barrier(partition_.warp), parity_);
      parity_ ^= 1;
    }
    sync();
  }

  __device__ void await_free_buffers() const {
    ptx::wait_until_stores_have_read<0>();
    sync();
  }

  // Of the threads that share rows of the buffers.
  __device__ void sync() const {
    kLayout.swapped ? ptx::sync_warpgroup(partition_.consumer()) : __syncwarp();
  }

  // Registers cannot be indexed, so this asks of every buffer whether it is in the round.
  template <int kSize>
  __device__ static void for_each_buffer(Room room, int first, auto visit) {
    constexpr int kBytes = kLayout.buffer_bytes(kSize);
#pragma unroll
    for (int index = 0; index < kLayout.buffers_in_partition(kSize); ++index) {
      if (uint32_t(index - first) < room.buffers) {
        visit(index, room.start - first * kBytes + index * kBytes);
      }
    }
  }

  // A round's boxes, fragment by fragment, so that the place of their rows is found once.
  __device__ void for_each_fragment(Room room, int first, int size, auto visit) const {
    constexpr uint32_t kColumns = Partition<kLayout>::kColumns;
    const int width = Layout(kLayout).buffer_columns(size), own = partition_.first_column();
    const uint32_t bytes = kWarpgroupWarps * box_bytes(size);
    uint32_t address = room.start + partition_.warp_in_group() * box_bytes(size);
    int row = partition_.warp_row(first * width / kColumns), column = first * width % kColumns;
    int left = min(room.buffers * width, kLayout.fragments() * int(kColumns) - first * width);
#pragma unroll 1
    for (; left > 0; row += kFragmentRows, column = 0) {
      const int columns = min(left, int(kColumns) - column);
      visit(Boxes{row, own + column, own + column + columns, width, address, bytes});
      left -= columns, address += columns * kFragmentRows * size;
    }
  }

  // Where no map can place the rows: visit(address, byte of the result) for every 16 bytes.
  __device__ void for_each_vector(const Tile& tile, Room room, int first, int size,
                                  auto visit) const {
    if constexpr (Tile::kHasPhases) {
      const int lane = ptx::lane_index(), span = Layout(kLayout).span_of(size);
      const int byte = lane * 16 & span - 1, rows_at_once = span == 128 ? 4 : 8;
      for_each_fragment(room, first, size, [&](const Boxes& boxes) {
        // Finding a row's pixel takes a chain of divisions, so the lanes find them all at once.
        const int pixels = tile.pixel(boxes.row + lane % kWarpRows);
        boxes.for_each([&](int box_column, uint32_t address) {
          const int column = tile.column + box_column + (size == 2 ? byte / 2 : byte / 4);
#pragma unroll
          for (int top = 0; top < kWarpRows; top += rows_at_once) {
            const int row = top + lane * rows_at_once / 32;
            const int pixel = __shfl_sync(~0u, pixels, row);
            if (pixel >= 0 && column < output_.columns) {
              visit(address + swizzled(row * span + byte, span),
                    output_.element(pixel, tile.group, column) * size);
            }
          }
        });
      });
    }
  }

  __device__ Room own_room() const {
    return {ptx::shared_base() + buffering_.own.start(partition_.consumer()),
            buffering_.own.buffers};
  }

  __device__ Room best_room() const {
    if (!has_ring_) return own_room();
    return {ptx::shared_base() + buffering_.ring.start(partition_.consumer()),
            buffering_.ring.buffers};
  }

  __device__ static uint32_t barrier(int warp) {
    return ptx::shared_base() + kLayout.residual_barriers_start() + 8 * warp;
  }
  __device__ static int box_bytes(int size) { return kWarpRows * Layout(kLayout).span_of(size); }
  __device__ bool is_scattered() const {
    return Tile::kHasPhases && output_.route == Route::kScattered;
  }
  __device__ Dtype dtype() const { return output_.epilogue.result_dtype; }
  __device__ int size() const { return float_size(dtype()); }
  __device__ int count() const {
    return size() == 2 ? kLayout.buffers_in_partition(2) : kLayout.buffers_in_partition(4);
  }

  const Output& output_;
  const Buffering& buffering_;
  const Partition<kLayout> partition_;
  uint32_t parity_ = 0;
  bool has_ring_ = false;
};

}  // namespace jaxconv::cuda::hopper
