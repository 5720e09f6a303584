// Matrix tiles in shared memory, and the way from there into mma's registers.
#pragma once

#include "cuda/common/ptx/ldmatrix.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/vector.cuh"

namespace jaxconv::cuda {

// The 16-byte vectors of a row are permuted so that no bank is shared by one vector of eight
// consecutive rows (ldmatrix), or by two vectors of four (tf32, read across K).
template <int kTileRows, int kTileRowBytes>
struct SwizzledRows {
  static constexpr int kRows = kTileRows, kRowBytes = kTileRowBytes;
  static constexpr int kSpan = kRowBytes < 128 ? kRowBytes : 128;
  static_assert(kRowBytes >= 32 && (kRowBytes & (kRowBytes - 1)) == 0);

  __device__ static uint32_t offset(uint32_t row, uint32_t byte) {
    const uint32_t pattern = row % 4 / (128 / kSpan) * 2 + row / 4 % 2;
    return row * kRowBytes + (byte ^ pattern * 16);
  }

  // Moves an offset by a multiple of 8 rows, and by `bytes` that share no bit with its own.
  // With constant steps, most of this ends up in the instructions' immediate fields.
  __device__ static uint32_t moved(uint32_t offset, int rows, int bytes) {
    return (offset ^ bytes % kSpan) + bytes / kSpan * kSpan + rows * kRowBytes;
  }
};

// The threads of a block fill a tile by copies of `copy_bytes`, each thread in one column.
template <class Tile, int kThreads, Dtype kDtype>
struct TileCopy {
  static_assert(Tile::kRowBytes / size_of(kDtype) <= kThreads);

  struct RowStart {
    const char* source;
    bool present = true;
  };

  // This thread's column, in elements.
  __device__ static int column(int copy_bytes) {
    return threadIdx.x * copy_bytes % Tile::kRowBytes / size_of(kDtype);
  }

  // Rows from `present_rows` on are zero.
  __device__ static void start(char* tile, int copy_bytes, int present_rows, auto row_at) {
    with_copy_bytes<kDtype>(copy_bytes, [&]<int kBytes>() {
      constexpr int kStep = kThreads * kBytes / Tile::kRowBytes, kCopies = Tile::kRows / kStep;
      constexpr int kBatch = kCopies < 4 ? kCopies : 4;
      static_assert(kCopies % kBatch == 0);
      const int first_row = threadIdx.x * kBytes / Tile::kRowBytes;
      const int byte = threadIdx.x * kBytes % Tile::kRowBytes;
#pragma unroll(kBytes == 16 ? kCopies : 1)
      for (int done = 0; done < kCopies; done += kBatch) {
        start_copies<kBytes, kBatch>([&](int i) {
          const int rows = (done + i) * kStep;
          const RowStart row = row_at(first_row + rows);
          const uint32_t offset =
              Tile::moved(Tile::offset(first_row + rows % 8, byte), rows & ~7, 0);
          return Copy{tile + offset, row.source,
                      bool(row.present & (rows < present_rows - first_row))};
        });
      }
    });
  }
};

enum class Side { kLeft, kRight };  // A and B of a matrix product.

// Reads an operand in blocks of 16 rows of A, or 16 columns of B, by 32 bytes of K. A block of A
// is one fragment, a block of B is two. In the tile, a row runs along K if kAlongK.
template <class Tile, Dtype kDtype, Side kSide, bool kAlongK>
class FragmentReader {
 public:
  // ldmatrix cannot transpose tf32. A lane reads two neighbours instead, one for each half of
  // the block, so that row or column i of half h is number 2 * i + h, and not 8 * h + i.
  static constexpr bool kInterleaved = size_of(kDtype) == 4 && !kAlongK;
  static_assert(kAlongK || kInterleaved || size_of(kDtype) == 2);

  // `first` is where the warp's blocks start in M or N.
  __device__ explicit FragmentReader(int first) {
    const int lane = threadIdx.x % 32, row = lane % 8;
    const int half = (kSide == Side::kLeft ? lane / 8 : lane / 16) % 2;
    const int k_half = (kSide == Side::kLeft ? lane / 16 : lane / 8) % 2;
    if constexpr (kAlongK) {
      offset_ = Tile::offset(first + 8 * half + row, 16 * k_half);
    } else if constexpr (kInterleaved) {
      offset_ = Tile::offset(ptx::mma_slot(), 4 * first + 8 * ptx::mma_row());
    } else {
      offset_ = Tile::offset(8 * k_half + row, 2 * first + 16 * half);
    }
  }

  __device__ void read(uint32_t (&words)[4], const char* tile, int block, int k_block) const {
    if constexpr (kAlongK) {
      ptx::ldmatrix<false>(words, tile + Tile::moved(offset_, 16 * block, 32 * k_block));
    } else if constexpr (kInterleaved) {
#pragma unroll
      for (int k_half = 0; k_half < 2; ++k_half) {
        // Four rows down, the swizzle differs in its lowest bit.
        const uint32_t offset = Tile::moved(offset_ ^ 16 * k_half, 8 * k_block, 64 * block);
        const auto pair = load_words<2>(tile + offset + 4 * k_half * Tile::kRowBytes);
        words[kSide == Side::kLeft ? 2 * k_half : k_half] = pair.word[0];
        words[kSide == Side::kLeft ? 2 * k_half + 1 : k_half + 2] = pair.word[1];
      }
    } else {
      ptx::ldmatrix<true>(words, tile + Tile::moved(offset_, 16 * k_block, 32 * block));
    }
  }

 private:
  uint32_t offset_;
};

// A warp's operands for 32 bytes of K.
template <int kRowBlocks, int kColumnBlocks>
struct Fragments {
  uint32_t a[kRowBlocks][4];
  uint32_t b[kColumnBlocks][4];
};

// A warp's sums, in blocks of 16 x 16.
template <Dtype kDtype, int kRowBlocks, int kColumnBlocks>
struct Accumulator {
  float sums[kRowBlocks][kColumnBlocks][2][4] = {};

  __device__ void add(Fragments<kRowBlocks, kColumnBlocks> operands) {
#pragma unroll
    for (auto& block : operands.a) ptx::round_operands<kDtype>(block);
#pragma unroll
    for (auto& block : operands.b) ptx::round_operands<kDtype>(block);
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n) {
        const auto& b = operands.b[n];
        ptx::mma<kDtype>(sums[m][n][0], operands.a[m], b[0], b[1]);
        ptx::mma<kDtype>(sums[m][n][1], operands.a[m], b[2], b[3]);
      }
    }
  }
};

}  // namespace jaxconv::cuda
