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

Device query_device(const Driver& driver, int ordinal);

}  // namespace jaxconv::cuda
