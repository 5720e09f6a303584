// Finds races in shared memory with vector clocks.
//
// An agent is anything that gets through its accesses in order: a warp, the wgmmas of a warpgroup,
// the copies that land on one mbarrier. Two accesses race unless the second's author has seen the
// first's agent reach that access's time. So a race shows whichever order the run happens to take.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace jaxconv::simulator {

using Agent = uint16_t;

class VectorClock {
 public:
  uint32_t operator[](Agent agent) const { return agent < times_.size() ? times_[agent] : 0; }
  void advance(Agent agent, uint32_t time);
  uint32_t tick(Agent agent);
  void join(const VectorClock& other);
  void intersect(const VectorClock& other);

 private:
  std::vector<uint32_t> times_;
};

// What a warp knows to have happened. Barriers pass it on.
struct Knowledge {
  VectorClock seen;
  VectorClock fenced;  // The part of it that also lies before a fence.proxy.async.

  void join(const Knowledge& other) { seen.join(other.seen), fenced.join(other.fenced); }
};

struct Event {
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

  uint32_t time;
  uint32_t line;
  Agent agent;
  uint16_t thread;  // In its block.
  uint8_t rank;     // Of its block in the cluster.
  Kind kind;
  uint16_t bytes = 0;  // Which bytes of a chunk it covers.

  bool writes() const { return kind != kLoad && kind != kBulkStore && kind != kWgmma; }
  bool async_proxy() const { return kind >= kBulkLoad; }
  bool known_to(const VectorClock& clock) const { return clock[agent] >= time; }
  std::string describe() const;
};

inline constexpr int kChunkBytes = 16;

// For each chunk of a block's shared memory, the accesses that a later one could race with.
class AccessHistory {
 public:
  void reset(int bytes);
  // The bytes lie in one chunk.
  void record(uint32_t offset, int bytes, Event event, const Knowledge& knowledge);
  void forget(uint32_t offset, int bytes);

 private:
  std::vector<std::vector<Event>> chunks_;
};

}  // namespace jaxconv::simulator
