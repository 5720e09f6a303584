// The matrix instructions of one warp: mma.sync, ldmatrix, stmatrix and movmatrix.
#include <cstring>

#include "simulator/decoder.h"
#include "simulator/tensor_core.h"

namespace jaxconv::simulator {
namespace {

void need_whole_warp(Mask lanes) {
  if (lanes != kAllLanes) fail("all 32 lanes must run this, but only ", Hex{lanes}, " do");
}

// An 8x8 matrix of 16-bit elements, in row order, is also a register: two elements to a lane.
Row transposed(const Row& matrix) {
  uint16_t from[8][8], to[8][8];
  std::memcpy(from, &matrix, sizeof from);
  for (int i = 0; i < 8; ++i) {
    for (int j = 0; j < 8; ++j) to[i][j] = from[j][i];
  }
  return std::bit_cast<Row>(to);
}

// Lane 8 * i + r gives the address of row r of matrix i.
void transfer_matrices(Decoder& d) {
  const bool stores = d.name() == "stmatrix", transposes = d.take("trans");
  if (stores) d.need_architecture(90);
  d.ignore({"sync", "aligned", "m8n8", "b16"});
  const size_t count = 1 << d.need_one({"x1", "x2", "x4"});
  const Space space = d.space();
  const Address address = d.address(stores ? 0 : 1);
  const std::vector<Register> registers = stores ? d.ins(1) : d.outs(0);
  if (registers.size() != count) fail("it needs ", count, " registers");
  d.converge();
  d.emit([=](Warp& warp, Mask lanes) {
    need_whole_warp(lanes);
    // One lane's address serves other lanes' registers, so the access is the whole warp's.
    const Event event =
        warp.event(stores ? Event::kStore : Event::kLoad, warp.knowledge.access(lanes));
    uint8_t* rows[kLanes];
    warp.for_each(kAllLanes >> (kLanes - 8 * count), [&](int lane) {
      const SharedPlace place =
          warp.shared(space, address.at(warp, lane), kChunkBytes, kChunkBytes);
      rows[lane] = warp.touch(place, kChunkBytes, event, warp.knowledge.of_all());
    });
    warp.count_bank_conflicts(kChunkBytes);
    for (size_t i = 0; i < count; ++i) {
      Row& fragment = warp.rows[registers[i].row];
      if (stores) {
        const Row matrix = transposes ? transposed(fragment) : fragment;
        for (int r = 0; r < 8; ++r) std::memcpy(rows[8 * i + r], &matrix[4 * r], kChunkBytes);
      } else {
        for (int r = 0; r < 8; ++r) std::memcpy(&fragment[4 * r], rows[8 * i + r], kChunkBytes);
        if (transposes) fragment = transposed(fragment);
      }
    }
  });
}

void move_matrix(Decoder& d) {
  d.ignore({"sync", "aligned", "m8n8", "trans", "b16"});
  d.converge();
  d.emit([target = d.out(0), source = d.in(1)](Warp& warp, Mask lanes) {
    need_whole_warp(lanes);
    warp.rows[target.row] = transposed(warp.rows[source.row]);
  });
}

// By one more instruction, on int8.
bool could_overflow(const Row& sums) {
  constexpr int64_t kSafe = INT32_MAX - kMaxDepth * 128 * 128;
  return std::ranges::any_of(sums, [](int32_t sum) { return std::abs(int64_t{sum}) > kSafe; });
}

void multiply(Decoder& d) {
  d.ignore({"sync", "aligned", "row", "col"});
  const int depth = 4 << d.need_one({"m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"});
  const Type result = d.type(), type = d.type(), b_type = d.type(), addend = d.type();
  const std::vector<Register> targets = d.outs(0), a = d.ins(1), b = d.ins(2), c = d.ins(3);
  const bool saturates = type.kind == Type::kSigned && d.take("satfinite");
  const size_t halves = depth * type.bytes() / kChunkBytes;
  if (!TensorCore::takes(type, b_type, result) || !TensorCore::takes(type, b_type, addend) ||
      type.format.bits() == 8 || halves < 1 || halves > 2 || targets.size() != 4 || c.size() != 4 ||
      a.size() != 2 * halves || b.size() != halves) {
    d.unknown();
  }
  d.converge();
  d.emit([=](Warp& warp, Mask lanes) {
    need_whole_warp(lanes);
    const TensorCore core(warp.launch.settings.architecture, type, depth);
    Panel rows[2], columns;
    for (size_t i = 0; i < a.size(); ++i) core.unpack(warp.rows[a[i].row], i / 2, rows[i % 2]);
    for (size_t i = 0; i < b.size(); ++i) core.unpack(warp.rows[b[i].row], i, columns);
    for (Panel* panel : {&rows[0], &rows[1], &columns}) core.prepare(*panel);
    Row sums[4];
    for (int i = 0; i < 4; ++i) sums[i] = warp.rows[c[i].row];
    if (saturates && std::ranges::any_of(sums, could_overflow)) {
      warp.launch.refuse_unconfirmed("a sum that may saturate");
    }
    for (int i = 0; i < 2; ++i) core.multiply_add(rows[i], columns, sums[2 * i], sums[2 * i + 1]);
    for (int i = 0; i < 4; ++i) warp.rows[targets[i].row] = sums[i];
    warp.launch.counters.matrix_flops += 2 * 16 * 8 * depth;
  });
}

constexpr Decoder::Entry kInstructions[] = {
    {"ldmatrix", transfer_matrices}, {"stmatrix", transfer_matrices},
    {"movmatrix", move_matrix},      {"mma", multiply},
    {"wgmma", decode_wgmma},
};

}  // namespace

bool decode_matrix(Decoder& d) { return d.dispatch(kInstructions); }

}  // namespace jaxconv::simulator
