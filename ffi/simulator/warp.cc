// Lanes that branch apart become separate paths. The path that is furthest behind runs first, and
// paths join where they meet. An instruction that needs several lanes waits for them.
#include "simulator/machine.h"

namespace jaxconv::simulator {
namespace {

constexpr uint32_t kMaxIdleJumps = 1 << 24;
constexpr int kMaxQuotedCharacters = 160;

// With this table, loops over masks vectorise.
constexpr Row kLaneBits = [] {
  Row bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = 1u << lane;
  return bits;
}();

std::string quote(std::string_view text) {
  std::string line;
  for (char c : text) {
    if (c > ' ' || !line.ends_with(' ')) line += std::max(c, ' ');
  }
  return line.size() > kMaxQuotedCharacters ? line.substr(0, kMaxQuotedCharacters) + "..." : line;
}

}  // namespace

Warp::Warp(Block& block, int index, Row* rows)
    : launch(block.cluster.launch),
      block(block),
      index(index),
      rank(block.rank),
      rows(rows),
      local(launch.program.local_bytes * kLanes, kPoison),
      live(kAllLanes >> std::max(0, (index + 1) * kLanes - launch.threads())),
      parked{{.lanes = live}},
      inits(block.cluster.agents.add()),
      knowledge(block.cluster.agents),
      registers(launch.program.launch_registers) {
  if (launch.program.uses_wgmma) wgmmas.registers.resize(launch.program.rows);
  for (const SpecialRegister& special : launch.program.specials) {
    for (int i = 0; i < kLanes; ++i) {
      set(special.target, i, special.source(*this, i, special.argument));
    }
  }
}

std::string Warp::locate(const Instruction& instruction, int lane) const {
  return join({"kernel ", launch.program.name, ", block (", block.id[0], ", ", block.id[1], ", ",
               block.id[2], "), thread ", index * kLanes + lane, ", PTX line ", instruction.line,
               ": ", quote(instruction.text)});
}

void Warp::write(uint32_t row, const Row& values, Mask lanes) {
  Row& target = rows[row];
  if (lanes == kAllLanes) {
    target = values;
    return;
  }
  Row merged;
  for (int i = 0; i < kLanes; ++i) {
    const uint32_t keep = -uint32_t((lanes & kLaneBits[i]) == 0);
    merged[i] = (target[i] & keep) | (values[i] & ~keep);
  }
  target = merged;
}

Mask Warp::where(Register predicate) const {
  Mask lanes = 0;
  for (int i = 0; i < kLanes; ++i) lanes |= kLaneBits[i] & -(rows[predicate.row][i] & 1);
  return lanes;
}

uint64_t Warp::uniform(Register source, Mask lanes) const {
  const uint64_t value = get(source, std::countr_zero(lanes));
  for (int i = 0; i < kLanes; ++i) {
    if (lanes >> i & 1 && get(source, i) != value) {
      fail("lanes disagree on an operand: ", Hex{value}, " and ", Hex{get(source, i)});
    }
  }
  return value;
}

void Warp::jump(Mask lanes, uint32_t target) {
  if (++idle_jumps > kMaxIdleJumps) fail("an endless loop, which neither stores nor arrives");
  if (lanes == path.lanes) {
    path.next = target;
  } else {
    parked.push_back({target, lanes});
    path.lanes &= ~lanes;
  }
  if (!parked.empty()) stop_at_ = 0;
}

void Warp::exit(Mask lanes) {
  live &= ~lanes;
  path.lanes &= ~lanes;
  ++exits_;
  stop_at_ = 0;
  if (!live) block.retire(*this);
}

void Warp::sleep_on(const uint32_t& counter) {
  path.watched = &counter;
  path.value = counter;
  path.asleep_at = instruction;
  stop_at_ = 0;
}

void Warp::maybe_give_way() {
  if (block.cluster.random() % 2) giving_way_ = true, stop_at_ = 0;
}

Event Warp::event(Event::Kind kind, Agent agent, uint32_t time) const {
  Event started = event(kind, {time, 1, agent});
  started.thread += lane;
  return started;
}

void Warp::release_to(Knowledge& barrier, Mask lanes) {
  knowledge.release(lanes, barrier);
  idle_jumps = 0;
  failed_poll = nullptr;
}

bool Warp::runnable() const { return std::ranges::any_of(parked, &Path::awake); }

bool Warp::choose_path() {
  const Path* chosen = nullptr;
  for (const Path& other : parked) {
    if (other.awake() && (!chosen || other.next < chosen->next)) chosen = &other;
  }
  if (!chosen) return false;
  path = {chosen->next};
  stop_at_ = UINT32_MAX;
  std::erase_if(parked, [&](const Path& other) {
    if (other.next > path.next) stop_at_ = std::min(stop_at_, other.next);
    if (other.next == path.next) path.lanes |= other.lanes;
    return other.next == path.next;
  });
  return true;
}

bool Warp::lacks_members(Mask lanes) const {
  Mask members = 0;
  for (int i = 0; i < kLanes; ++i) members |= lanes >> i & 1 ? get(*instruction->members, i) : 0;
  if (members & path.lanes & ~lanes) fail("only some of the lanes that must run this do so");
  return members & live & ~lanes;
}

void Warp::run_path() {
  const Instruction* code = launch.program.code.data();
  while (path.next < stop_at_) {
    instruction = &code[path.next++];
    if (launch.settings.profile) [[unlikely]] {
      ++launch.counters.executed[{launch.program.name, index, instruction->line}];
    }
    Mask lanes = path.lanes;
    if (instruction->guard) {
      lanes &= where(*instruction->guard) ^ (instruction->guard_negated ? kAllLanes : 0);
      if (!lanes) continue;
    }
    lane = std::countr_zero(lanes);
    if (instruction->members && lanes != live && lacks_members(lanes)) return retry_after(exits_);
    if (instruction->members) knowledge.meet(lanes);
    if (instruction->near_wgmma) track_wgmma_registers(*this, *instruction);
    instruction->action->run(*this, lanes);
  }
}

void Warp::run() {
  try {
    for (giving_way_ = false; !giving_way_ && choose_path();) {
      run_path();
      if (path.lanes) parked.push_back(path);
    }
  } catch (const Fault& fault) {
    fail(fault.what(), "\n  in ", locate(*instruction, lane));
  }
}

}  // namespace jaxconv::simulator
