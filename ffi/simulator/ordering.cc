#include "simulator/ordering.h"

#include "simulator/fault.h"

namespace jaxconv::simulator {
namespace {

struct Wording {
  const char* name;
  const char* cure;  // What makes a later access safe.
};

// In the order of Event::Kind.
constexpr Wording kWordings[] = {
    {"load", "no barrier lies between them, nor in one warp a __syncwarp"},
    {"store", "no barrier lies between them, nor in one warp a __syncwarp"},
    {"cp.async", "it needs cp.async.wait_group first, and a barrier if another thread issued it"},
    {"mbarrier.init", "an mbarrier lives there"},
    {"mbarrier operation", ""},
    {"TMA load", "nothing has waited for its mbarrier"},
    {"TMA store", "it needs cp.async.bulk.wait_group first, and a barrier in other threads"},
    {"wgmma", "the tile is in use until wgmma.wait_group, and a barrier after that"},
};

uint16_t byte_mask(uint32_t offset, int bytes) {
  return ((1u << bytes) - 1) << offset % kChunkBytes;
}

void check_order(uint32_t offset, const Event& earlier, const Event& event,
                 std::span<const Witness> authors) {
  const bool same_instruction =
      event.kind == Event::kAsyncCopy && earlier.agent == event.agent && earlier.time == event.time;
  if (same_instruction) return;
  for (const Witness& author : authors) {
    if (const Mask racing = earlier.kind == Event::kBarrierInit ? event.kind != Event::kBarrierInit
                                                                : author.misses(earlier, false)) {
      fail("race in shared memory at ", Hex{offset}, ": this ", kWordings[event.kind].name,
           " conflicts with ", earlier.describe(racing), "; ", kWordings[earlier.kind].cure);
    }
    if (!event.async_proxy() || earlier.async_proxy()) continue;
    if (const Mask unfenced = author.misses(earlier, true)) {
      fail("missing fence.proxy.async between ", earlier.describe(unfenced), " and this ",
           kWordings[event.kind].name, ", in shared memory at ", Hex{offset});
    }
  }
}

// The usual case, and quick: all have seen it, through the same proxy.
bool plainly_follows(const Event& earlier, const Event& event, std::span<const Witness> authors) {
  if (earlier.kind == Event::kBarrierInit || event.async_proxy() > earlier.async_proxy())
    return false;
  for (const Witness& author : authors) {
    for (const Knowledge& each : author.knowledge) {
      if (!earlier.known_to(each.seen)) return false;
    }
  }
  return true;
}

// Lanes that read the same bytes at the same time share an entry, and each keeps only its latest.
void add_read(std::vector<Event>& reads, const Event& event, uint16_t covered) {
  bool added = false, emptied = false;
  for (Event& earlier : reads) {
    if (earlier.agent != event.agent || earlier.bytes != covered) continue;
    if (earlier.time == event.time) {
      earlier.lanes |= event.lanes, earlier.line = event.line, added = true;
    } else {
      emptied |= !(earlier.lanes &= ~event.lanes);
    }
  }
  if (emptied) std::erase_if(reads, [](const Event& read) { return !read.lanes; });
  if (!added) reads.emplace_back(event).bytes = covered;
}

}  // namespace

void VectorClock::join(const VectorClock& other) {
  if (other.times_.size() > times_.size()) times_.resize(other.times_.size());
  for (size_t i = 0; i < other.times_.size(); ++i) times_[i] = std::max(times_[i], other.times_[i]);
}

Mask Witness::misses(const Stamp& earlier, bool fenced) const {
  Mask missed = 0;
  for (const Knowledge& each : knowledge)
    missed |= earlier.unknown_to(fenced ? each.fenced : each.seen);
  if (!missed || !own) return missed;
  uint32_t reached = 0;
  if (earlier.agent == own->accesses) reached = fenced ? own->accesses_fenced : UINT32_MAX;
  if (earlier.agent == own->copies) reached = fenced ? own->copies_fenced : own->copies_finished;
  return earlier.time <= reached ? missed & ~own->lane : missed;
}

std::string Event::describe(Mask culprits) const {
  return join({"the ", kWordings[kind].name, " of thread ", thread + std::countr_zero(culprits),
               " (cluster rank ", rank, ") at PTX line ", line});
}

void AccessHistory::reset(int bytes) {
  chunks_.resize((bytes + kChunkBytes - 1) / kChunkBytes);
  for (Chunk& chunk : chunks_) chunk.writes.clear(), chunk.reads.clear();
}

void AccessHistory::record(uint32_t offset, int bytes, const Event& event,
                           std::span<const Witness> authors) {
  const uint16_t covered = byte_mask(offset, bytes);
  auto check = [&](const Event& earlier) {
    if (!(earlier.bytes & covered) || plainly_follows(earlier, event, authors)) return;
    check_order(offset, earlier, event, authors);
  };
  auto& [writes, reads] = chunks_[offset / kChunkBytes];
  if (!event.writes()) {
    for (const Event& earlier : writes) check(earlier);
    return add_read(reads, event, covered);
  }
  for (std::vector<Event>* events : {&writes, &reads}) {
    for (size_t i = events->size(); i-- > 0;) {
      Event& earlier = (*events)[i];
      check(earlier);
      // Whatever would race with the earlier access now races with this one.
      if (earlier.bytes &= ~covered) continue;
      if (i + 1 < events->size()) earlier = events->back();
      events->pop_back();
    }
  }
  writes.emplace_back(event).bytes = covered;
}

void AccessHistory::forget(uint32_t offset, int bytes) {
  for (Event& event : chunks_[offset / kChunkBytes].writes)
    event.bytes &= ~byte_mask(offset, bytes);
}

}  // namespace jaxconv::simulator
