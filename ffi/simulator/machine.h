// The state of a running cluster: its blocks, their warps, and all that is in flight.
#pragma once

#include <bit>
#include <deque>
#include <random>

#include "simulator/fault.h"
#include "simulator/lanes.h"
#include "simulator/launch.h"

namespace jaxconv::simulator {

struct Block;
struct Cluster;

// A generic address holds its space in the top byte.
enum class Space : uint8_t { kGlobal, kShared, kLocal, kParam, kSharedCluster, kGeneric };
inline constexpr int kSpaceShift = 56;
constexpr uint64_t window(Space space) {
  return uint64_t(space == Space::kSharedCluster ? Space::kShared : space) << kSpaceShift;
}

// As on Hopper, a block's shared addresses begin at (rank << 24) + 1024.
inline constexpr int kRankShift = 24;
inline constexpr uint32_t kSharedStart = 1024;

inline constexpr int kWarpgroupWarps = 4;

struct SharedPlace {
  Block* block;
  uint32_t offset;

  uint8_t* data() const;
};

// Bytes that move when their instruction is waited for, and no sooner.
struct Transfer {
  uint8_t* to;
  const uint8_t* from;
  uint32_t bytes;
};

// cp.async: each lane has groups of its own.
struct AsyncCopies {
  struct Batch {
    Mask pending;
    uint32_t time;
    int bytes;  // What a transfer leaves of them is filled with zeros.
    std::array<uint32_t, kLanes> group;
    std::array<Transfer, kLanes> transfers;
  };
  std::array<uint32_t, kLanes> committed{};
  std::deque<Batch> batches;
};

// The TMA stores of one thread.
struct BulkStores {
  struct Store {
    Event event;  // Its time is the number of its group.
    std::vector<Transfer> transfers;
  };
  Agent agent = 0;
  uint32_t committed = 0;
  std::deque<Store> stores;
};

// One warp's view of its wgmmas, which are numbered from 1.
struct WgmmaQueue {
  struct RegisterUse {
    uint32_t result_of = 0, operand_of = 0;
    uint32_t fence_needed = 0;  // The number of the first fence after its last write.
  };
  uint32_t issued = 0, finished = 0, fences = 0;
  std::deque<uint32_t> groups;  // The last wgmma of each.
  std::vector<RegisterUse> registers;
};

// Lanes of a warp that are at the same instruction.
struct Path {
  uint32_t next = 0;
  Mask lanes = 0;
  const uint32_t* watched = nullptr;  // It sleeps while this counter is `value`.
  uint32_t value = 0;
  const Instruction* asleep_at = nullptr;

  bool awake() const { return !watched || *watched != value; }
};

struct Warp {
  Warp(Block& block, int index, Row* rows);

  // Runs until every path sleeps, or one gives way.
  void run();
  bool runnable() const;
  std::string locate(const Instruction& instruction, int lane) const;

  uint64_t get(Register source, int lane) const {
    return rows[source.row][lane] | (source.wide ? uint64_t(rows[source.row + 1][lane]) << 32 : 0);
  }
  void set(Register target, int lane, uint64_t value) {
    rows[target.row][lane] = value;
    if (target.wide) rows[target.row + 1][lane] = value >> 32;
  }
  void write(uint32_t row, const Row& values, Mask lanes);
  Mask where(Register predicate) const;
  // For operands that all of `lanes` must agree on.
  uint64_t uniform(Register source, Mask lanes) const;

  void for_each(Mask lanes, auto&& body) {
    for_each_lane(lanes, [&](int each) { body(lane = each); });
  }

  void jump(Mask lanes, uint32_t target);
  void exit(Mask lanes);
  void sleep_on(const uint32_t& counter);
  void retry_after(const uint32_t& counter) { --path.next, sleep_on(counter); }
  // At random, so that the seed decides how warps interleave.
  void maybe_give_way();

  // Each checks bounds and alignment. `access` and `touch` also look for races.
  uint8_t* access(Space space, uint64_t address, int bytes, Event::Kind kind);
  uint8_t* global(uint64_t address, uint64_t bytes, bool write) const;
  SharedPlace shared(Space space, uint64_t address, uint32_t bytes, int alignment) const;
  uint8_t* touch(SharedPlace place, int bytes, const Event& event, const Witness& author);
  // For the shared memory that this instruction has touched, `bytes` for each lane.
  void count_bank_conflicts(int bytes);

  // Of the lane being served, of several lanes, and of an agent that this lane sets to work.
  Event event(Event::Kind kind) const { return event(kind, knowledge.access(1u << lane)); }
  Event event(Event::Kind kind, const Stamp& stamp) const {
    return {stamp, uint32_t(instruction->line), uint16_t(index * kLanes), rank, kind};
  }
  Event event(Event::Kind kind, Agent agent, uint32_t time) const;
  void release_to(Knowledge& barrier, Mask lanes);

  Launch& launch;
  Block& block;
  const int index;
  const uint8_t rank;  // Of its block.
  Row* const rows;
  std::vector<uint8_t> local;

  Mask live;
  Path path;
  std::vector<Path> parked;
  const Instruction* instruction = nullptr;
  int lane = 0;  // The one being served, for messages.
  uint32_t wakeups = 0;
  uint32_t idle_jumps = 0;  // Since it last stored or arrived anywhere.
  const char* waiting_for = "";

  const Agent inits;  // Its time is `initialised`, the count of mbarriers.
  uint32_t initialised = 0;
  WarpKnowledge knowledge;
  Knowledge before_fence;  // All that a relaxed arrival passes on.

  const Instruction* failed_poll = nullptr;
  const struct MBarrier* polled = nullptr;
  uint32_t cluster_arrivals = 0;
  int registers;  // For each thread, as setmaxnreg counts them.
  AsyncCopies copies;
  std::map<int, BulkStores> bulk_stores;  // By lane.
  WgmmaQueue wgmmas;

 private:
  bool choose_path();
  void run_path();
  bool lacks_members(Mask lanes) const;

  uint32_t stop_at_ = 0;  // Where another path waits to be joined; zero stops this one now.
  bool giving_way_ = false;
  uint32_t exits_ = 0;
  Mask touched_ = 0;
  std::array<uint32_t, kLanes> touched_offsets_;
};

struct MBarrier {
  uint32_t offset;
  Event init;
  Agent agent;  // Of the copies that land on it: phase p has time p + 1.
  int expected, pending;
  int64_t bytes = 0;  // Expected, less those that have landed.
  uint32_t phase = 0;
  Knowledge arrived, completed;
  std::vector<Event> waiters;  // Who has passed the last phase.

  void update(int arrivals, int64_t byte_change);
  std::string describe() const;
};

struct NamedBarrier {
  struct Waiter {
    Warp* warp;
    Register vote;  // Where bar.red puts its result.
    uint32_t (*reduce)(int yes, int all);
  };
  int arrived_warps = 0;
  int expected_warps = 0;  // Zero for all that have not exited.
  int yes = 0, votes = 0;
  Knowledge knowledge;
  std::vector<Waiter> waiters;
};

struct Warpgroup {
  Agent agent = 0;
  int arrived = 0;
  const Instruction* instruction = nullptr;
};

// Blocks of the same rank use this in turn, which saves allocating it anew.
struct BlockStorage {
  std::vector<Row> registers;
  std::vector<uint8_t> shared;
  AccessHistory history;
};

struct Block {
  Block(Cluster& cluster, int rank, Dim3 id, BlockStorage& storage);

  SharedPlace place(uint32_t offset, uint32_t bytes, int alignment);
  MBarrier& mbarrier(uint32_t offset, Warp& user);
  // For an access that can outlast the block's own threads: it must be known to them at exit.
  void admit(const Event& event);
  void release_if_complete(NamedBarrier& barrier);
  void retire(Warp& warp);

  Cluster& cluster;
  const int rank;
  const Dim3 id;
  BlockStorage& storage;
  std::deque<Warp> warps;
  int live_warps;

  std::map<uint32_t, MBarrier> mbarriers;
  std::array<NamedBarrier, 16> named_barriers;
  std::array<Warpgroup, 8> warpgroups;
  int free_registers = 0;  // For each thread of one warp.
  uint32_t register_releases = 0;
  std::map<Agent, Event> visitors;
};

// How TMA lays a box out in shared memory.
struct TileLayout {
  int row_bytes;
  int swizzle = 0;

  // Where byte `at` of the box lies, in a tile that begins at `start`.
  uint32_t locate(uint32_t start, uint32_t at) const;
};

// A TMA load on its way to one block.
struct Delivery {
  const Warp* sender;
  const Instruction* instruction;
  int lane;
  MBarrier* barrier;
  uint32_t phase;
  SharedPlace place;
  TileLayout layout;
  std::shared_ptr<const std::vector<uint8_t>> data;

  void land() const;
};

struct Cluster {
  Cluster(Launch& launch, Dim3 id, std::span<BlockStorage> storage, std::minstd_rand& random);

  void run();
  Block& peer(uint32_t rank);
  void release_if_complete();

  Launch& launch;
  const Dim3 id;
  std::minstd_rand& random;
  Agents agents;
  std::deque<Block> blocks;
  std::vector<Delivery> deliveries;

  // barrier.cluster
  uint32_t phase = 0;
  Knowledge arrived, completed;

 private:
  void deliver_one();
  [[noreturn]] void report_deadlock() const;
};

inline uint8_t* SharedPlace::data() const { return block->storage.shared.data() + offset; }

inline void check_alignment(uint64_t address, int alignment) {
  if (address & (alignment - 1)) {
    fail("misaligned address ", Hex{address}, ": it must be a multiple of ", alignment);
  }
}

// Where a swizzle of `span` bytes (or zero) puts a shared address. TMA and wgmma both apply it
// to the address itself, not to the offset in a tile.
constexpr uint32_t swizzled(uint32_t address, int span) {
  return span ? address ^ ((address >> 7) & (span / kChunkBytes - 1)) << 4 : address;
}

// Faults if an ordinary instruction uses registers that belong to a running wgmma.
void track_wgmma_registers(Warp& warp, const Instruction& instruction);

}  // namespace jaxconv::simulator
