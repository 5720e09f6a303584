// From addresses to bytes, with every check on the way.
#include "simulator/machine.h"

namespace jaxconv::simulator {
namespace {

constexpr int kBanks = 32;
constexpr int kBankBytes = 4;

[[noreturn]] void fail_outside(std::span<const Buffer> buffers, uint64_t address, uint64_t bytes) {
  const auto distance = [&](const Buffer& buffer) {
    return address < buffer.address ? buffer.address - address
                                    : address - std::min(address, buffer.address + buffer.bytes);
  };
  std::string nearest;
  if (!buffers.empty()) {
    const Buffer& buffer = *std::ranges::min_element(buffers, {}, distance);
    nearest = join({": offset ", int64_t(address - buffer.address), " of ", buffer.name,
                    ", which has ", buffer.bytes, " bytes"});
  }
  fail("an access of ", bytes, " bytes at ", Hex{address}, " is outside every buffer", nearest);
}

uint8_t* within(std::span<uint8_t> memory, uint64_t offset, int bytes, const char* name) {
  if (offset > memory.size() || offset + bytes > memory.size()) {
    fail("offset ", offset, " is outside the ", memory.size(), " bytes of ", name);
  }
  return &memory[offset];
}

}  // namespace

uint8_t* Launch::global(uint64_t address, uint64_t bytes, bool write) const {
  for (const Buffer& buffer : buffers) {
    if (!buffer.holds(address, bytes)) continue;
    if (write && !buffer.writable) fail("a write to ", buffer.name, ", which is read-only");
    return reinterpret_cast<uint8_t*>(address);
  }
  fail_outside(buffers, address, bytes);
}

uint8_t* Warp::global(uint64_t address, uint64_t bytes, bool write) const {
  if (launch.overlaps_previous && !knowledge.seen_by(lane)[kPreviousKernel]) {
    fail("global memory is used before griddepcontrol.wait, while the previous kernel may run");
  }
  return launch.global(address, bytes, write);
}

SharedPlace Block::place(uint32_t offset, uint32_t bytes, int alignment) {
  check_alignment(offset, alignment);
  if (offset < kSharedStart || uint64_t(offset) + bytes > storage.shared.size()) {
    fail("an access of ", bytes, " bytes at ", Hex{offset}, " is outside shared memory, which is ",
         Hex{kSharedStart}, " to ", Hex{storage.shared.size()});
  }
  return {this, offset};
}

SharedPlace Warp::shared(Space space, uint64_t address, uint32_t bytes, int alignment) const {
  if (space == Space::kGeneric && Space(address >> kSpaceShift) != Space::kShared) {
    fail(Hex{address}, " is not in shared memory");
  }
  const int rank = uint32_t(address) >> kRankShift;
  if (space == Space::kShared && rank != block.rank) {
    fail(Hex{uint32_t(address)}, " is outside shared memory of this block, of rank ", block.rank);
  }
  Block& owner = rank == block.rank ? block : block.cluster.peer(rank);
  return owner.place(address % (1 << kRankShift), bytes, alignment);
}

uint8_t* Warp::touch(SharedPlace place, int bytes, const Event& event, const Witness& author) {
  if (place.block != &block) place.block->admit(event);
  place.block->storage.history.record(place.offset, bytes, event, author);
  touched_ |= 1u << lane;
  touched_offsets_[lane] = place.offset;
  return place.data();
}

uint8_t* Warp::access(Space space, uint64_t address, int bytes, Event::Kind kind) {
  const bool write = kind != Event::kLoad;
  check_alignment(address, bytes);
  if (space == Space::kGeneric) {
    space = Space(address >> kSpaceShift);
    if (space > Space::kParam) space = Space::kGlobal;
    address -= window(space);
    if (space == Space::kShared) space = Space::kSharedCluster;
  }
  if (space == Space::kGlobal) {
    if (!write) launch.counters.plain_load_bytes += bytes;
    return global(address, bytes, write);
  }
  if (space == Space::kParam) {
    if (write) fail("a write to the kernel's parameters");
    return within(launch.parameters, address, bytes, "parameters");
  }
  if (space == Space::kLocal) {
    const size_t size = launch.program.local_bytes;
    return within(std::span(local).subspan(lane * size, size), address, bytes, "local memory");
  }
  return touch(shared(space, address, bytes, bytes), bytes, event(kind), knowledge.of(lane));
}

// Shared memory serves 128 bytes in a pass: the whole warp for words, half of it for 8 bytes each,
// a quarter for 16. Each further address that those lanes need from one bank costs another pass.
void Warp::count_bank_conflicts(int bytes) {
  const int unit = std::max(bytes, kBankBytes), together = kBanks * kBankBytes / unit;
  int conflicts = 0;
  for (int first = 0; first < kLanes && touched_ >> first; first += together) {
    uint32_t units[kLanes];
    int count = 0, passes = 1;
    uint8_t depth[kBanks] = {};
    for (int i = first; i < first + together; ++i) {
      if (!(touched_ >> i & 1)) continue;
      const uint32_t wanted = touched_offsets_[i] >> std::countr_zero(unsigned(unit));
      uint8_t& bank = depth[wanted & (together - 1)];
      if (bank && std::find(units, units + count, wanted) != units + count) continue;
      units[count++] = wanted;
      passes = std::max<int>(passes, ++bank);
    }
    conflicts += passes - 1;
  }
  touched_ = 0;
  if (!conflicts) return;
  launch.counters.bank_conflicts[join({launch.program.name, ":", instruction->line})] += conflicts;
}

}  // namespace jaxconv::simulator
