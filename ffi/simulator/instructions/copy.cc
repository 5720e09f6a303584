// cp.async. The bytes arrive at the wait that covers them, and are poison until then.
#include <cstring>

#include "simulator/decoder.h"

namespace jaxconv::simulator {
namespace {

void issue(Decoder& d) {
  const bool bypasses_l1 = d.need_one({"ca", "cg"});
  const int hints = d.take("L2::cache_hint");
  d.ignore({"L2::64B", "L2::128B", "L2::256B"});
  if (d.space() != Space::kShared || d.space() != Space::kGlobal) d.unknown();
  const Address target = d.address(0), source = d.address(1);
  const int bytes = d.number(2);
  if (bytes != 16 && (bypasses_l1 || (bytes != 4 && bytes != 8))) fail("a size of ", bytes);
  // The optional operand is either the size of the source or a predicate that ignores it.
  const bool limited = d.operands() - hints > 3;
  const bool is_predicate = limited && d.is_predicate(3);
  const Register limit = limited ? d.in(3) : d.constant(bytes);

  d.emit([=](Warp& warp, Mask lanes) {
    AsyncCopies& copies = warp.copies;
    const Stamp started = warp.knowledge.start_copy(lanes);
    auto& batch = copies.batches.emplace_back(
        AsyncCopies::Batch{lanes, started.time, bytes, copies.committed});
    warp.for_each(lanes, [&](int lane) {
      Transfer& transfer = batch.transfers[lane];
      transfer.bytes = warp.get(limit, lane);
      if (is_predicate) transfer.bytes = transfer.bytes & 1 ? 0 : bytes;
      if (transfer.bytes > uint32_t(bytes)) fail("a source size of ", transfer.bytes);
      if (transfer.bytes) {
        check_alignment(source.at(warp, lane), bytes);
        transfer.from = warp.global(source.at(warp, lane), transfer.bytes, false);
      }
      const SharedPlace place = warp.shared(Space::kShared, target.at(warp, lane), bytes, bytes);
      const Event event = warp.event(Event::kAsyncCopy, {started.time, 1u << lane, started.agent});
      transfer.to = warp.touch(place, bytes, event, warp.knowledge.of(lane));
      std::memset(transfer.to, kPoison, bytes);
      warp.launch.counters.cp_async_bytes += transfer.bytes;
    });
    warp.count_bank_conflicts(bytes);
  });
}

void commit(Decoder& d) {
  d.emit_per_lane([](Warp& warp, int lane) { ++warp.copies.committed[lane]; });
}

void wait(Decoder& d, uint32_t groups_left) {
  d.emit([=](Warp& warp, Mask lanes) {
    AsyncCopies& copies = warp.copies;
    for (auto& batch : copies.batches) {
      warp.for_each(lanes & batch.pending, [&](int lane) {
        if (batch.group[lane] + groups_left >= copies.committed[lane]) return;
        const Transfer& transfer = batch.transfers[lane];
        std::memset(transfer.to, 0, batch.bytes);
        if (transfer.bytes) std::memcpy(transfer.to, transfer.from, transfer.bytes);
        batch.pending &= ~(1u << lane);
        warp.knowledge.finish_copies(lane, batch.time);
      });
    }
    while (!copies.batches.empty() && !copies.batches[0].pending) copies.batches.pop_front();
  });
}

}  // namespace

bool decode_copy(Decoder& d) {
  if (d.name() != "cp") return false;
  d.need_one({"async"});
  if (d.take("bulk")) {
    decode_bulk_copy(d);
  } else if (d.take("commit_group")) {
    commit(d);
  } else if (d.take("wait_group")) {
    wait(d, d.number(0));
  } else if (d.take("wait_all")) {
    commit(d), wait(d, 0);
  } else {
    issue(d);
  }
  return true;
}

}  // namespace jaxconv::simulator
