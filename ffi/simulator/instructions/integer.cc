// Integer arithmetic, logic and comparisons.
#include "simulator/instructions/elementwise.h"

namespace jaxconv::simulator {
namespace {

// Calls body(T{}). Sums, products and logic are the same for either sign, and for 16 bits as 32.
void with_width(Type type, auto body) { type.bits == 64 ? body(uint64_t{}) : body(uint32_t{}); }

void with_type(Decoder& d, Type type, auto body) {
  const bool is_signed = type.kind == Type::kSigned;
  if (type.bits == 16) return is_signed ? body(int16_t{}) : body(uint16_t{});
  if (type.bits == 32) return is_signed ? body(int32_t{}) : body(uint32_t{});
  if (type.bits == 64) return is_signed ? body(int64_t{}) : body(uint64_t{});
  d.unknown();
}

void binary(Decoder& d, auto function) {
  with_width(d.type(), [&]<class T>(T) { emit_map<T, T, T>(d, function); });
}

// function(type, operands), where the operands are extended to 64 bits.
void scalar(Decoder& d, uint64_t (*function)(Type, RawOperands)) {
  emit_scalar(d, d.out(0), [type = d.type(), function](RawOperands x) {
    return function(type, {type.extend(x[0]), type.extend(x[1]), x[2], x[3]});
  });
}

__int128 as_number(Type type, uint64_t extended) {
  return type.kind == Type::kSigned ? __int128(int64_t(extended)) : __int128(extended);
}

uint64_t low_bits(uint64_t count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

void multiply(Decoder& d) {
  enum { kLow, kHigh, kWide };
  const int part = d.need_one({"lo", "hi", "wide"});
  const Type type = d.type();
  const Register target = d.out(0), a = d.in(1), b = d.in(2);
  const Register c = d.name() == "mad" ? d.in(3) : d.constant(0);
  if (part == kLow) {
    return with_width(type, [&]<class T>(T) {
      emit_map_to<T, T, T, T>(d, target, [](T x, T y, T z) { return x * y + z; }, a, b, c);
    });
  }
  with_type(d, type, [&]<class T>(T) {
    using Product = std::conditional_t<sizeof(T) == 8, unsigned __int128, uint64_t>;
    const int shift = part == kHigh ? type.bits : 0;
    auto function = [=](T x, T y, uint64_t z) { return (Product(x) * Product(y) >> shift) + z; };
    emit_map_to<uint64_t, T, T, uint64_t>(d, target, function, a, b, c);
  });
}

// PTX leaves division by zero unspecified; the GPU gives all ones.
uint64_t divide(Type type, RawOperands x) {
  return x[1] ? uint64_t(as_number(type, x[0]) / as_number(type, x[1])) : ~0ull;
}

uint64_t remainder(Type type, RawOperands x) {
  return x[1] ? uint64_t(as_number(type, x[0]) % as_number(type, x[1])) : ~0ull;
}

void shift(Decoder& d, bool left) {
  const Type type = d.type();
  if (left) {
    return with_width(type, [&]<class T>(T) {
      emit_map<T, T, uint32_t>(d, [](T x, uint32_t n) { return n < 8 * sizeof(T) ? x << n : 0; });
    });
  }
  with_type(d, type, [&]<class T>(T) {
    static constexpr uint32_t kLast = 8 * sizeof(T) - 1;
    emit_map<T, T, uint32_t>(d, [](T x, uint32_t n) {
      return n <= kLast || std::is_signed_v<T> ? x >> std::min(n, kLast) : 0;
    });
  });
}

void funnel_shift(Decoder& d) {
  const bool left = d.need_one({"r", "l"}), clamp = d.need_one({"wrap", "clamp"});
  d.type();
  emit_map<uint32_t, uint32_t, uint32_t, uint32_t>(d, [=](uint32_t low, uint32_t high, uint32_t n) {
    const uint64_t both = uint64_t(high) << 32 | low;
    n = clamp ? std::min(n, 32u) : n % 32;
    return left ? both << n >> 32 : both >> n;
  });
}

uint64_t extract_field(Type type, RawOperands x) {
  const int start = x[1] & 255, length = std::min<int>(x[2] & 255, 64);
  const uint64_t field = as_number(type, x[0]) >> std::min(start, 64);
  return length ? Type{type.kind, length}.extend(field) : 0;
}

uint64_t insert_field(Type, RawOperands x) {
  const uint64_t start = x[2] & 255;
  if (start >= 64) return x[1];
  const uint64_t field = low_bits(x[3] & 255) << start;
  return (x[1] & ~field) | (x[0] << start & field);
}

uint64_t reverse_bits(Type type, RawOperands x) {
  uint64_t result = 0;
  for (int i = 0; i < type.bits; ++i) result = result << 1 | (x[0] >> i & 1);
  return result;
}

void find_top_bit(Decoder& d) {
  const bool as_shift = d.take("shiftamt");
  emit_scalar(d, d.out(0), [=, type = d.type()](RawOperands x) {
    const uint64_t value = type.extend(x[0]);
    const int top = int(std::bit_width(as_number(type, value) < 0 ? ~value : value)) - 1;
    return as_shift && top >= 0 ? type.bits - 1 - top : top;
  });
}

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t both = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const int8_t byte = both >> 8 * (selectors & 7);
    result |= uint32_t(uint8_t(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

void dot_product_of_bytes(Decoder& d) {
  if (d.type().kind != Type::kSigned || d.type().kind != Type::kSigned) d.unknown();
  emit_map<uint32_t, uint32_t, uint32_t, uint32_t>(d, [](uint32_t a, uint32_t b, uint32_t sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
    return sum;
  });
}

void logic_table(Decoder& d) {
  d.type();
  emit_map<uint32_t, uint32_t, uint32_t, uint32_t>(
      d, [table = d.number(4)](uint32_t a, uint32_t b, uint32_t c) {
        uint32_t result = 0;
        for (int row = 0; row < 8; ++row) {
          if (table >> row & 1)
            result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
        }
        return result;
      });
}

void compare(Decoder& d, Type type, Register target, int outcomes) {
  const uint32_t less = !!(outcomes & kLess), equal = !!(outcomes & kEqual);
  const uint32_t greater = !!(outcomes & kGreater);
  with_type(d, type, [&]<class T>(T) {
    auto holds = [=](T a, T b) {
      return ((a < b) & less) | ((a == b) & equal) | ((a > b) & greater);
    };
    emit_map_to<uint32_t, T, T>(d, target, holds, d.in(1), d.in(2));
  });
}

void extremum(Decoder& d, bool largest) {
  with_type(d, d.type(), [&]<class T>(T) {
    emit_map<T, T, T>(d, [=](T a, T b) { return largest ? std::max(a, b) : std::min(a, b); });
  });
}

// Predicates live in the lowest bit, so the logic on words serves them too.
void unary(Decoder& d, auto function) {
  with_width(d.type(), [&]<class T>(T) { emit_map<T, T>(d, function); });
}

constexpr Decoder::Entry kInstructions[] = {
    {"add", [](Decoder& d) { binary(d, [](auto a, auto b) { return a + b; }); }},
    {"sub", [](Decoder& d) { binary(d, [](auto a, auto b) { return a - b; }); }},
    {"and", [](Decoder& d) { binary(d, [](auto a, auto b) { return a & b; }); }},
    {"or", [](Decoder& d) { binary(d, [](auto a, auto b) { return a | b; }); }},
    {"xor", [](Decoder& d) { binary(d, [](auto a, auto b) { return a ^ b; }); }},
    {"not", [](Decoder& d) { unary(d, [](auto a) { return ~a; }); }},
    {"neg", [](Decoder& d) { unary(d, [](auto a) { return -a; }); }},
    {"mul", multiply},
    {"mad", multiply},
    {"dp4a", dot_product_of_bytes},
    {"div", [](Decoder& d) { scalar(d, divide); }},
    {"rem", [](Decoder& d) { scalar(d, remainder); }},
    {"min", [](Decoder& d) { extremum(d, false); }},
    {"max", [](Decoder& d) { extremum(d, true); }},
    {"abs",
     [](Decoder& d) {
       scalar(d, [](Type, RawOperands x) { return int64_t(x[0]) < 0 ? -x[0] : x[0]; });
     }},
    {"shl", [](Decoder& d) { shift(d, true); }},
    {"shr", [](Decoder& d) { shift(d, false); }},
    {"shf", funnel_shift},
    {"bfe", [](Decoder& d) { scalar(d, extract_field); }},
    {"bfi", [](Decoder& d) { scalar(d, insert_field); }},
    {"brev", [](Decoder& d) { scalar(d, reverse_bits); }},
    {"bfind", find_top_bit},
    {"popc",
     [](Decoder& d) {
       scalar(d, [](Type, RawOperands x) { return uint64_t(std::popcount(x[0])); });
     }},
    {"clz",
     [](Decoder& d) {
       scalar(d, [](Type t, RawOperands x) { return uint64_t(t.bits - std::bit_width(x[0])); });
     }},
    {"prmt",
     [](Decoder& d) {
       d.type();
       emit_map<uint32_t, uint32_t, uint32_t, uint32_t>(
           d, [](auto... operands) { return permute_bytes(operands...); });
     }},
    {"lop3", logic_table},
    {"setp", [](Decoder& d) { decode_setp(d, compare); }},
};

}  // namespace

void decode_setp(Decoder& d, void (*compare)(Decoder&, Type, Register, int)) {
  // Each stands at the index that is its set of outcomes.
  int outcomes = d.take_one({"", "lt", "eq", "le", "gt", "ne", "ge", "num",  //
                             "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (outcomes < 0) outcomes = d.need_one({"", "lo", "", "ls", "hi", "", "hs"});
  const int logic = d.take_one({"and", "or", "xor"});
  const std::vector<Register> targets = d.outs(0);
  if (logic < 0 && targets.size() == 1) return compare(d, d.type(), targets[0], outcomes);

  const Register holds = d.scratch();
  compare(d, d.type(), holds, outcomes);
  const Register other = logic < 0 ? d.constant(0) : d.in(3);
  d.emit_per_lane([=](Warp& warp, int lane) {
    const uint64_t c = warp.get(other, lane);
    for (size_t i = 0; i < targets.size(); ++i) {
      const uint64_t value = warp.get(holds, lane) ^ i;  // The second target gets the opposite.
      warp.set(targets[i], lane, logic == 0 ? value & c : logic == 1 ? value | c : value ^ c);
    }
  });
}

bool decode_integer(Decoder& d) { return d.dispatch(kInstructions); }

}  // namespace jaxconv::simulator
