// What tile.cuh needs for int8: copies of single bytes, a way to read across K, and integer sums.
#pragma once

#include "cuda/common/ptx/bytes.cuh"
#include "cuda/common/tile.cuh"

namespace jaxconv::cuda {

template <int kBytes, int kCount>
  requires(kBytes == 1)
__device__ inline void start_copies(auto copy_at) {
  Copy copies[kCount];
  char values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    copies[i] = copy_at(i);
    values[i] = copies[i].present ? __ldg(copies[i].source) : 0;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (copies[i].wanted) *copies[i].destination = values[i];
  }
}

// ldmatrix transposes pairs of bytes, so it gives a lane two steps of K, of two columns. Two such
// matrices have the four steps that a word needs, and a permutation parts the columns:
//
//   lanes of slot      0       1       2        3
//   first matrix     k 0, 1    4, 5   10, 11   14, 15
//   second matrix    k 2, 3    6, 7    8, 9    12, 13
//
// The last two slots trade places, so that the eight rows of a matrix lie in different banks.
template <class Tile>
class FragmentReader<Tile, Dtype::kInt8, Side::kRight, false> {
 public:
  static constexpr bool kInterleaved = true;

  __device__ explicit FragmentReader(int first) {
    const int lane = threadIdx.x % 32, slot = lane % 8 / 2, pair = lane / 8 % 2 ^ slot / 2;
    offset_ = Tile::offset(lane / 16 * 16 + 4 * slot + 2 * pair + lane % 2, first);
    even_bytes_ = ptx::mma_slot() < 2 ? 0x6420 : 0x2064;
  }

  __device__ void read(uint32_t (&words)[4], const char* tile, int block, int k_block) const {
    uint32_t pairs[4];
    ptx::ldmatrix<true>(pairs, tile + Tile::moved(offset_, 32 * k_block, 16 * block));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = __byte_perm(pairs[i % 2 * 2], pairs[i % 2 * 2 + 1], even_bytes_ + i / 2 * 0x1111);
    }
  }

 private:
  uint32_t offset_, even_bytes_;
};

// The sums are int32, in the bits of floats.
template <int kRowBlocks, int kColumnBlocks>
struct Accumulator<Dtype::kInt8, kRowBlocks, kColumnBlocks> {
  float sums[kRowBlocks][kColumnBlocks][2][4] = {};

  __device__ void add(const Fragments<kRowBlocks, kColumnBlocks>& operands) {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
#pragma unroll
      for (int n = 0; n < 2 * kColumnBlocks; ++n) {
        const uint32_t* b = operands.b[n / 2] + n % 2 * 2;
        ptx::mma_int8(sums[m][n / 2][n % 2], operands.a[m], b[0], b[1]);
      }
    }
  }
};

}  // namespace jaxconv::cuda
