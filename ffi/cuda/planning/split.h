// Split-K, for every family: the main kernel writes 32-bit partial sums to the workspace, and a
// second launch adds them in a fixed order and runs the epilogue.
#pragma once

#include "cuda/common/epilogue.h"
#include "cuda/planning/quantised.h"

namespace jaxconv::cuda {

// What EpilogueSteps does in every kernel.
inline constexpr uint32_t kCommonSteps = kScaleStep | kLateResidualStep;

// Those, and what every kernel of the problem's type adds to them.
inline uint32_t common_steps(const Problem& problem) {
  return kCommonSteps | is_quantised(problem.rhs_dtype) * kQuantisedSteps;
}

Epilogue epilogue_of(const Problem& problem, const Buffers& buffers);

// That of a plan's main kernel, which has no steps if the sum is split.
Epilogue epilogue_of(const Problem& problem, const Buffers& buffers, int splits);

// Floats from one part to the next. Each part is laid out like the result.
int64_t part_stride(const Problem& problem);
size_t part_bytes(const Problem& problem);

// The splits worth offering when `tiles` tiles of `steps` steps each run `slots` at a time.
// Just the requested one, if there is one.
std::vector<int> split_candidates(const Request& request, int64_t tiles, int64_t steps,
                                  int64_t slots);

// Records the split in `plan` and, if there is one, its kernel, workspace and time.
void add_split(Plan& plan, const Request& request, int splits);

void launch_reduce(const Stream& stream, const Problem& problem, const Buffers& buffers,
                   const Plan& plan);

// The same, for parts that are not a plan's own.
void launch_reduce(const Stream& stream, const Problem& problem, const Buffers& buffers,
                   const Kernel& reduce, const void* parts, int splits);

}  // namespace jaxconv::cuda
