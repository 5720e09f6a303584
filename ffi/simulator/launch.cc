// Clusters run one after another, in a seeded order. Within one, the seed picks the next warp to
// run and the next copy to land.
#include <numeric>

#include "simulator/machine.h"

namespace jaxconv::simulator {
namespace {

// Unless nothing else can happen, a copy lands in one turn of this many.
constexpr int kTurnsPerDelivery = 16;

Dim3 unflatten(uint64_t index, Dim3 extent) {
  return {uint32_t(index % extent[0]), uint32_t(index / extent[0] % extent[1]),
          uint32_t(index / extent[0] / extent[1])};
}

int warps_of(const Launch& launch) { return (launch.threads() + kLanes - 1) / kLanes; }

BlockStorage make_storage(const Launch& launch) {
  const Program& program = launch.program;
  BlockStorage storage;
  Row poison;
  poison.fill(kPoison * 0x01010101u);
  storage.registers.assign(size_t(warps_of(launch)) * program.rows, poison);
  for (size_t first = 0; first < storage.registers.size(); first += program.rows) {
    for (const auto& [target, value] : program.constants) {
      storage.registers[first + target.row].fill(value);
      storage.registers[first + target.row + 1].fill(value >> 32);
    }
  }
  storage.shared.resize(kSharedStart + program.static_shared_bytes + launch.dynamic_shared_bytes);
  return storage;
}

}  // namespace

void Counters::add(const Counters& other) {
  for (const auto& [kernel, count] : other.launches) launches[kernel] += count;
  for (const auto& [place, count] : other.bank_conflicts) bank_conflicts[place] += count;
  for (const auto& [place, count] : other.executed) executed[place] += count;
  matrix_flops += other.matrix_flops;
  tma_bytes += other.tma_bytes;
  tma_stored_bytes += other.tma_stored_bytes;
  cp_async_bytes += other.cp_async_bytes;
  plain_load_bytes += other.plain_load_bytes;
  fill_bytes += other.fill_bytes;
}

void Launch::refuse_unconfirmed(std::string_view use) const {
  if (!settings.unconfirmed) fail("no GPU has confirmed what happens with ", use);
}

void Launch::run() {
  ++counters.launches[program.name];
  for (const auto& table : program.tables) {
    buffers.push_back({"a table", uint64_t(table.data()), table.size() * sizeof(Row), false});
  }
  std::vector<BlockStorage> storage;
  for (int rank = 0; rank < cluster_blocks(); ++rank) storage.push_back(make_storage(*this));

  const Dim3 clusters{grid[0] / cluster[0], grid[1] / cluster[1], grid[2] / cluster[2]};
  const uint64_t total = uint64_t(clusters[0]) * clusters[1] * clusters[2];
  const uint64_t wanted = (settings.last_blocks + cluster_blocks() - 1) / cluster_blocks();
  const uint64_t count = wanted ? std::min(wanted, total) : total;

  // A step that is coprime to the count visits each cluster once.
  std::seed_seq seed{settings.seed, settings.seed >> 32};
  std::minstd_rand random(seed);
  uint64_t position = random() % count, step = random();
  while (std::gcd(step, count) != 1) ++step;
  for (uint64_t i = 0; i < count; ++i, position = (position + step) % count) {
    Cluster(*this, unflatten(total - count + position, clusters), storage, random).run();
  }
}

Block::Block(Cluster& cluster, int rank, Dim3 id, BlockStorage& storage)
    : cluster(cluster), rank(rank), id(id), storage(storage), live_warps(warps_of(cluster.launch)) {
  std::ranges::fill(storage.shared, kPoison);
  storage.history.reset(storage.shared.size());
  for (int index = 0; index < live_warps; ++index) {
    warps.emplace_back(*this, index, &storage.registers[index * cluster.launch.program.rows]);
  }
}

void Block::admit(const Event& event) {
  if (!live_warps) fail("the block of rank ", rank, " has exited, and its shared memory is gone");
  visitors[event.agent + std::countr_zero(event.lanes)] = event;
}

void Block::retire(Warp& warp) {
  for (const auto& [lane, queue] : warp.bulk_stores) {
    if (queue.stores.empty()) continue;
    fail("exit while ", queue.stores.front().event.describe(),
         " may still read shared memory; it needs cp.async.bulk.wait_group");
  }
  if (warp.wgmmas.finished < warp.wgmmas.issued) fail("exit while a wgmma is in flight");
  --live_warps;
  for (NamedBarrier& barrier : named_barriers) release_if_complete(barrier);
  cluster.release_if_complete();
  if (live_warps) return;

  Knowledge all;
  for (Warp& each : warps) each.knowledge.release(kAllLanes, all);
  for (const auto& [agent, event] : visitors) {
    if (event.known_to(all.seen)) continue;
    fail("the block exits while ", event.describe(), " can still reach its shared memory");
  }
}

Cluster::Cluster(Launch& launch, Dim3 id, std::span<BlockStorage> storage, std::minstd_rand& random)
    : launch(launch), id(id), random(random) {
  for (int rank = 0; rank < launch.cluster_blocks(); ++rank) {
    Dim3 block = unflatten(rank, launch.cluster);
    for (int axis = 0; axis < 3; ++axis) block[axis] += id[axis] * launch.cluster[axis];
    blocks.emplace_back(*this, rank, block, storage[rank]);
  }
}

Block& Cluster::peer(uint32_t rank) {
  if (rank >= blocks.size()) fail("a cluster of ", blocks.size(), " has no block of rank ", rank);
  return blocks[rank];
}

void Cluster::run() {
  std::vector<Warp*> live, ready;
  for (Block& block : blocks) {
    for (Warp& warp : block.warps) live.push_back(&warp);
  }
  while (!live.empty()) {
    ready.clear();
    for (Warp* warp : live) {
      if (warp->runnable()) ready.push_back(warp);
    }
    if (!deliveries.empty() && (ready.empty() || random() % kTurnsPerDelivery == 0)) {
      deliver_one();
    } else if (ready.empty()) {
      report_deadlock();
    } else {
      Warp* warp = ready[random() % ready.size()];
      warp->run();
      if (!warp->live) std::erase(live, warp);
    }
  }
}

void Cluster::deliver_one() {
  std::swap(deliveries[random() % deliveries.size()], deliveries.back());
  const Delivery& delivery = deliveries.back();
  try {
    delivery.land();
  } catch (const Fault& fault) {
    fail(fault.what(), "\n  in ", delivery.sender->locate(*delivery.instruction, delivery.lane));
  }
  deliveries.pop_back();
}

void Cluster::report_deadlock() const {
  std::string report = "deadlock: every thread waits";
  for (const Block& block : blocks) {
    const Instruction* last = nullptr;
    for (const Warp& warp : block.warps) {
      for (const Path& path : warp.parked) {
        if (path.asleep_at == last) continue;  // Neighbours at one place would only add noise.
        last = path.asleep_at;
        report += "\n  in " + warp.locate(*last, std::countr_zero(path.lanes)) + "\n    for ";
        if (warp.polled && path.watched == &warp.polled->phase) {
          report += warp.polled->describe();
        } else {
          report += path.lanes == warp.live ? warp.waiting_for : "the rest of its warp";
        }
      }
    }
  }
  fail(report);
}

}  // namespace jaxconv::simulator
