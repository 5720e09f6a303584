#include "cuda/runtime/tensor_map.h"

#include "core/error.h"

namespace jaxconv::cuda {
namespace {

void check_corner(int rank, int64_t corner) {
  const int limit = 1 << (im2col_bits(rank) - 1);
  require(-limit <= corner && corner < limit, "needs padding and window to put TMA's corners in ",
          -limit, " to ", limit - 1, ", but one is ", corner);
}

CUtensorMapDataType data_type_for(Dtype dtype, CUtensorMapDataType float32) {
  switch (dtype) {
    case Dtype::kBfloat16:
      return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case Dtype::kFloat16:
      return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case Dtype::kFloat32:
      return float32;
    case Dtype::kInt8:
    case Dtype::kFloat8E4M3Fn:
    case Dtype::kFloat8E5M2:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case Dtype::kInt32:
      return CU_TENSOR_MAP_DATA_TYPE_INT32;
  }
  __builtin_unreachable();
}

CUtensorMapSwizzle swizzle_for(int row_bytes) {
  if (row_bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  return row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

// A miss fetches this much at once. More than a row would be somebody else's data.
CUtensorMapL2promotion promotion_for(int64_t row_bytes) {
  if (row_bytes >= 256) return CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  if (row_bytes >= 128) return CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  return row_bytes >= 64 ? CU_TENSOR_MAP_L2_PROMOTION_L2_64B : CU_TENSOR_MAP_L2_PROMOTION_NONE;
}

}  // namespace

void check_im2col_reach(int rank, int64_t lower, int64_t offset) {
  check_corner(rank, lower);
  require(offset < 1 << im2col_bits(rank), "needs taps at most ", (1 << im2col_bits(rank)) - 1,
          " apart, but the window spans ", offset);
}

TensorMap TensorMap::tiled(Dtype dtype, std::initializer_list<int64_t> sizes,
                           std::initializer_list<int> box) {
  TensorMap map{.dtype = dtype, .axes = cuuint32_t(sizes.size())};
  std::ranges::copy(sizes, map.sizes);
  std::ranges::copy(box, map.box);
  map.set_dense_strides();
  return map;
}

TensorMap TensorMap::im2col(Dtype dtype, int rank, int64_t images,
                            const std::array<int64_t, kMaxRank>& sizes, int64_t all_channels,
                            const Traversal& traversal, int channels, int pixels) {
  TensorMap map{.dtype = dtype,
                .axes = cuuint32_t(rank + 2),
                .sizes = {cuuint64_t(all_channels)},
                .box = {cuuint32_t(channels), cuuint32_t(pixels)},
                .is_im2col = true};
  for (int i = 0; i < rank; ++i) {
    const int axis = kMaxRank - 1 - i;
    const int64_t step = traversal.step[axis];
    require(step <= kMaxTraversalStep, "takes strides up to ", kMaxTraversalStep, ", not ", step);
    // The corner may lie anywhere from the last position to just short of the one after it.
    const int64_t last = traversal.lower[axis] + (traversal.positions[axis].value - 1) * step;
    const int64_t least = last - (sizes[axis] - 1);
    const int64_t upper = std::clamp<int64_t>(0, least, least + step - 1);
    check_corner(rank, upper);
    map.sizes[1 + i] = sizes[axis];
    map.steps[1 + i] = step;
    map.lower_corner[i] = traversal.lower[axis];
    map.upper_corner[i] = upper;
  }
  map.sizes[1 + rank] = images;
  map.set_dense_strides();
  return map;
}

TensorMap TensorMap::im2col_of_phase(Dtype dtype, int64_t images,
                                     const std::array<int64_t, kMaxRank>& sizes,
                                     const std::array<int64_t, kMaxRank>& every,
                                     int64_t all_channels, int channels, int pixels) {
  Traversal whole{.step = {1, 1, 1}};
  for (int i = 0; i < kMaxRank; ++i) whole.positions[i] = FastDivisor(sizes[i]);
  TensorMap map = im2col(dtype, kMaxRank, images, sizes, all_channels, whole, channels, pixels);
  for (int i = 0; i < kMaxRank; ++i) {
    map.sizes[1 + i] /= every[kMaxRank - 1 - i];
    map.strides[i] *= every[kMaxRank - 1 - i];
  }
  return map;
}

void TensorMap::set_dense_strides() {
  int64_t stride = size_of(dtype);
  for (cuuint32_t i = 0; i + 1 < axes; ++i) {
    strides[i] = stride *= sizes[i];
    require(stride <= kMaxStrideBytes, "needs strides under 2^40 bytes, but one is ", stride);
  }
}

void TensorMap::encode_operand(CUtensorMap& map, const Driver& driver, const void* tensor,
                               int limbs) const {
  encode(map, driver, tensor,
         limbs > 1 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32);
}

void TensorMap::encode_result(CUtensorMap& map, const Driver& driver, const void* tensor) const {
  encode(map, driver, tensor, CU_TENSOR_MAP_DATA_TYPE_FLOAT32);
}

void TensorMap::encode(CUtensorMap& map, const Driver& driver, const void* data,
                       CUtensorMapDataType float32) const {
  void* tensor = const_cast<void*>(data);
  const auto type = data_type_for(dtype, float32);
  const auto swizzle = swizzle_for(box[0] * size_of(dtype));
  const auto promotion = promotion_for(sizes[0] * size_of(dtype));
  constexpr auto kPlain = CU_TENSOR_MAP_INTERLEAVE_NONE;
  constexpr auto kZeroFill = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  driver.check(is_im2col
                   ? driver.cuTensorMapEncodeIm2col(&map, type, axes, tensor, sizes, strides,
                                                    lower_corner, upper_corner, box[0], box[1],
                                                    steps, kPlain, swizzle, promotion, kZeroFill)
                   : driver.cuTensorMapEncodeTiled(&map, type, axes, tensor, sizes, strides, box,
                                                   steps, kPlain, swizzle, promotion, kZeroFill),
               "encoding a tensor map");
}

}  // namespace jaxconv::cuda
