// The entry to the kernels. Compiled once for each instruction set.
#include "cpu/kernels/direct.h"
#include "cpu/kernels/lanewise.h"
#include "cpu/kernels/stencil.h"
#include "cpu/kernels/weight_gradient.h"

namespace jaxconv::cpu::JAXCONV_ISA {
namespace {

template <class Worker>
void run(const Plan& plan, const Buffers& buffers, const Pool& pool) {
  pool.share(plan.count_tasks(), [&](Tasks& tasks) {
    Worker worker(plan, buffers);
    while (const auto task = tasks.next()) worker.run(*task);
  });
}

// Splits the pixels as far as the workspace allows.
template <class Worker>
void run_weight_gradient(Plan plan, const Buffers& buffers, const Pool& pool) {
  const int64_t size = plan.problem.w_elements();
  const bool aligned = reinterpret_cast<uintptr_t>(buffers.workspace) % alignof(float) == 0 &&
                       buffers.workspace_bytes % alignof(float) == 0;
  const int64_t room = aligned ? buffers.workspace_bytes / sizeof(float) / size : 0;
  plan.splits = std::clamp<int64_t>(room, 1, plan.splits);
  if (plan.splits == 1) return run<Worker>(plan, buffers, pool);

  Plan partial = plan;
  partial.problem.result_dtype = Dtype::kFloat32;
  run<Worker>(partial, {.lhs = buffers.lhs, .rhs = buffers.rhs, .result = buffers.workspace}, pool);

  const Source parts{buffers.workspace, Dtype::kFloat32, plan.splits * size};
  const int64_t block = round_up(ceil_div(int64_t{1} << 17, plan.splits), kLanes);
  pool.share(ceil_div(size, block), [&](Tasks& tasks) {
    while (const auto task = tasks.next()) {
      add_splits(plan, parts, BlockIndex(*task).take(size, block), buffers.result);
    }
  });
}

void convolve(const Plan& plan, const Buffers& buffers, const Pool& pool) {
  switch (plan.kernel.macrokernel) {
    case Macrokernel::kDirect:
      return run<Direct>(plan, buffers, pool);
    case Macrokernel::kLanewise:
      return run<Lanewise>(plan, buffers, pool);
    case Macrokernel::kStencil:
      return run<Stencil>(plan, buffers, pool);
    case Macrokernel::kWeightGradient:
      return run_weight_gradient<WeightGradient>(plan, buffers, pool);
    case Macrokernel::kLanewiseGradient:
      return run_weight_gradient<LanewiseGradient>(plan, buffers, pool);
  }
}

template <bool kPairs>
double spin(int64_t rounds) {
  constexpr int kChains = kTileRows * kPanelVectors;
  // Volatile, or the compiler would work the answer out.
  volatile float opaque = 0.5f;
  const Vector half = splat(opaque);
  Vector chains[kChains];
  JAXCONV_UNROLL
  for (Vector& chain : chains) chain = splat(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    JAXCONV_UNROLL
    for (Vector& chain : chains) {
      chain = kPairs ? multiply_add_pairs(half, half, chain) : multiply_add(chain, half, half);
    }
  }
  JAXCONV_UNROLL
  for (const Vector& chain : chains) opaque = sum_of_lanes(chain);
  return (kPairs ? 4.0 : 2.0) * rounds * kChains * kLanes;
}

double spin(int64_t rounds, bool pairs) { return pairs ? spin<true>(rounds) : spin<false>(rounds); }

}  // namespace
}  // namespace jaxconv::cpu::JAXCONV_ISA

JAXCONV_END_TARGET

namespace jaxconv::cpu {

extern const Variant JAXCONV_VARIANT{JAXCONV_ISA::kLanes, JAXCONV_ISA::kPanelVectors,
                                     JAXCONV_ISA::convolve, JAXCONV_ISA::spin};

}  // namespace jaxconv::cpu
