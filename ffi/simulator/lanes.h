// What each lane of a warp knows.
//
// Lanes run in step here, but a GPU promises no such thing: their accesses are ordered only by
// bar.warp.sync, or by what orders warps. So every lane is an agent. Lanes that have learnt the
// same share one Knowledge, and what each knows of itself is kept apart.
#pragma once

#include "simulator/ordering.h"

namespace jaxconv::simulator {

// Hands out the numbers of agents, in one cluster.
class Agents {
 public:
  // The first of `count`.
  Agent add(int count = 1) { return (next_ += count) - count; }

 private:
  Agent next_ = kPreviousKernel + 1;
};

class WarpKnowledge {
 public:
  explicit WarpKnowledge(Agents& agents);

  Witness of(int lane) const { return {{&groups_[group_of_[lane]], 1}, &own_[lane]}; }
  Witness of_all() const { return {groups_}; }
  const VectorClock& seen_by(int lane) const { return groups_[group_of_[lane]].seen; }

  // These give the stamp of what `lanes` do now.
  Stamp access(Mask lanes) const { return {time_, lanes, own_[0].accesses}; }
  Stamp start_copy(Mask lanes);
  Stamp pass_wait(Mask lanes);

  void finish_copies(int lane, uint32_t time) { own_[lane].copies_finished = time; }
  void learn(Mask lanes, Agent agent, uint32_t time);
  void acquire(Mask lanes, const Knowledge& from);
  void release(Mask lanes, Knowledge& to);
  void synchronise(Mask lanes);
  void fence_async_proxy(Mask lanes);

  // These order no memory, but do show which mbarrier waits lie behind.
  void show_waits(Mask lanes, VectorClock& to) const;
  void meet(Mask lanes) {
    if (waits_are_news_) share_waits(lanes);
  }
  void learn_waits(const VectorClock& waits);

 private:
  // Calls `change` on the knowledge of just these lanes.
  void update(Mask lanes, auto change);
  void merge_equal_groups(Mask lanes);
  void assign(Mask lanes, size_t group);
  void share_waits(Mask lanes);

  Agents& agents_;
  std::vector<Knowledge> groups_{1};
  std::vector<Mask> members_{kAllLanes};
  std::array<uint8_t, kLanes> group_of_{};
  std::array<OwnPast, kLanes> own_;

  uint32_t time_ = 1, copies_started_ = 0, waits_passed_ = 0;
  std::array<uint32_t, kLanes> last_wait_{};
  bool waits_are_news_ = false;
};

}  // namespace jaxconv::simulator
