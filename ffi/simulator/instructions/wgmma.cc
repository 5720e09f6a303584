// wgmma. It starts once all four warps have issued it, and ends at the wait that covers it. Until
// then its tiles count as being read, and any use of its registers is a fault, except for the moves
// that compilers leave in PTX and that ptxas removes.
#include <charconv>
#include <cstring>

#include "simulator/decoder.h"
#include "simulator/tensor_core.h"

namespace jaxconv::simulator {
namespace {

constexpr int kRows = 64;
constexpr int kMaxColumns = 256;
constexpr int kDepthBytes = 32;

// Where an operand lies in shared memory.
struct Descriptor {
  explicit Descriptor(uint64_t bits)
      : start((bits & 0x3fff) << 4),
        leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        base_offset(bits >> 49 & 7),
        span(bits >> 62 ? 256 >> (bits >> 62) : 0) {}

  // The chunk of row (or column) `m` that begins `k_bytes` into the reduction.
  uint32_t k_major(int m, int k_bytes) const {
    if (!span) return start + m % 8 * 16 + m / 8 * stride + k_bytes / 16 * leading;
    return swizzle(start + m % 8 * span + m / 8 * stride + k_bytes);
  }

  // The chunk of step `k` that begins `m_bytes` into the rows (or columns).
  uint32_t mn_major(int m_bytes, int k) const {
    if (!span) return start + m_bytes / 16 * stride + k % 8 * 16 + k / 8 * leading;
    return swizzle(start + m_bytes % span + m_bytes / span * leading + k % 8 * span +
                   k / 8 * stride);
  }

  // The pattern follows the address, and begins `base_offset` lines of 128 bytes late.
  uint32_t swizzle(uint32_t address) const {
    const uint32_t origin = 128 * base_offset;
    return origin + swizzled(address - origin, span);
  }

  uint32_t start, leading, stride;
  int base_offset, span;
};

struct Wgmma {
  void operator()(Warp& warp, Mask lanes) const;

  Type type;
  int columns, depth;
  std::vector<Register> sums, a_fragments;
  Register a_descriptor, b_descriptor, accumulates;
  bool negate_a = false, negate_b = false, transpose_a = false, transpose_b = false;

 private:
  void claim_registers(Warp& warp) const;
  void multiply(std::span<Warp* const> warps, Warp& last, Agent agent) const;
};

uint64_t agreed(std::span<Warp* const> warps, Register source, uint64_t bits = ~0ull) {
  const uint64_t value = warps[0]->uniform(source, kAllLanes) & bits;
  for (const Warp* warp : warps.subspan(1)) {
    if ((warp->uniform(source, kAllLanes) & bits) != value) fail("warps disagree on an operand");
  }
  return value;
}

void read_tile(Block& block, const Descriptor& tile, bool transposed, const Event& event,
               std::span<const Witness> readers, int depth, std::span<Panel> panels) {
  auto read = [&](uint32_t offset, auto& elements) {
    std::memcpy(elements, block.place(offset, kChunkBytes, kChunkBytes).data(), kChunkBytes);
    block.storage.history.record(offset, kChunkBytes, event, readers);
  };
  uint8_t bytes[16];
  uint16_t halves[8];
  uint32_t words[4];
  for (size_t p = 0; p < panels.size(); ++p) {
    auto& values = panels[p].values;
    for (int i = 0; i < 2 * kPanelWidth; ++i) {  // A panel is sixteen chunks in either order.
      const int m = i / 2, half = i % 2;
      if (transposed) {
        read(tile.mn_major(p * kChunkBytes, i), halves);
        std::ranges::copy(halves, values[i]);
      } else if (depth == 2 * std::size(bytes)) {
        read(tile.k_major(p * kPanelWidth + m, half * kChunkBytes), bytes);
        for (int k = 0; k < 16; ++k) values[16 * half + k][m] = bytes[k];
      } else if (depth == 2 * std::size(halves)) {
        read(tile.k_major(p * kPanelWidth + m, half * kChunkBytes), halves);
        for (int k = 0; k < 8; ++k) values[8 * half + k][m] = halves[k];
      } else {
        read(tile.k_major(p * kPanelWidth + m, half * kChunkBytes), words);
        for (int k = 0; k < 4; ++k) values[4 * half + k][m] = words[k];
      }
    }
  }
}

void Wgmma::claim_registers(Warp& warp) const {
  WgmmaQueue& queue = warp.wgmmas;
  if (!queue.fences) fail("missing wgmma.fence before the first wgmma");
  ++queue.issued;
  const bool reads_sums = warp.where(accumulates);
  auto claim = [&](Register r, bool is_read) -> WgmmaQueue::RegisterUse& {
    if (is_read && queue.registers[r.row].fence_needed > queue.fences) {
      fail("missing wgmma.fence: one of its registers was written after the last fence");
    }
    return queue.registers[r.row];
  };
  for (Register r : sums) claim(r, reads_sums) = {.result_of = queue.issued};
  for (Register r : a_fragments) claim(r, true).operand_of = queue.issued;
}

void Wgmma::multiply(std::span<Warp* const> warps, Warp& last, Agent agent) const {
  // Each warp reads the tiles, so each must know that they are ready.
  Witness readers[kWarpgroupWarps];
  for (int w = 0; w < kWarpgroupWarps; ++w) readers[w] = warps[w]->knowledge.of_all();
  const Event event = last.event(Event::kWgmma, agent, last.wgmmas.issued);
  const TensorCore core(last.launch.settings.architecture, type, depth);
  Panel a[kRows / kPanelWidth], all_b[kMaxColumns / kPanelWidth];
  const std::span b(all_b, columns / kPanelWidth);

  read_tile(last.block, Descriptor(agreed(warps, b_descriptor)), transpose_b, event, readers, depth,
            b);
  if (a_fragments.empty()) {
    read_tile(last.block, Descriptor(agreed(warps, a_descriptor)), transpose_a, event, readers,
              depth, a);
  }
  for (int w = 0; w < kWarpgroupWarps; ++w) {
    for (size_t i = 0; i < a_fragments.size(); ++i) {
      core.unpack(warps[w]->rows[a_fragments[i].row], i / 2, a[2 * w + i % 2]);
    }
  }
  for (Panel& panel : a) core.prepare(panel, negate_a);
  for (Panel& panel : b) core.prepare(panel, negate_b);

  for (int w = 0; w < kWarpgroupWarps; ++w) {
    Row* rows = warps[w]->rows;
    const Mask keeps = warps[w]->where(accumulates);
    if (keeps != (warps[0]->where(accumulates) ? kAllLanes : 0))
      fail("threads disagree on scale-d");
    for (size_t i = 0; i < sums.size(); i += 2) {
      Row &even = rows[sums[i].row], &odd = rows[sums[i + 1].row];
      if (!keeps) even = odd = Row{};
      core.multiply_add(a[2 * w + i / 2 % 2], b[i / 4], even, odd);
    }
  }
  last.launch.counters.matrix_flops += 2 * kRows * columns * depth;
}

void Wgmma::operator()(Warp& warp, Mask lanes) const {
  Block& block = warp.block;
  const size_t first = warp.index / kWarpgroupWarps * kWarpgroupWarps;
  if (lanes != kAllLanes || first + kWarpgroupWarps > block.warps.size()) {
    fail("wgmma needs all 128 threads of a warpgroup");
  }
  claim_registers(warp);
  Warpgroup& group = block.warpgroups[warp.index / kWarpgroupWarps];
  if (group.arrived && group.instruction != warp.instruction) {
    fail("other warps of the warpgroup are at the wgmma of PTX line ", group.instruction->line);
  }
  group.instruction = warp.instruction;
  if (++group.arrived < kWarpgroupWarps) {
    warp.waiting_for = "its warpgroup";
    return warp.sleep_on(warp.wakeups);
  }
  group.arrived = 0;
  if (!group.agent) group.agent = block.cluster.agents.add();
  std::array<Warp*, kWarpgroupWarps> warps;
  for (int w = 0; w < kWarpgroupWarps; ++w) warps[w] = &block.warps[first + w];
  multiply(warps, warp, group.agent);
  // It orders no memory between the warps, but does show that all have passed their waits.
  VectorClock waits;
  for (const Warp* each : warps) each->knowledge.show_waits(kAllLanes, waits);
  for (Warp* each : warps) each->knowledge.learn_waits(waits), ++each->wakeups;
  warp.maybe_give_way();
}

void decode_multiply(Decoder& d) {
  Wgmma wgmma{};
  const std::string_view shape = d.take_prefixed('m');
  const Type result = d.type(), type = d.type(), b_type = d.type();
  wgmma.type = type;
  const bool is_integer = type.kind != Type::kFloat;
  wgmma.depth = kDepthBytes / type.bytes();
  if (shape.starts_with("m64n")) std::from_chars(shape.begin() + 4, shape.end(), wgmma.columns);
  if (shape != join({"m64n", wgmma.columns, "k", wgmma.depth}) || wgmma.columns % kPanelWidth ||
      wgmma.columns > kMaxColumns || !TensorCore::takes(type, b_type, result) ||
      (is_integer && wgmma.columns > 32 && wgmma.columns % 16)) {
    d.unknown();
  }
  const bool a_in_registers = d.operand(1).kind == Operand::kList;
  if (!a_in_registers) wgmma.a_descriptor = d.in(1);
  wgmma.b_descriptor = d.in(2);
  wgmma.accumulates = d.in(3);
  wgmma.negate_a = !is_integer && d.number(4) < 0;
  wgmma.negate_b = !is_integer && d.number(5) < 0;
  if (type.bits == 16) {
    wgmma.transpose_a = !a_in_registers && d.number(6);
    wgmma.transpose_b = d.number(a_in_registers ? 6 : 7);
  }
  d.instruction().reads.clear();  // The operands so far are read at once, and need no watching.
  d.instruction().is_wgmma = true;
  wgmma.sums = d.outs(0);
  if (a_in_registers) wgmma.a_fragments = d.ins(1);
  if (int(wgmma.sums.size()) != wgmma.columns / 2 ||
      wgmma.a_fragments.size() != 4u * a_in_registers) {
    fail("the wrong number of registers");
  }
  d.emit(std::move(wgmma));
}

void wait(Warp& warp, size_t groups_left) {
  WgmmaQueue& queue = warp.wgmmas;
  for (; queue.groups.size() > groups_left; queue.groups.pop_front()) {
    queue.finished = queue.groups.front();
  }
  const Agent agent = warp.block.warpgroups[warp.index / kWarpgroupWarps].agent;
  if (agent) warp.knowledge.learn(kAllLanes, agent, queue.finished);
}

}  // namespace

void track_wgmma_registers(Warp& warp, const Instruction& instruction) {
  WgmmaQueue& queue = warp.wgmmas;
  if (instruction.is_move) {
    auto use = instruction.reads.empty() ? WgmmaQueue::RegisterUse{}
                                         : queue.registers[instruction.reads[0].row];
    use.operand_of = 0;
    for (Register r : instruction.writes) queue.registers[r.row] = use;
    return;
  }
  for (Register r : instruction.reads) {
    if (queue.registers[r.row].result_of > queue.finished) {
      fail("an accumulator is read while its wgmma is in flight; it needs wgmma.wait_group");
    }
  }
  for (Register r : instruction.writes) {
    auto& use = queue.registers[r.row];
    if (std::max(use.result_of, use.operand_of) > queue.finished) {
      fail("a register is written while its wgmma is in flight; it needs wgmma.wait_group");
    }
    use.fence_needed = queue.fences + 1;
  }
}

void decode_wgmma(Decoder& d) {
  d.need_architecture(90);
  d.ignore({"sync", "aligned"});
  d.converge();
  if (d.take("fence")) {
    d.emit([](Warp& warp, Mask) { ++warp.wgmmas.fences; });
  } else if (d.take("commit_group")) {
    d.emit([](Warp& warp, Mask) { warp.wgmmas.groups.push_back(warp.wgmmas.issued); });
  } else if (d.take("wait_group")) {
    d.emit([groups_left = d.number(0)](Warp& warp, Mask) { wait(warp, groups_left); });
  } else {
    d.need_one({"mma_async"});
    decode_multiply(d);
  }
}

}  // namespace jaxconv::simulator
