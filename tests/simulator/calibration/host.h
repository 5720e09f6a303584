// What test_calibration.py asks of a CUTLASS kernel's own host code: its launch, ready to run.
#pragma once

#include <cstring>

// Spatial axes are outermost first. Activations are channels-last, and filters are (K, *taps, C).
struct Geometry {
  int batch, channels, filters;
  int size[3], taps[3], stride[3], dilation[3], low[3], high[3];
};

struct Launch {
  unsigned grid[3], threads, shared_bytes, parameter_bytes;
  char parameters[4096];

  template <class Params>
  void set(dim3 blocks, unsigned block_threads, unsigned shared, const Params& params) {
    static_assert(sizeof params <= sizeof parameters);
    *this = {{blocks.x, blocks.y, blocks.z}, block_threads, shared, sizeof params};
    std::memcpy(parameters, &params, sizeof params);
  }
};

// Returns false if CUTLASS refuses the geometry.
extern "C" bool prepare(const Geometry* geometry, void* a, void* b, void* result,
                        void* get_proc_address, Launch* launch);
