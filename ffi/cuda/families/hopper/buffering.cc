#include "cuda/families/hopper/buffering.h"

#include "cuda/families/hopper/cost.h"

namespace jaxconv::cuda::hopper {
namespace {

constexpr int kFewestStages = 3;  // One is multiplied, one lands, and one is on its way.

}  // namespace

Buffering share_out_memory(const Layout& layout, int size, bool reads_residual,
                           double summing_cycles) {
  const int all = layout.buffers_in_partition(size), bytes = layout.buffer_bytes(size);
  const auto buffers = [&](int stages) {
    return std::min(all, layout.room_for_buffers(stages, size));
  };
  const auto rounds = [&](int stages) { return ceil_div(all, buffers(stages)); };

  int stages = layout.scheme.stages;
  for (int fewer = stages - 1; fewer >= kFewestStages; --fewer) {
    // One round more stands for the arithmetic.
    if ((1 + rounds(stages) * (1 + reads_residual)) * kRoundCycles <= summing_cycles) break;
    if (rounds(fewer) < rounds(stages)) stages = fewer;
  }

  // In ping-pong, the last tile is one consumer's.
  const int ring_bytes = stages * layout.stage_bytes(),
            sharers = layout.ping_pong() ? 1 : kConsumers;
  const int in_ring = std::min(all, ring_bytes / (sharers * bytes));
  return {.stages = FastDivisor(stages),
          .own = {ring_bytes, buffers(stages) * bytes, buffers(stages)},
          .ring = {0, (sharers - 1) * in_ring * bytes, in_ring}};
}

}  // namespace jaxconv::cuda::hopper
