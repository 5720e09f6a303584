#include "simulator/ordering.h"

#include <utility>

#include "simulator/fault.h"

namespace jaxconv::simulator {
namespace {

struct Wording {
  const char* name;
  const char* cure;  // What makes a later access safe.
};

// In the order of Event::Kind.
constexpr Wording kWordings[] = {
    {"load", "no barrier lies between them"},
    {"store", "no barrier lies between them"},
    {"cp.async", "it needs cp.async.wait_group first, and a barrier if another warp issued it"},
    {"mbarrier.init", "an mbarrier lives there"},
    {"mbarrier operation", ""},
    {"TMA load", "nothing has waited for its mbarrier"},
    {"TMA store", "it needs cp.async.bulk.wait_group first, and a barrier in other warps"},
    {"wgmma", "the tile is in use until wgmma.wait_group, and a barrier after that"},
};

uint16_t byte_mask(uint32_t offset, int bytes) {
  return ((1u << bytes) - 1) << offset % kChunkBytes;
}

void check_order(uint32_t offset, const Event& earlier, const Event& event,
                 const Knowledge& knowledge) {
  const bool same_instruction =
      event.kind == Event::kAsyncCopy && earlier.agent == event.agent && earlier.time == event.time;
  if (same_instruction) return;
  if (earlier.kind == Event::kBarrierInit ? event.kind != Event::kBarrierInit
                                          : !earlier.known_to(knowledge.seen)) {
    fail("race in shared memory at ", Hex{offset}, ": this ", kWordings[event.kind].name,
         " conflicts with ", earlier.describe(), "; ", kWordings[earlier.kind].cure);
  }
  if (event.async_proxy() && !earlier.async_proxy() && !earlier.known_to(knowledge.fenced)) {
    fail("missing fence.proxy.async between ", earlier.describe(), " and this ",
         kWordings[event.kind].name, ", in shared memory at ", Hex{offset});
  }
}

}  // namespace

void VectorClock::advance(Agent agent, uint32_t time) {
  if (agent >= times_.size()) times_.resize(agent + 1);
  times_[agent] = std::max(times_[agent], time);
}

uint32_t VectorClock::tick(Agent agent) {
  advance(agent, (*this)[agent] + 1);
  return times_[agent];
}

void VectorClock::join(const VectorClock& other) {
  if (other.times_.size() > times_.size()) times_.resize(other.times_.size());
  for (size_t i = 0; i < other.times_.size(); ++i) times_[i] = std::max(times_[i], other.times_[i]);
}

void VectorClock::intersect(const VectorClock& other) {
  if (other.times_.size() < times_.size()) times_.resize(other.times_.size());
  for (size_t i = 0; i < times_.size(); ++i) times_[i] = std::min(times_[i], other.times_[i]);
}

std::string Event::describe() const {
  return join({"the ", kWordings[kind].name, " of thread ", thread, " (cluster rank ", rank,
               ") at PTX line ", line});
}

void AccessHistory::reset(int bytes) {
  chunks_.resize((bytes + kChunkBytes - 1) / kChunkBytes);
  for (auto& events : chunks_) events.clear();
}

void AccessHistory::record(uint32_t offset, int bytes, Event event, const Knowledge& knowledge) {
  event.bytes = byte_mask(offset, bytes);
  auto& events = chunks_[offset / kChunkBytes];
  const bool writes = event.writes();
  for (size_t i = 0; i < events.size();) {
    Event& earlier = events[i];
    const bool repeats = earlier.agent == event.agent && earlier.kind == event.kind;
    if (earlier.bytes & event.bytes) {
      if (writes || earlier.writes()) check_order(offset, earlier, event, knowledge);
      // Whatever would race with the earlier access now races with this one.
      if (writes || repeats) earlier.bytes &= ~event.bytes;
    }
    if (repeats && earlier.time == event.time) event.bytes |= std::exchange(earlier.bytes, 0);
    if (earlier.bytes) {
      ++i;
    } else {
      earlier = events.back();
      events.pop_back();
    }
  }
  events.push_back(event);
}

void AccessHistory::forget(uint32_t offset, int bytes) {
  for (Event& event : chunks_[offset / kChunkBytes]) event.bytes &= ~byte_mask(offset, bytes);
}

}  // namespace jaxconv::simulator
