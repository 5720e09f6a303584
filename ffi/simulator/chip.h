// The GPUs that the simulator can pose as.
#pragma once

#include "cuda/runtime/device.h"
#include "simulator/fault.h"

namespace jaxconv::simulator {

struct Chip {
  cuda::Device device;
  bool has_tma, has_clusters;
  int summed_bytes;   // Of k, in one sum of its tensor cores,
  int fraction_bits;  // and what they keep of each term.
};

inline constexpr Chip kChips[] = {
    {{80, 108, 163 << 10, 40 << 20, 1.41e9, 2.039e12}, false, false, 16, 24},  // A100
    {{89, 142, 99 << 10, 96 << 20, 2.52e9, 0.864e12}, false, false, 16, 24},   // L40S
    {{90, 132, 227 << 10, 50 << 20, 1.98e9, 3.352e12}, true, true, 32, 25},    // H100
};

// Throws std::invalid_argument for an architecture that has no row.
inline const Chip& chip_of(int architecture) {
  for (const Chip& chip : kChips) {
    if (chip.device.architecture == architecture) return chip;
  }
  std::string known;
  for (const Chip& chip : kChips) known += join({chip.device.architecture, ", "});
  throw std::invalid_argument(
      join({"architecture must be one of ", known, "but is ", architecture}));
}

}  // namespace jaxconv::simulator
