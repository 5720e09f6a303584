// The GPU as every family's estimates see it, so that they can be compared. A planner counts what
// its kernel does, and takes from here what each thing costs.
//
// Rates are those of one multiprocessor, and times are in cycles of its clock. Only those that the
// Hopper kernels use are fitted to measurements.
#pragma once

#include <cmath>
#include <initializer_list>

#include "cuda/planning/plan.h"

namespace jaxconv::cuda {

// What differs between architectures. Generated from jaxconv/_core/architectures.toml.
struct Rates {
  double mma_cycles;  // Of one mma.sync.
};
Rates rates_of(const Device& device);

inline constexpr double kLaunchSeconds = 2e-6;
inline constexpr double kClusterLaunchSeconds = 2.2e-6;  // On top of that.

// Under load, a GPU keeps up about this much of its nominal clock and bandwidth.
inline constexpr double kSustained = 0.89;

// Memory moves this much at a time, so narrower reads lean on their neighbours' timing.
inline constexpr int kMemoryAccessBytes = 64;
inline constexpr double kNarrowAccessShare = 0.7;  // Of the bandwidth.

// The two limits of L2. One multiprocessor's port bounds each step of a TMA pipeline. The share of
// the whole cache bounds a launch whose threads load and store by themselves.
inline constexpr double kL2PortBytesPerCycle = 60;
inline constexpr double kL2ShareBytesPerCycle = 23.7;
inline constexpr int kCacheLineBytes = 128;

// TMA takes as long over a short row as over a full one, longer over one that ends past the last
// channel, and over twice as long if it lies in two cache lines.
inline constexpr double kTmaRowCycles = 2.2;
inline constexpr double kTmaOverhangCycles = 1.2;
inline constexpr double kTmaStraddleCycles = 2.6;

inline constexpr int kBankBytes = 128;  // One word in each bank of shared memory.
inline constexpr double kSharedBytesPerCycle = kBankBytes;
inline constexpr double kRegionCopyBytesPerCycle = 64;  // Rows of pixels, into shared memory.
inline constexpr double kLdmatrixCycles = 4;            // Of four matrices.
inline constexpr int kReservedSharedBytes = 1024;       // For each block.

// Power holds wgmma below its peak, which is two columns of a tile in each cycle.
inline constexpr double kWgmmaCyclesPerColumn = 1.16 / 2;

// Instructions that a busy multiprocessor issues, of at most four.
inline constexpr double kIssuedPerCycle = 3.4;
inline constexpr double kIssuedPerCycleInGemm = 3;  // In the main loop of an mma.sync GEMM.

// A warp's scheduler takes so long over one ex2 or rcp.
inline constexpr double kSpecialFunctionCycles = 8;

// Of a load that finds its data in L2.
inline constexpr double kL2LatencyCycles = 280;

// From a block's start until its first loads arrive, while memory is busy.
inline constexpr double kFirstLoadCycles = 2500;

// Of one mma.sync: 16 x 8 sums, over 32 bytes of K.
constexpr double mma_flops(Dtype dtype) { return 2 * 16 * 8 * 32 / size_of(dtype); }

// Whether the tensor cores take it as tf32, whose fragments need rounding and have no
// ldmatrix.trans.
constexpr bool is_tf32(Dtype dtype) {
  switch (dtype) {
    case Dtype::kBfloat16:
    case Dtype::kFloat16:
    case Dtype::kInt8:
    case Dtype::kFloat8E4M3Fn:
    case Dtype::kFloat8E5M2:
    case Dtype::kInt32:
      return false;
    case Dtype::kFloat32:
      return true;
  }
  __builtin_unreachable();
}

inline double sustained_hertz(const Device& device) { return kSustained * device.clock_hertz; }

inline double memory_seconds(const Device& device, double bytes) {
  return bytes / (kSustained * device.memory_bytes_per_second);
}

inline double operand_bytes(const Problem& problem) {
  return double(problem.lhs_elements()) * size_of(problem.lhs_dtype) +
         double(problem.rhs_elements()) * size_of(problem.rhs_dtype);
}

// What the main kernel moves at the result's end: partial sums, or else result and residual.
inline double result_bytes(const Problem& problem, int splits) {
  const int outputs = problem.fusion.has(kResidual) + problem.fusion.has(kKeptOutput);
  const int size = size_of(problem.result_dtype) + outputs * size_of(problem.output_dtype());
  return double(problem.result_elements()) * (splits > 1 ? splits * sizeof(float) : size);
}

// Units that work side by side never overlap perfectly.
inline double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

// A launch whose multiprocessors work for `cycles`, while its data move for `moving_seconds`.
inline double launch_seconds(const Device& device, double cycles, double moving_seconds,
                             int cluster = 1) {
  return kLaunchSeconds + (cluster > 1) * kClusterLaunchSeconds +
         overlapped({cycles / sustained_hertz(device), moving_seconds});
}

}  // namespace jaxconv::cuda
