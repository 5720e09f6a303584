// A sum may take its terms in any order. This finds one in which the terms that a warp gathers
// together lie in different banks of shared memory.
#pragma once

#include <span>
#include <vector>

namespace jaxconv::cuda {

// One load of a warp: `terms` terms, each in several windows. All offsets are in bytes.
struct GatherPattern {
  int terms;
  std::vector<std::vector<int>> windows;  // Their offsets, for each alignment that they can have.
};

struct TermOrder {
  // Load after load. A place that is left over repeats a term of its load, as ~term.
  std::vector<int> terms;
  int conflicts = 0;  // Passes beyond the first, of all the loads.
};

// Deals the terms at these offsets out to `loads` loads, which must have room for them.
TermOrder order_terms(std::span<const int> offsets, const GatherPattern& pattern, int loads);

}  // namespace jaxconv::cuda
