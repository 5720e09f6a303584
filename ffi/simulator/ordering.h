// Finds races in shared memory with vector clocks.
//
// An agent is anything that gets through its accesses in order: a thread, the wgmmas of a
// warpgroup, the copies that land on one mbarrier. Two accesses race unless the second's author has
// seen the first's agent reach that access's time. So a race shows whichever order the run happens
// to take.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "simulator/program.h"

namespace jaxconv::simulator {

using Agent = uint16_t;

// Its clock reaches 1 at griddepcontrol.wait.
inline constexpr Agent kPreviousKernel = 0;

class VectorClock {
 public:
  uint32_t operator[](Agent agent) const { return agent < times_.size() ? times_[agent] : 0; }
  void advance(Agent agent, uint32_t time) {
    if (time <= (*this)[agent]) return;
    if (agent >= times_.size()) times_.resize(agent + 1);
    times_[agent] = time;
  }
  void join(const VectorClock& other);
  bool operator==(const VectorClock&) const = default;

 private:
  std::vector<uint32_t> times_;
};

// What a thread knows to have happened. Barriers pass it on.
struct Knowledge {
  VectorClock seen;
  VectorClock fenced;  // The part of it that also lies before a fence.proxy.async.
  // How many mbarrier waits each thread has passed. What orders no memory can still show this.
  VectorClock waits;

  void join(const Knowledge& other) {
    seen.join(other.seen), fenced.join(other.fenced), waits.join(other.waits);
  }
  bool operator==(const Knowledge&) const = default;
};

// Who did something, and when. The lanes of a warp are agents with consecutive numbers.
struct Stamp {
  uint32_t time;
  Mask lanes;  // Counted from `agent`. An agent that is no lane has 1.
  Agent agent;

  Mask unknown_to(const VectorClock& clock) const {
    if (!(lanes & (lanes - 1))) return clock[agent + std::countr_zero(lanes)] < time ? lanes : 0;
    Mask unknown = 0;
    for_each_lane(lanes, [&](int lane) { unknown |= Mask(clock[agent + lane] < time) << lane; });
    return unknown;
  }
  bool known_to(const VectorClock& clock) const { return !unknown_to(clock); }
};

// What a lane knows of itself, without any barrier.
struct OwnPast {
  Mask lane;
  Agent accesses, copies;  // Lane 0's agents, for loads and stores and for cp.async.
  uint32_t copies_finished;
  uint32_t accesses_fenced, copies_fenced;
};

// One lane, or a whole warp that acts as one: then it knows only what all its lanes do.
struct Witness {
  std::span<const Knowledge> knowledge;
  const OwnPast* own = nullptr;

  // The lanes of `earlier` that it does not know of, or not from before a proxy fence.
  Mask misses(const Stamp& earlier, bool fenced) const;
};

struct Event : Stamp {
  enum Kind : uint8_t {
    kLoad,
    kStore,
    kAsyncCopy,
    kBarrierInit,
    kBarrierUse,
    // These go through the async proxy.
    kBulkLoad,
    kBulkStore,
    kWgmma,
  };

  uint32_t line;
  uint16_t thread;  // In its block; `lanes` counts from it.
  uint8_t rank;     // Of its block in the cluster.
  Kind kind;
  uint16_t bytes = 0;  // Which bytes of a chunk it covers.

  bool writes() const { return kind != kLoad && kind != kBulkStore && kind != kWgmma; }
  bool async_proxy() const { return kind >= kBulkLoad; }
  std::string describe() const { return describe(lanes); }
  std::string describe(Mask culprits) const;
};

inline constexpr int kChunkBytes = 16;

// For each chunk of a block's shared memory, the accesses that a later one could race with.
class AccessHistory {
 public:
  void reset(int bytes);
  // The bytes lie in one chunk.
  void record(uint32_t offset, int bytes, const Event& event, std::span<const Witness> authors);
  void record(uint32_t offset, int bytes, const Event& event, const Witness& author) {
    record(offset, bytes, event, {&author, 1});
  }
  void forget(uint32_t offset, int bytes);

 private:
  struct Chunk {
    std::vector<Event> writes, reads;
  };
  std::vector<Chunk> chunks_;
};

}  // namespace jaxconv::simulator
