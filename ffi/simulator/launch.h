// One kernel launch: what goes in, and what is counted.
#pragma once

#include <map>
#include <span>

#include "simulator/program.h"

namespace jaxconv::simulator {

struct Settings {
  int architecture = 90;
  int multiprocessors = 132;
  uint64_t seed = 0;         // For the order of blocks, warps and completions.
  int64_t last_blocks = 0;   // If not zero, only so many blocks at the end of a grid run.
  bool unconfirmed = false;  // Guess at what no GPU has confirmed, in place of refusing it.
  bool profile = false;      // Count how often each line runs.
};

struct Counters {
  std::map<std::string, int64_t> launches;
  int64_t matrix_flops = 0;
  int64_t tma_bytes = 0;  // Whole boxes, with their zero fill. A multicast counts once.
  int64_t tma_stored_bytes = 0;
  int64_t cp_async_bytes = 0;
  int64_t plain_load_bytes = 0;
  int64_t fill_bytes = 0;  // The part of tma_bytes that lay outside the tensor.
  // Passes through shared memory beyond those that the widths need, by "kernel:line".
  std::map<std::string, int64_t> bank_conflicts;
  // By kernel, the warp's index in its block, and line of PTX.
  std::map<std::tuple<std::string_view, int, int>, int64_t> executed;

  void add(const Counters& other);
};

// Memory that nobody wrote holds this byte, which makes a NaN in every float format.
inline constexpr uint8_t kPoison = 0xff;

// Device addresses are host addresses. A kernel may touch the registered buffers only.
struct Buffer {
  std::string name;
  uint64_t address;
  uint64_t bytes;
  bool writable;

  bool holds(uint64_t start, uint64_t size) const {
    return start - address <= bytes && size <= bytes - (start - address);
  }
};

struct Launch {
  const Program& program;
  Settings settings;
  Dim3 grid, block, cluster;
  int dynamic_shared_bytes;
  bool overlaps_previous;  // Programmatic stream serialisation.
  std::vector<uint8_t> parameters;
  std::vector<Buffer> buffers;
  Counters counters;

  // Throws a Fault that names the kernel, the thread and the PTX line.
  void run();

  int threads() const { return block[0] * block[1] * block[2]; }
  int cluster_blocks() const { return cluster[0] * cluster[1] * cluster[2]; }
  uint8_t* global(uint64_t address, uint64_t bytes, bool write) const;
  void refuse_unconfirmed(std::string_view use) const;
};

}  // namespace jaxconv::simulator
