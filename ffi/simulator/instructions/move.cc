// Moves between registers, loads and stores, and conversions between address spaces.
#include <cstring>

#include "simulator/instructions/elementwise.h"

namespace jaxconv::simulator {
namespace {

void move(Decoder& d) {
  const Type type = d.type();
  const std::vector<Register> targets = d.outs(0), sources = d.ins(1);
  if (targets.size() == 1 && sources.size() == 1) {
    d.instruction().is_move = true;
    return d.emit([to = targets[0], from = sources[0]](Warp& warp, Mask lanes) {
      warp.write(to.row, warp.rows[from.row], lanes);
      if (to.wide) warp.write(to.row + 1, warp.rows[from.row + 1], lanes);
    });
  }
  // Packs a list into one register, or unpacks it.
  const Type source{Type::kBits, type.bits / int(sources.size())};
  const int target_bits = type.bits / targets.size();
  d.emit_per_lane([=](Warp& warp, int lane) {
    uint64_t whole = 0;
    for (size_t i = 0; i < sources.size(); ++i) {
      whole |= source.extend(warp.get(sources[i], lane)) << i * source.bits;
    }
    for (size_t i = 0; i < targets.size(); ++i)
      warp.set(targets[i], lane, whole >> i * target_bits);
  });
}

void select(Decoder& d) {
  auto choose = []<class T>(T a, T b, uint32_t p) { return b ^ ((a ^ b) & -T(p & 1)); };
  if (d.type().bits == 64) return emit_map<uint64_t, uint64_t, uint64_t, uint32_t>(d, choose);
  emit_map<uint32_t, uint32_t, uint32_t, uint32_t>(d, choose);
}

// None of these changes a result where one cluster runs at a time.
void ignore_hints(Decoder& d) {
  d.ignore({"weak", "volatile", "relaxed", "acquire", "release", "cta", "cluster", "gpu", "sys"});
  d.ignore({"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "v2", "v4"});
  d.ignore({"L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  d.ignore({"L2::64B", "L2::128B", "L2::256B", "L2::cache_hint"});
}

uint64_t read_bytes(const uint8_t* from, int bytes) {
  auto as = [&]<class T>(T value) { return std::memcpy(&value, from, sizeof value), value; };
  return bytes == 4 ? as(0u) : bytes == 2 ? as(uint16_t{}) : bytes == 8 ? as(0ull) : *from;
}

void load(Decoder& d) {
  ignore_hints(d);
  const Space space = d.space();
  const Type type = d.type();
  const std::vector<Register> targets = d.outs(0);
  const Address address = d.address(1);
  const int bytes = type.bytes() * targets.size();
  d.emit([=](Warp& warp, Mask lanes) {
    const uint8_t* from = nullptr;
    uint64_t last = 0;
    warp.for_each(lanes, [&](int lane) {
      const uint64_t wanted = address.at(warp, lane);
      // Lanes mostly read the same parameter, and one check does for all.
      if (space != Space::kParam || !from || wanted != last) {
        from = warp.access(space, last = wanted, bytes, Event::kLoad);
      }
      for (size_t i = 0; i < targets.size(); ++i) {
        warp.set(targets[i], lane, type.extend(read_bytes(from + i * type.bytes(), type.bytes())));
      }
    });
    warp.count_bank_conflicts(bytes);
  });
}

void store(Decoder& d) {
  ignore_hints(d);
  Space space = d.space();
  if (space == Space::kParam) space = Space::kLocal;  // The arguments of a call.
  const int size = d.type().bytes();
  const Address address = d.address(0);
  const std::vector<Register> sources = d.ins(1);
  const int bytes = size * sources.size();
  d.emit([=](Warp& warp, Mask lanes) {
    warp.for_each(lanes, [&](int lane) {
      uint8_t* to = warp.access(space, address.at(warp, lane), bytes, Event::kStore);
      for (size_t i = 0; i < sources.size(); ++i) {
        const uint64_t value = warp.get(sources[i], lane);
        std::memcpy(to + i * size, &value, size);
      }
    });
    warp.count_bank_conflicts(bytes);
    warp.idle_jumps = 0;
  });
}

void convert_address(Decoder& d) {
  const bool from_generic = d.take("to");
  const uint64_t base = window(d.space());
  d.type();
  emit_map<uint64_t, uint64_t>(
      d, [step = from_generic ? -base : base](uint64_t address) { return address + step; });
}

void map_to_peer(Decoder& d) {
  d.need_architecture(90);
  d.space(), d.type();
  d.emit_per_lane([target = d.out(0), source = d.in(1), rank = d.in(2)](Warp& warp, int lane) {
    const uint64_t elsewhere = warp.get(source, lane) & ~(0xffull << kRankShift);
    warp.set(target, lane, elsewhere | (warp.get(rank, lane) & 0xff) << kRankShift);
  });
}

void prefetch(Decoder& d) {
  if (d.take("tensormap")) d.need_architecture(90);
  d.space();
  d.ignore({"L1", "L2", "L2::evict_last", "L2::evict_normal"});
  d.emit_nothing();
}

void create_policy(Decoder& d) {
  d.ignore({"fractional", "L2::evict_last", "L2::evict_normal", "L2::evict_first", "b64"});
  d.ignore({"L2::evict_unchanged"});
  emit_map<uint64_t>(d, [] { return 0; });
}

constexpr Decoder::Entry kInstructions[] = {
    {"mov", move},         {"selp", select},       {"ld", load},
    {"ldu", load},         {"st", store},          {"cvta", convert_address},
    {"mapa", map_to_peer}, {"prefetch", prefetch}, {"createpolicy", create_policy},
};

}  // namespace

bool decode_move(Decoder& d) { return d.dispatch(kInstructions); }

}  // namespace jaxconv::simulator
