// A plan is one way to run a Problem. Each kernel family has a planner that offers plans; the
// selector takes the one that should be fastest.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/problem.h"
#include "cuda/runtime/context.h"

namespace jaxconv::cuda {

inline constexpr size_t kMaxWorkspaceBytes = 120 << 20;
inline constexpr size_t kWorkspaceAlignment = 256;

// The kernels count pixels, terms and tiles in 32 bits, and a ragged tile runs past the last.
inline constexpr int64_t kMaxCount = (int64_t{1} << 31) - (1 << 16);

// In place of a scheme's name: any plan that keeps all the bits of float32. Programs carry it.
inline constexpr char kFullFloat32[] = "full_float32";

struct Request {
  Problem problem;
  Device device;
  int alignment = 16;  // Of every tensor's address, in bytes; a power of two, 16 at most.
  size_t workspace_bytes = kMaxWorkspaceBytes;  // The selector drops plans that need more.
  std::string scheme;                           // Empty for any but the tf32x3 ones.
  int64_t split_k = 0;                          // Zero for any.

  auto operator<=>(const Request&) const = default;
};

// Plans are cached, so they hold no pointer to a tensor.
struct Plan {
  virtual ~Plan() = default;
  virtual void launch(const Stream& stream, const Buffers& buffers) const = 0;

  std::vector<const Kernel*> kernels;  // All that it launches, the main one first.
  int split_k = 1;
  int tiles_per_block = 0;  // Of the busiest block; zero if every tile always has its own.
  size_t workspace_bytes = 0;
  double seconds = 0;       // The cost model's estimate.
  double issued_flops = 0;  // Matrix work, padding included.
  double wave_fill = 1;     // The share of the multiprocessors' turns that have a tile.
  double loaded_bytes = 0;  // From global memory or L2.
};

using Plans = std::vector<std::shared_ptr<const Plan>>;

// Offers the ways in which `kernel` can serve `request`, one for each split-K worth having (the
// requested one, if there is one). A planner that cannot serve it says why, with `require`.
using Planner = Plans(const Request& request, const Kernel& kernel);

// The function `plan_FAMILY`, beside the kernel's source. This is generated.
Planner* planner_of(const Kernel& kernel);

// By name, the compiled scheme that stands in for each retired one. A request for a retired scheme
// gets its successor, with the same split if possible, or else whatever can run it.
using Successors = std::map<std::string, std::string>;
void set_successors(const Successors& of_retired);

// Every legal plan, the fastest first. Throws std::invalid_argument, with the reasons, if none is.
Plans rank_plans(const Request& request);

// The first of rank_plans, from a bounded cache.
std::shared_ptr<const Plan> select_plan(const Request& request);

}  // namespace jaxconv::cuda
