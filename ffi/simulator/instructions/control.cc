// Branches, and instructions that exchange values between the lanes of a warp.
#include "simulator/decoder.h"

namespace jaxconv::simulator {
namespace {

void branch(Decoder& d) {
  d.take("uni");
  d.emit([targets = d.targets(0)](Warp& warp, Mask lanes) { warp.jump(lanes, targets->front()); });
}

void branch_indexed(Decoder& d) {
  d.ignore({"idx", "uni"});
  d.emit_per_lane([index = d.in(0), targets = d.targets(1)](Warp& warp, int lane) {
    const uint32_t chosen = warp.get(index, lane);
    if (chosen >= targets->size()) fail("there is no branch target ", chosen);
    warp.jump(1u << lane, (*targets)[chosen]);
  });
}

void leave(Decoder& d) {
  d.take("uni");
  d.emit([](Warp& warp, Mask lanes) { warp.exit(lanes); });
}

void trap(Decoder& d) {
  d.emit([](Warp&, Mask) { fail("the kernel trapped"); });
}

void call(Decoder& d) {
  d.take("uni");
  if (d.operand(0).name != "__assertfail") fail("device functions must be inlined");
  d.emit([](Warp&, Mask) { fail("an assertion failed"); });
}

void shuffle(Decoder& d) {
  enum { kUp, kDown, kButterfly, kIndex };
  const int mode = d.need_one({"up", "down", "bfly", "idx"});
  d.ignore({"sync", "b32"});
  d.converge(d.in(4));
  d.emit(
      [=, targets = d.outs(0), value = d.in(1), b = d.in(2), c = d.in(3)](Warp& warp, Mask lanes) {
        const Row values = warp.rows[value.row];
        warp.for_each(lanes, [&](int lane) {
          const int step = warp.get(b, lane) & 31, bounds = warp.get(c, lane);
          const int segment = bounds >> 8 & 31, limit = (lane & segment) | (bounds & 31 & ~segment);
          const int wanted[] = {lane - step, lane + step, lane ^ step,
                                (lane & segment) | (step & ~segment)};
          const bool valid = mode == kUp ? wanted[mode] >= limit : wanted[mode] <= limit;
          const int source = valid ? wanted[mode] : lane;
          warp.set(targets[0], lane, lanes >> source & 1 ? values[source] : kPoison * 0x01010101u);
          if (targets.size() > 1) warp.set(targets[1], lane, valid);
        });
      });
}

void vote(Decoder& d) {
  const int mode = d.need_one({"all", "any", "uni", "ballot"});
  d.take("sync"), d.type();
  const Register target = d.out(0), predicate = d.in(1), members = d.in(2);
  d.converge(members);
  d.emit([=](Warp& warp, Mask lanes) {
    const Mask all_yes = warp.where(predicate);
    warp.for_each(lanes, [&](int lane) {
      const Mask voters = lanes & warp.get(members, lane), yes = all_yes & voters;
      const Mask results[] = {yes == voters, yes != 0, yes == voters || !yes, yes};
      warp.set(target, lane, results[mode]);
    });
  });
}

void reduce(Decoder& d) {
  const int operation = d.need_one({"add", "min", "max", "and", "or", "xor"});
  d.take("sync");
  const Type type = d.type();
  const Register target = d.out(0), value = d.in(1), members = d.in(2);
  d.converge(members);
  d.emit([=](Warp& warp, Mask lanes) {
    const Row values = warp.rows[value.row];
    warp.for_each(lanes, [&](int lane) {
      int64_t a = type.extend(values[lane]);
      for (Mask rest = lanes & warp.get(members, lane) & ~(1u << lane); rest; rest &= rest - 1) {
        const int64_t b = type.extend(values[std::countr_zero(rest)]);
        a = std::array{a + b, std::min(a, b), std::max(a, b), a & b, a | b, a ^ b}[operation];
      }
      warp.set(target, lane, a);
    });
  });
}

void elect(Decoder& d) {
  d.need_architecture(90);
  d.take("sync");
  const std::vector<Register> targets = d.outs(0);
  if (targets.size() != 2) d.unknown();
  d.converge(d.in(1));
  d.emit([=](Warp& warp, Mask lanes) {
    const int leader = std::countr_zero(lanes);
    warp.for_each(lanes, [&](int lane) {
      warp.set(targets[0], lane, leader);
      warp.set(targets[1], lane, lane == leader);
    });
  });
}

void active_mask(Decoder& d) {
  d.type();
  d.emit([target = d.out(0)](Warp& warp, Mask lanes) {
    warp.for_each(lanes, [&](int lane) { warp.set(target, lane, lanes); });
  });
}

void nap(Decoder& d) {
  d.type();
  d.emit([](Warp& warp, Mask) { warp.maybe_give_way(); });
}

void depend_on_previous_kernel(Decoder& d) {
  d.need_architecture(90);
  if (!d.need_one({"launch_dependents", "wait"})) return d.emit_nothing();
  d.emit([](Warp& warp, Mask lanes) { warp.knowledge.learn(lanes, kPreviousKernel, 1); });
}

void set_register_count(Decoder& d) {
  d.need_architecture(90);
  const bool more = d.need_one({"dec", "inc"});
  d.ignore({"sync", "aligned", "u32"});
  const int count = d.number(0);
  if (count < 24 || count > 256 || count % 8) fail("the count must be 24 to 256, in steps of 8");
  d.converge();
  d.emit([=](Warp& warp, Mask) {
    if (!warp.registers) fail("ptxas ignores setmaxnreg without .maxntid and .minnctapersm");
    const int change = count - warp.registers;
    if (more ? change < 0 : change > 0) fail("the warp has ", warp.registers, " registers");
    Block& block = warp.block;
    if (change > block.free_registers) {
      warp.waiting_for = "registers that no warp gives up: the register budget cannot be met";
      return warp.retry_after(block.register_releases);
    }
    block.free_registers -= change;
    block.register_releases += !more;
    warp.registers = count;
  });
}

constexpr Decoder::Entry kInstructions[] = {
    {"bra", branch},
    {"brx", branch_indexed},
    {"ret", leave},
    {"exit", leave},
    {"trap", trap},
    {"brkpt", trap},
    {"call", call},
    {"shfl", shuffle},
    {"vote", vote},
    {"redux", reduce},
    {"elect", elect},
    {"activemask", active_mask},
    {"nanosleep", nap},
    {"griddepcontrol", depend_on_previous_kernel},
    {"setmaxnreg", set_register_count},
};

}  // namespace

bool decode_control(Decoder& d) { return d.dispatch(kInstructions); }

}  // namespace jaxconv::simulator
