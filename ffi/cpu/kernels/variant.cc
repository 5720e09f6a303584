// The entry to the kernels. Compiled once for each instruction set.
#include "cpu/kernels/direct.h"
#include "cpu/kernels/int8/multiply.h"
#include "cpu/kernels/lanewise.h"
#include "cpu/kernels/stencil.h"
#include "cpu/kernels/weight_gradient.h"
#include "cpu/kernels/winograd/convolve.h"
#include "cpu/kernels/winograd/weight_gradient.h"

namespace jaxconv::cpu::JAXCONV_ISA {
namespace {

template <class Worker>
void run(const Plan& plan, const Buffers& buffers, const CallSums& sums, const Pool& pool) {
  pool.share(plan.count_tasks(), [&](Tasks& tasks) {
    Worker worker(plan, buffers, sums);
    while (const auto task = tasks.next()) {
      if constexpr (requires { worker.expect(task); }) worker.expect(tasks.upcoming());
      worker.run(*task);
    }
  });
}

// Splits the pixels as far as the workspace allows.
template <class Worker>
void run_weight_gradient(Plan plan, const Buffers& buffers, const CallSums& sums,
                         const Pool& pool) {
  const int64_t size = plan.problem.w_elements();
  plan.splits = std::clamp<int64_t>(workspace_floats(buffers) / size, 1, plan.splits);
  if (plan.splits == 1) return run<Worker>(plan, buffers, sums, pool);

  Plan partial = plan;
  partial.problem.result_dtype = Dtype::kFloat32;
  Buffers to_workspace = buffers;
  to_workspace.result = buffers.workspace;
  run<Worker>(partial, to_workspace, sums, pool);

  const Source parts{buffers.workspace, Dtype::kFloat32, plan.splits * size};
  const int64_t block = round_up(ceil_div(int64_t{1} << 17, plan.splits), kLanes);
  pool.share(ceil_div(size, block), [&](Tasks& tasks) {
    while (const auto task = tasks.next()) {
      add_splits(plan, parts, BlockIndex(*task).take(size, block), buffers.result);
    }
  });
}

void sweep(const Plan& plan, Loader::Side side, const Buffers& buffers, const CallSums& sums,
           const Pool& pool) {
  const Operand& operand = side == Loader::kLhs ? plan.operands.lhs : plan.operands.rhs;
  if (!operand.is_swept()) return;
  const Sweep sweep(operand, plan.problem.batch);
  const Boxes boxes = sweep.boxes();
  pool.share(boxes.count() * ceil_div(operand.channels, sweep.block.inputs), [&](Tasks& tasks) {
    Loader loader(plan, side, buffers, sums);
    while (const auto task = tasks.next()) {
      BlockIndex index(*task);
      const Range channels = index.take(operand.channels, sweep.block.inputs);
      loader.sweep(boxes.take(index), channels);
    }
  });
}

void clear_result(const Plan& plan, const Buffers& buffers, const Pool& pool) {
  constexpr int64_t kBlockBytes = 256 << 10;
  const int64_t bytes = plan.problem.result_bytes();
  pool.share(ceil_div(bytes, kBlockBytes), [&](Tasks& tasks) {
    while (const auto task = tasks.next()) {
      const Range block = BlockIndex(*task).take(bytes, kBlockBytes);
      std::memset(static_cast<char*>(buffers.result) + block.begin, 0, block.size());
    }
  });
}

void multiply(const Plan& plan, const Buffers& buffers, const CallSums& sums, const Pool& pool) {
  switch (plan.kernel.macrokernel) {
    case Macrokernel::kDirect:
      return run<Direct>(plan, buffers, sums, pool);
    case Macrokernel::kLanewise:
      return run<Lanewise>(plan, buffers, sums, pool);
    case Macrokernel::kStencil:
      return run<Stencil>(plan, buffers, sums, pool);
    case Macrokernel::kWeightGradient:
      return run_weight_gradient<WeightGradient>(plan, buffers, sums, pool);
    case Macrokernel::kLanewiseGradient:
      return run_weight_gradient<LanewiseGradient>(plan, buffers, sums, pool);
    case Macrokernel::kWinograd:
      return run<Winograd>(plan, buffers, sums, pool);
    case Macrokernel::kWinogradGradient:
      return run_weight_gradient<WinogradGradient>(plan, buffers, sums, pool);
    case Macrokernel::kInt8:
      return int8::multiply(plan, buffers, pool);
  }
}

void convolve(const Plan& plan, const Buffers& given, const Pool& pool) {
  Buffers buffers = given;
  const CallSums sums{{plan.cotangent_sums(), buffers}, {plan.result_sums(), buffers}};
  for (Loader::Side side : {Loader::kLhs, Loader::kRhs}) sweep(plan, side, buffers, sums, pool);
  if (skips_phases(plan.problem)) clear_result(plan, buffers, pool);
  multiply(plan, buffers, sums, pool);
  sums.write(buffers, pool);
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

double spin(int64_t rounds, bool pairs, bool amx) {
  if (amx::kIsBuilt && amx) return Stack().spin(rounds / 4);
  return pairs ? spin<true>(rounds) : spin<false>(rounds);
}

}  // namespace
}  // namespace jaxconv::cpu::JAXCONV_ISA

JAXCONV_END_TARGET

namespace jaxconv::cpu {

extern const Variant JAXCONV_VARIANT{JAXCONV_ISA::kLanes, JAXCONV_ISA::kPanelVectors,
                                     JAXCONV_ISA::convolve, JAXCONV_ISA::spin,
                                     JAXCONV_ISA::int8::spin};

}  // namespace jaxconv::cpu
