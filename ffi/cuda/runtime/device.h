#pragma once

#include <compare>
#include <cstdint>

namespace jaxconv::cuda {

struct Driver;

// What planning needs to know of a GPU.
struct Device {
  int architecture;  // 90 for compute capability 9.0.
  int multiprocessors;
  int shared_bytes;  // The most that one block can have.
  int64_t l2_bytes;
  double clock_hertz;
  double memory_bytes_per_second;

  auto operator<=>(const Device&) const = default;
};

// An H100 SXM, for planning on machines that have none.
inline constexpr Device kH100{90, 132, 232448, 50 << 20, 1.98e9, 3.352e12};

Device query_device(const Driver& driver, int ordinal);

}  // namespace jaxconv::cuda
