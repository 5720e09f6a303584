// Named barriers, cluster barriers, mbarriers and fences: all that orders threads.
#include <utility>

#include "simulator/decoder.h"

namespace jaxconv::simulator {
namespace {

constexpr int kMaxBarrierCount = (1 << 20) - 1;
constexpr int kBarrierBytes = 8;

using Reduction = uint32_t (*)(int yes, int all);
constexpr Reduction kReductions[] = {[](int yes, int) -> uint32_t { return yes; },
                                     [](int yes, int all) -> uint32_t { return yes == all; },
                                     [](int yes, int) -> uint32_t { return yes > 0; }};

void named_barrier(Decoder& d) {
  enum { kSync, kArrive, kReduce };
  d.ignore({"cta", "aligned"});
  const int mode = d.need_one({"sync", "arrive", "red"});
  const bool reduces = mode == kReduce;
  const Reduction reduce = reduces ? kReductions[d.need_one({"popc", "and", "or"})] : nullptr;
  const Register result = reduces ? (d.type(), d.out(0)) : Register{};
  const Register vote = reduces ? d.in(d.operands() - 1) : d.constant(0);
  const Register id = d.in(reduces);
  const Register count = d.operands() > 1 + 2 * reduces ? d.in(1 + reduces) : d.constant(0);
  d.converge();
  d.emit([=](Warp& warp, Mask lanes) {
    const uint32_t number = warp.uniform(id, lanes), threads = warp.uniform(count, lanes);
    if (number >= warp.block.named_barriers.size()) fail("there is no barrier ", number);
    if (threads % kLanes) fail("a barrier counts whole warps, not ", threads, " threads");
    NamedBarrier& barrier = warp.block.named_barriers[number];
    if (barrier.arrived_warps++ && barrier.expected_warps != int(threads / kLanes)) {
      fail("other warps gave barrier ", number, " a count of ", barrier.expected_warps * kLanes);
    }
    barrier.expected_warps = threads / kLanes;
    barrier.yes += std::popcount(warp.where(vote) & lanes);
    barrier.votes += std::popcount(lanes);
    warp.release_to(barrier.knowledge, lanes);
    if (mode != kArrive) {
      barrier.waiters.push_back({&warp, result, reduce});
      warp.waiting_for = "the other warps of a named barrier";
      warp.sleep_on(warp.wakeups);
    }
    warp.block.release_if_complete(barrier);
    warp.maybe_give_way();
  });
}

void cluster_barrier(Decoder& d) {
  d.need_architecture(90);
  d.ignore({"aligned", "acquire", "release"});
  d.converge();
  if (d.need_one({"wait", "arrive"})) {
    return d.emit([relaxed = d.take("relaxed")](Warp& warp, Mask lanes) {
      Cluster& cluster = warp.block.cluster;
      if (warp.cluster_arrivals++ > cluster.phase) fail("a second arrival before the wait");
      relaxed ? cluster.arrived.join(warp.before_fence) : warp.release_to(cluster.arrived, lanes);
      cluster.release_if_complete();
      warp.maybe_give_way();
    });
  }
  d.emit([](Warp& warp, Mask lanes) {
    Cluster& cluster = warp.block.cluster;
    if (!warp.cluster_arrivals) fail("a wait without an arrival");
    if (warp.cluster_arrivals <= cluster.phase)
      return warp.knowledge.acquire(lanes, cluster.completed);
    warp.waiting_for = "the other warps of the cluster";
    warp.retry_after(cluster.phase);
  });
}

void barrier(Decoder& d) {
  if (d.take("cluster")) return cluster_barrier(d);
  if (!d.take("warp")) return named_barrier(d);
  d.take("sync");
  const Register members = d.in(0);
  d.converge(members);
  d.emit([=](Warp& warp, Mask lanes) {
    for (Mask together; lanes; lanes &= ~together) {
      warp.lane = std::countr_zero(lanes);
      together = lanes & warp.get(members, warp.lane);
      if (!(together >> warp.lane & 1)) fail("the lane is not in its own mask");
      warp.knowledge.synchronise(together);
    }
  });
}

void fence(Decoder& d) {
  if (d.take("proxy")) {
    d.need_architecture(90);
    d.need_one({"async"});
    if (d.space() == Space::kGlobal) return d.emit_nothing();
    return d.emit([](Warp& warp, Mask lanes) { warp.knowledge.fence_async_proxy(lanes); });
  }
  d.ignore({"sc", "acq_rel", "release", "cta", "cluster", "gpu", "gl", "sys"});
  if (d.take("mbarrier_init")) {
    d.need_architecture(90);
    return d.emit_per_lane([](Warp& warp, int lane) {
      warp.before_fence.seen.advance(warp.inits, warp.knowledge.seen_by(lane)[warp.inits]);
    });
  }
  d.emit([](Warp& warp, Mask lanes) { warp.release_to(warp.before_fence, lanes); });
}

// The mbarrier that an instruction names.
struct BarrierOperand {
  BarrierOperand(Decoder& d, int index) : space(d.space()), address(d.address(index)) {}

  SharedPlace place(Warp& warp, int lane) const {
    return warp.shared(space, address.at(warp, lane), kBarrierBytes, kBarrierBytes);
  }

  MBarrier& find(Warp& warp, int lane) const {
    const SharedPlace at = place(warp, lane);
    if (at.block != &warp.block) at.block->admit(warp.event(Event::kBarrierUse));
    return at.block->mbarrier(at.offset, warp);
  }

  Space space;
  Address address;
};

void initialise(Decoder& d) {
  d.emit_per_lane([operand = BarrierOperand(d, 0), count = d.in(1)](Warp& warp, int lane) {
    const SharedPlace place = operand.place(warp, lane);
    const int expected = warp.get(count, lane);
    if (expected < 1 || expected > kMaxBarrierCount) fail("an arrival count of ", expected);
    const Event init = warp.event(Event::kBarrierInit, warp.inits, ++warp.initialised);
    warp.knowledge.learn(1u << lane, warp.inits, init.time);
    place.block->storage.history.record(place.offset, kBarrierBytes, init, warp.knowledge.of(lane));
    place.block->mbarriers[place.offset] = {place.offset, init, 0, expected, expected};
  });
}

void invalidate(Decoder& d) {
  d.emit_per_lane([operand = BarrierOperand(d, 0)](Warp& warp, int lane) {
    MBarrier& barrier = operand.find(warp, lane);
    warp.block.storage.history.forget(barrier.offset, kBarrierBytes);
    barrier.expected = 0;
  });
}

void arrive(Decoder& d) {
  const bool expects = d.take("expect_tx"), relaxed = d.take("relaxed");
  if (expects) d.need_architecture(90);
  const Register state = d.out(0), amount = d.operands() > 2 ? d.in(2) : d.constant(1);
  d.emit([=, operand = BarrierOperand(d, 1)](Warp& warp, Mask lanes) {
    warp.for_each(lanes, [&](int lane) {
      MBarrier& barrier = operand.find(warp, lane);
      const uint32_t value = warp.get(amount, lane);
      warp.set(state, lane, barrier.phase);
      warp.knowledge.show_waits(1u << lane, barrier.arrived.waits);
      relaxed ? barrier.arrived.join(warp.before_fence)
              : warp.release_to(barrier.arrived, 1u << lane);
      expects ? barrier.update(1, value) : barrier.update(value, 0);
    });
    warp.maybe_give_way();
  });
}

void expect_bytes(Decoder& d) {
  d.need_architecture(90);
  d.take("relaxed");
  d.emit_per_lane([operand = BarrierOperand(d, 0), bytes = d.in(1)](Warp& warp, int lane) {
    operand.find(warp, lane).update(0, uint32_t(warp.get(bytes, lane)));
  });
}

void pass(Warp& warp, MBarrier& barrier, Mask lanes) {
  warp.knowledge.acquire(lanes, barrier.completed);
  const Event wait = warp.event(Event::kBarrierUse, warp.knowledge.pass_wait(lanes));
  for (Event& earlier : barrier.waiters) {
    if (earlier.agent == wait.agent) earlier.lanes &= ~lanes;
  }
  std::erase_if(barrier.waiters, [](const Event& earlier) { return !earlier.lanes; });
  barrier.waiters.push_back(wait);
}

// The first failure returns false, as a time-out would. A loop that comes back for more sleeps.
void poll(Decoder& d) {
  d.take("parity");  // The state that an arrival returns is its phase, so its parity serves too.
  const Register result = d.out(0), parity = d.in(2);
  d.emit([=, operand = BarrierOperand(d, 1)](Warp& warp, Mask lanes) {
    MBarrier *barrier = nullptr, *closed = nullptr;
    Mask passing = 0, passed = 0;
    auto pass_together = [&] {
      if (passing) pass(warp, *barrier, passing);
      passed |= std::exchange(passing, 0);
    };
    uint64_t address = 0;
    Row open;
    warp.for_each(lanes, [&](int lane) {
      if (!barrier || address != operand.address.at(warp, lane)) {
        pass_together();
        address = operand.address.at(warp, lane);
        if (operand.place(warp, lane).block != &warp.block) fail("a wait on a remote mbarrier");
        barrier = &operand.find(warp, lane);
      }
      open[lane] = (barrier->phase ^ warp.get(parity, lane)) & 1;
      if (!open[lane]) closed = barrier;
      passing |= open[lane] << lane;
    });
    pass_together();
    if (!passed && warp.failed_poll == warp.instruction && warp.polled == closed) {
      return warp.retry_after(closed->phase);
    }
    warp.failed_poll = closed ? warp.instruction : nullptr;
    if (closed) warp.polled = closed;
    warp.write(result.row, open, lanes);
    warp.maybe_give_way();
  });
}

void mbarrier(Decoder& d) {
  d.ignore({"b64", "release", "acquire", "cta", "cluster"});
  constexpr void (*kDecoders[])(Decoder&) = {initialise,   invalidate, arrive,
                                             expect_bytes, poll,       poll};
  kDecoders[d.need_one({"init", "inval", "arrive", "expect_tx", "try_wait", "test_wait"})](d);
}

constexpr Decoder::Entry kInstructions[] = {{"bar", barrier},
                                            {"barrier", barrier},
                                            {"mbarrier", mbarrier},
                                            {"fence", fence},
                                            {"membar", fence}};

}  // namespace

bool decode_barrier(Decoder& d) { return d.dispatch(kInstructions); }

void Block::release_if_complete(NamedBarrier& barrier) {
  const int expected = barrier.expected_warps ? barrier.expected_warps : live_warps;
  if (!barrier.arrived_warps || barrier.arrived_warps < expected) return;
  for (const auto& [warp, result, reduce] : barrier.waiters) {
    warp->knowledge.acquire(kAllLanes, barrier.knowledge);
    if (reduce) warp->rows[result.row].fill(reduce(barrier.yes, barrier.votes));
    ++warp->wakeups;
  }
  barrier = {};
}

void Cluster::release_if_complete() {
  for (const Block& block : blocks) {
    for (const Warp& warp : block.warps) {
      if (warp.live && warp.cluster_arrivals <= phase) return;
    }
  }
  completed = arrived;
  ++phase;
}

MBarrier& Block::mbarrier(uint32_t offset, Warp& user) {
  const auto found = mbarriers.find(offset);
  if (found == mbarriers.end() || !found->second.expected) {
    fail("the block of rank ", rank, " has not initialised an mbarrier at ", Hex{offset});
  }
  if (!found->second.init.known_to(user.knowledge.seen_by(user.lane))) {
    fail("the mbarrier may not be initialised yet: no barrier, or no fence.mbarrier_init, follows ",
         found->second.init.describe());
  }
  return found->second;
}

void MBarrier::update(int arrivals, int64_t byte_change) {
  if (arrivals < 0 || arrivals > pending) fail("too many arrivals on ", describe());
  pending -= arrivals;
  bytes += byte_change;
  if (std::abs(bytes) > kMaxBarrierCount) fail("the transaction count overflows on ", describe());
  if (pending || bytes) return;

  // Two phases on, the parity is back where it was.
  for (const Event& waiter : waiters) {
    const Mask slow = waiter.unknown_to(arrived.waits);
    if (!slow) continue;
    fail("a slow thread can miss a phase of the mbarrier at ", Hex{offset}, ": this phase can end ",
         "before ", waiter.describe(slow),
         " has seen the last one. Every warp that waits must arrive, after all its lanes have "
         "waited");
  }
  waiters.clear();
  pending = expected;
  ++phase;
  if (agent) arrived.seen.advance(agent, phase);
  completed = arrived;
}

std::string MBarrier::describe() const {
  return join({"the mbarrier at ", Hex{offset}, " in phase ", phase, ", with ", pending, " of ",
               expected, " arrivals pending and a transaction count of ", bytes});
}

}  // namespace jaxconv::simulator
