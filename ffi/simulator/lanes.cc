#include "simulator/lanes.h"

namespace jaxconv::simulator {

WarpKnowledge::WarpKnowledge(Agents& agents) : agents_(agents) {
  const Agent accesses = agents.add(kLanes);
  for (int lane = 0; lane < kLanes; ++lane) own_[lane] = {.lane = 1u << lane, .accesses = accesses};
}

void WarpKnowledge::assign(Mask lanes, size_t group) {
  for_each_lane(lanes, [&](int lane) { group_of_[lane] = group; });
}

void WarpKnowledge::update(Mask lanes, auto change) {
  for (size_t i = 0, count = groups_.size(); i < count; ++i) {
    if (!(members_[i] & lanes)) continue;
    if (const Mask others = members_[i] & ~lanes) {
      assign(others, groups_.size());
      groups_.push_back(groups_[i]);
      members_.push_back(others);
      members_[i] &= lanes;
    }
    change(groups_[i]);
  }
}

void WarpKnowledge::merge_equal_groups(Mask lanes) {
  const size_t kept =
      std::ranges::find_if(members_, [&](Mask m) { return m & lanes; }) - members_.begin();
  const size_t before = groups_.size();
  for (size_t i = before - 1; i > kept; --i) {
    if (!(members_[i] & lanes) || groups_[i] != groups_[kept]) continue;
    members_[kept] |= members_[i];
    groups_.erase(groups_.begin() + i);
    members_.erase(members_.begin() + i);
  }
  if (groups_.size() == before) return;
  for (size_t i = 0; i < groups_.size(); ++i) assign(members_[i], i);
}

// These agents are added on first use, since short clocks are quick.
Stamp WarpKnowledge::start_copy(Mask lanes) {
  if (!copies_started_) {
    const Agent copies = agents_.add(kLanes);
    for (OwnPast& own : own_) own.copies = copies;
  }
  return {++copies_started_, lanes, own_[0].copies};
}

Stamp WarpKnowledge::pass_wait(Mask lanes) {
  ++waits_passed_;
  for_each_lane(lanes, [&](int lane) { last_wait_[lane] = waits_passed_; });
  waits_are_news_ = true;
  return {waits_passed_, lanes, own_[0].accesses};
}

void WarpKnowledge::learn(Mask lanes, Agent agent, uint32_t time) {
  update(lanes, [&](Knowledge& group) { group.seen.advance(agent, time); });
}

void WarpKnowledge::acquire(Mask lanes, const Knowledge& from) {
  update(lanes, [&](Knowledge& group) { group.join(from); });
  merge_equal_groups(lanes);
}

void WarpKnowledge::release(Mask lanes, Knowledge& to) {
  for (size_t i = 0; i < groups_.size(); ++i) {
    if (members_[i] & lanes) to.join(groups_[i]);
  }
  for_each_lane(lanes, [&](int lane) {
    const OwnPast& own = own_[lane];
    to.seen.advance(own.accesses + lane, time_);
    to.seen.advance(own.copies + lane, own.copies_finished);
    to.waits.advance(own.accesses + lane, last_wait_[lane]);
    to.fenced.advance(own.accesses + lane, own.accesses_fenced);
    to.fenced.advance(own.copies + lane, own.copies_fenced);
  });
  ++time_;
}

void WarpKnowledge::synchronise(Mask lanes) {
  Knowledge all;
  release(lanes, all);
  update(lanes, [&](Knowledge& group) { group = all; });
  merge_equal_groups(lanes);
}

void WarpKnowledge::fence_async_proxy(Mask lanes) {
  update(lanes, [](Knowledge& group) { group.fenced.join(group.seen); });
  for_each_lane(lanes, [&](int lane) {
    own_[lane].accesses_fenced = time_;
    own_[lane].copies_fenced = own_[lane].copies_finished;
  });
  ++time_;
}

void WarpKnowledge::show_waits(Mask lanes, VectorClock& to) const {
  for (size_t i = 0; i < groups_.size(); ++i) {
    if (members_[i] & lanes) to.join(groups_[i].waits);
  }
  for_each_lane(lanes, [&](int lane) { to.advance(own_[0].accesses + lane, last_wait_[lane]); });
}

void WarpKnowledge::share_waits(Mask lanes) {
  update(lanes, [&](Knowledge& group) { show_waits(lanes, group.waits); });
  waits_are_news_ = lanes != kAllLanes;
}

void WarpKnowledge::learn_waits(const VectorClock& waits) {
  for (Knowledge& group : groups_) group.waits.join(waits);
}

}  // namespace jaxconv::simulator
