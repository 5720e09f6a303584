// Tensor maps: what the driver accepts, and which rows of global memory a box holds.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace jaxconv::simulator {

inline constexpr int kMaxRank = 5;
using Coordinates = std::array<int64_t, kMaxRank>;

// One row of a box. Bytes `begin` to `end` of it lie inside the tensor, from `address` on.
struct BoxRow {
  uint64_t address = 0;
  int begin = 0, end = 0;
};

// The simulator's own layout of the 128 opaque bytes. Axis 0 is the innermost.
struct TensorMap {
  static constexpr uint32_t kMagic = 0x70616d74;

  uint64_t address;
  uint64_t unused;  // CUTLASS clears a bit here, to work around a fault in some drivers.
  uint64_t strides[kMaxRank - 1];  // In bytes, from axis 1 on.
  uint64_t sizes[kMaxRank];
  uint32_t magic = kMagic;
  uint16_t box[kMaxRank];  // For im2col: channels, then pixels.
  int16_t lower[kMaxRank - 2], upper[kMaxRank - 2];
  uint8_t steps[kMaxRank];
  uint8_t rank, element_bytes, swizzle;
  bool im2col, rounds_to_tf32;

  int row_bytes() const { return box[0] * element_bytes; }
  // Whether an axis has a shorter stride than one inside it. Axes of size 1 do not count.
  bool strides_descend() const;
  std::vector<BoxRow> tiled_rows(const Coordinates& start) const;
  std::vector<BoxRow> im2col_rows(const Coordinates& start, const Coordinates& offsets) const;

 private:
  BoxRow row_at(const Coordinates& position) const;
};

// The arguments of cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col.
struct TensorMapRequest {
  int data_type;
  uint32_t rank;
  const void* address;
  const uint64_t *sizes, *strides;
  const uint32_t* steps;
  int interleave, swizzle, l2_promotion, fill;
};

// Both throw a Fault where the driver would refuse.
TensorMap encode_tiled(const TensorMapRequest& request, const uint32_t* box);
TensorMap encode_im2col(const TensorMapRequest& request, const int* lower, const int* upper,
                        uint32_t channels, uint32_t pixels);

// The bits of a corner, or of an offset, in an im2col map.
constexpr int im2col_bits(int rank) { return 16 / (rank - 2); }

}  // namespace jaxconv::simulator
