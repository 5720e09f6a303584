#include "simulator/tensor_map.h"

#include <cuda.h>

#include <algorithm>

#include "simulator/fault.h"

namespace jaxconv::simulator {
namespace {

static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

constexpr int kAlignment = 16;
constexpr int kMaxBoxBytes = 228 << 10;  // All the shared memory of a multiprocessor.
// By CUtensorMapDataType.
constexpr int kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};

int64_t in_range(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    fail("tensor map: ", name, " is ", value, ", but must be ", low, " to ", high);
  }
  return value;
}

uint64_t aligned(const char* name, uint64_t value) {
  if (value % kAlignment) fail("tensor map: ", name, " is ", value, ", not a multiple of 16");
  return value;
}

TensorMap encode_tensor(const TensorMapRequest& request, int min_rank) {
  TensorMap map{};
  map.rank = in_range("the rank", request.rank, min_rank, kMaxRank);
  map.element_bytes =
      kElementBytes[in_range("the data type", request.data_type, 0, std::size(kElementBytes) - 1)];
  map.rounds_to_tf32 = request.data_type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  if (request.interleave || request.fill ||
      request.data_type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ ||
      request.data_type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ) {
    fail("tensor map: interleaving, NaN fill and flushing to zero are not simulated");
  }
  in_range("the L2 promotion", request.l2_promotion, 0, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  in_range("the swizzle mode", request.swizzle, 0, CU_TENSOR_MAP_SWIZZLE_128B);
  map.swizzle = request.swizzle ? 16 << request.swizzle : 0;
  map.address = aligned("the address", uint64_t(request.address));
  for (int axis = 0; axis < map.rank; ++axis) {
    map.sizes[axis] = in_range("a size", request.sizes[axis], 1, 1ll << 32);
    map.steps[axis] = in_range("an element stride", request.steps[axis], 1, 8);
    if (axis == 0) continue;
    map.strides[axis - 1] =
        aligned("a stride", in_range("a stride", request.strides[axis - 1], 0, (1ll << 40) - 1));
  }
  return map;
}

void check_box(const TensorMap& map, int64_t rows) {
  in_range("the size of the box", rows * map.row_bytes(), 1, kMaxBoxBytes);
  aligned("the size of a row of the box", map.row_bytes());
  if (map.swizzle) in_range("the size of a swizzled row", map.row_bytes(), kAlignment, map.swizzle);
}

}  // namespace

TensorMap encode_tiled(const TensorMapRequest& request, const uint32_t* box) {
  TensorMap map = encode_tensor(request, 1);
  int64_t rows = 1;
  for (int axis = 0; axis < map.rank; ++axis) {
    map.box[axis] = in_range("a side of the box", box[axis], 1, 256);
    if (axis > 0) rows *= (map.box[axis] + map.steps[axis] - 1) / map.steps[axis];
  }
  check_box(map, rows);
  return map;
}

TensorMap encode_im2col(const TensorMapRequest& request, const int* lower, const int* upper,
                        uint32_t channels, uint32_t pixels) {
  TensorMap map = encode_tensor(request, 3);
  map.im2col = true;
  map.box[0] = in_range("channelsPerPixel", channels, 1, 256);
  map.box[1] = in_range("pixelsPerColumn", pixels, 1, 1024);
  const int limit = 1 << (im2col_bits(map.rank) - 1);
  for (int i = 0; i < map.rank - 2; ++i) {
    map.lower[i] = in_range("a lower corner", lower[i], -limit, limit - 1);
    map.upper[i] = in_range("an upper corner", upper[i], -limit, limit - 1);
    if (int64_t(map.sizes[i + 1]) + upper[i] <= lower[i]) fail("tensor map: the box is empty");
  }
  check_box(map, pixels);
  return map;
}

bool TensorMap::strides_descend() const {
  uint64_t inner = 0;
  for (int axis = 1; axis < rank; ++axis) {
    if (sizes[axis] == 1) continue;
    if (strides[axis - 1] < inner) return true;
    inner = strides[axis - 1];
  }
  return false;
}

BoxRow TensorMap::row_at(const Coordinates& position) const {
  const int64_t begin = std::clamp<int64_t>(-position[0], 0, box[0]);
  const int64_t end = std::clamp<int64_t>(int64_t(sizes[0]) - position[0], begin, box[0]);
  uint64_t start = address + (position[0] + begin) * element_bytes;
  for (int axis = 1; axis < rank; ++axis) {
    if (uint64_t(position[axis]) >= sizes[axis]) return {};
    start += position[axis] * strides[axis - 1];
  }
  return {start, int(begin * element_bytes), int(end * element_bytes)};
}

// The chip ignores an element stride on the innermost axis.
std::vector<BoxRow> TensorMap::tiled_rows(const Coordinates& start) const {
  std::vector<BoxRow> rows;
  for (Coordinates position = start;;) {
    rows.push_back(row_at(position));
    int axis = 1;
    for (; axis < rank && (position[axis] += steps[axis]) >= start[axis] + box[axis]; ++axis) {
      position[axis] = start[axis];
    }
    if (axis >= rank) break;
  }
  return rows;
}

// On each spatial axis a cursor runs from the lower corner to the size plus the upper corner. At
// the end it returns to the lower corner, and the next axis steps. The images never wrap.
std::vector<BoxRow> TensorMap::im2col_rows(const Coordinates& start,
                                           const Coordinates& offsets) const {
  const int images = rank - 1;
  auto end = [&](int axis) { return int64_t(sizes[axis]) + upper[axis - 1]; };
  for (int axis = 1; axis < images; ++axis) {
    if (start[axis] < lower[axis - 1] || start[axis] >= end(axis)) {
      fail("an im2col start of ", start[axis], ", outside the corners");
    }
    if (offsets[axis] >> im2col_bits(rank)) {
      fail("the im2col offset ", offsets[axis], " does not fit in ", im2col_bits(rank), " bits");
    }
  }
  std::vector<BoxRow> rows(box[1]);
  Coordinates cursor = start;
  for (BoxRow& row : rows) {
    Coordinates position = cursor;
    for (int axis = 1; axis < images; ++axis) position[axis] += offsets[axis];
    row = row_at(position);
    int axis = 1;
    for (; axis < images && (cursor[axis] += steps[axis]) >= end(axis); ++axis) {
      cursor[axis] = lower[axis - 1];
    }
    if (axis == images) cursor[images] += steps[images];
  }
  return rows;
}

}  // namespace jaxconv::simulator
