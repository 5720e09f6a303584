// Tensor maps, without their addresses: plans keep these, and encode them on every call.
#pragma once

#include <array>

#include "core/problem.h"
#include "cuda/common/traversal.h"
#include "cuda/runtime/driver.h"

namespace jaxconv::cuda {

// TMA's limits.
inline constexpr int kRowAlignment = 16;  // In bytes, of addresses and strides.
inline constexpr int kMaxTraversalStep = 8;
inline constexpr int64_t kMaxStrideBytes = (int64_t{1} << 40) - 1;

// An im2col instruction has 16 bits for all its offsets, and its map as many for each corner.
constexpr int im2col_bits(int rank) { return 16 / rank; }

struct TensorMap {
  static constexpr int kMaxAxes = 5;

  // A dense tensor and a box of it, both from the innermost axis outwards. The box's innermost
  // side sets the swizzle.
  static TensorMap tiled(Dtype dtype, std::initializer_list<int64_t> sizes,
                         std::initializer_list<int> box);

  // Loads of `pixels` rows of `channels` channels, from images of `sizes` (depth, height, width).
  // Throws std::invalid_argument past TMA's limits.
  static TensorMap im2col(Dtype dtype, int rank, int64_t images,
                          const std::array<int64_t, kMaxRank>& sizes, int64_t all_channels,
                          const Traversal& traversal, int channels, int pixels);

  // The same for the pixels of a tensor that lie `every` apart, from whichever comes first. The
  // traversal then goes through them all, and a store is allowed too.
  static TensorMap im2col_of_phase(Dtype dtype, int64_t images,
                                   const std::array<int64_t, kMaxRank>& sizes,
                                   const std::array<int64_t, kMaxRank>& every, int64_t all_channels,
                                   int channels, int pixels);

  // They write in place: the driver wants `map` aligned, and GCC does not align a returned one.
  // Operands round float32 to tf32, unless it is to be cut into limbs. wgmma would truncate, and
  // bias every sum towards zero.
  void encode_operand(CUtensorMap& map, const Driver& driver, const void* tensor,
                      int limbs = 1) const;
  void encode_result(CUtensorMap& map, const Driver& driver, const void* tensor) const;

  Dtype dtype;
  cuuint32_t axes;
  cuuint64_t sizes[kMaxAxes];
  cuuint64_t strides[kMaxAxes - 1];  // In bytes, of all axes but the innermost.
  cuuint32_t box[kMaxAxes];          // For im2col, channels and pixels.
  cuuint32_t steps[kMaxAxes] = {1, 1, 1, 1, 1};
  bool is_im2col = false;
  int lower_corner[kMaxRank], upper_corner[kMaxRank];  // Width first.

 private:
  void set_dense_strides();
  void encode(CUtensorMap& map, const Driver& driver, const void* tensor,
              CUtensorMapDataType float32) const;
};

// Throws unless a load can start at `lower` and reach `offset` further.
void check_im2col_reach(int rank, int64_t lower, int64_t offset);

}  // namespace jaxconv::cuda
