// Floating-point arithmetic and conversions. Approximate instructions give the rounded true value.
#include <cmath>

#include "simulator/instructions/elementwise.h"

namespace jaxconv::simulator {
namespace {

// The modifiers that say how a result is finished.
struct Finish {
  Finish(Decoder& d, int rounding)
      : rounding(Rounding(std::max(rounding, 0))),
        flush(d.take("ftz")),
        saturate(d.take("sat")),
        relu(d.take("relu")) {}
  explicit Finish(Decoder& d) : Finish(d, d.take_one({"rn", "rz", "rm", "rp", "rna"})) {}

  bool plain() const { return rounding == Rounding::kNearestEven && !flush && !saturate && !relu; }

  double read(FloatFormat format, uint64_t bits) const {
    return flush ? format.flush(format.decode(bits)) : format.decode(bits);
  }

  uint64_t write(FloatFormat format, double value) const {
    if (saturate) value = value > 0 ? std::min(value, 1.0) : 0;
    if (relu && value <= 0) value = 0;
    const uint64_t bits = format.encode(flush ? format.flush(value) : value, rounding);
    return format == kTf32 ? bits << kTf32Shift : bits;
  }

  Rounding rounding;
  bool flush, saturate, relu;
};

double minimum(double a, double b) { return a == b ? (std::signbit(a) ? a : b) : std::fmin(a, b); }

using Function = double(double, double, double);
#define FUNCTION(name, value) \
  {name,                      \
   [](double a, [[maybe_unused]] double b, [[maybe_unused]] double c) -> double { return value; }}
constexpr std::pair<std::string_view, Function*> kFunctions[] = {
    FUNCTION("add", a + b),
    FUNCTION("sub", a - b),
    FUNCTION("mul", a* b),
    FUNCTION("div", a / b),
    FUNCTION("fma", std::fma(a, b, c)),
    FUNCTION("mad", std::fma(a, b, c)),
    FUNCTION("min", minimum(a, b)),
    FUNCTION("max", -minimum(-a, -b)),
    FUNCTION("neg", -a),
    FUNCTION("abs", std::abs(a)),
    FUNCTION("copysign", std::copysign(b, a)),
    FUNCTION("rcp", 1 / a),
    FUNCTION("sqrt", std::sqrt(a)),
    FUNCTION("rsqrt", 1 / std::sqrt(a)),
    FUNCTION("ex2", std::exp2(a)),
    FUNCTION("lg2", std::log2(a)),
    FUNCTION("tanh", std::tanh(a)),
};
#undef FUNCTION

JAXCONV_VECTORISED void fused_multiply_add(const Row& a, const Row& b, const Row& c,
                                           Row& __restrict result) {
  for (int i = 0; i < kLanes; ++i) {
    const float sum = __builtin_fmaf(lane_value<float>(&a, i), lane_value<float>(&b, i),
                                     lane_value<float>(&c, i));
    result[i] = sum == sum ? std::bit_cast<uint32_t>(sum) : INT32_MAX;
  }
}

// The float32 instructions that fill main loops.
bool emit_vectorised(Decoder& d) {
  if (d.name() == "add") {
    emit_map<float, float, float>(d, [](float a, float b) { return a + b; });
  } else if (d.name() == "mul") {
    emit_map<float, float, float>(d, [](float a, float b) { return a * b; });
  } else if (d.name() == "fma") {
    d.emit([target = d.out(0), a = d.in(1), b = d.in(2), c = d.in(3)](Warp& warp, Mask lanes) {
      Row result;
      fused_multiply_add(warp.rows[a.row], warp.rows[b.row], warp.rows[c.row], result);
      warp.write(target.row, result, lanes);
    });
  } else {
    return false;
  }
  return true;
}

void arithmetic(Decoder& d, Function* function) {
  d.ignore({"approx", "full"});
  const bool passes_nan = d.take("NaN");
  const Finish finish(d);
  const Type type = d.type();
  if (type.format == kF32 && finish.plain() && emit_vectorised(d)) return;
  emit_scalar(d, d.out(0), [=](RawOperands x) {
    uint64_t result = 0;
    for (int shift = 0; shift < 16 * type.count; shift += 16) {
      const double a = finish.read(type.format, x[0] >> shift);
      const double b = finish.read(type.format, x[1] >> shift);
      const double c = finish.read(type.format, x[2] >> shift);
      const double value = passes_nan && std::isunordered(a, b) ? NAN : function(a, b, c);
      result |= finish.write(type.format, value) << shift;
    }
    return result;
  });
}

void compare(Decoder& d, Type type, Register target, int outcomes) {
  if (type.count > 1) d.unknown();
  emit_scalar(d, target, [=, finish = Finish(d)](RawOperands x) {
    const double a = finish.read(type.format, x[0]), b = finish.read(type.format, x[1]);
    return (outcomes & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
  });
}

double round_to_integer(double value, Rounding rounding) {
  if (rounding == Rounding::kNearestEven) return std::nearbyint(value);
  if (rounding == Rounding::kTowardZero) return std::trunc(value);
  return rounding == Rounding::kDown ? std::floor(value) : std::ceil(value);
}

// long double holds every 64-bit integer.
uint64_t saturate(Type type, long double value) {
  const bool is_signed = type.kind == Type::kSigned;
  const long double limit = std::ldexp(1.0L, type.bits - is_signed);
  value = value == value ? std::clamp(value, is_signed ? -limit : 0, limit - 1) : 0;
  return is_signed ? uint64_t(int64_t(value)) : uint64_t(value);
}

long double integer_value(Type type, uint64_t bits) {
  if (type.kind == Type::kSigned) return int64_t(type.extend(bits));
  return type.extend(bits);
}

void convert_integer(Decoder& d, Type to, Type from) {
  if (d.take("sat")) {
    return emit_scalar(d, d.out(0),
                       [=](RawOperands x) { return saturate(to, integer_value(from, x[0])); });
  }
  // Extending by sign is flipping the sign bit and subtracting it.
  auto extender = [](Type type) {
    const uint64_t top = 1ull << (type.bits - 1), sign = type.kind == Type::kSigned ? top : 0;
    return [=](uint64_t x) { return ((x & (2 * top - 1)) ^ sign) - sign; };
  };
  emit_map<uint64_t, uint64_t>(
      d, [outer = extender(to), inner = extender(from)](uint64_t x) { return outer(inner(x)); });
}

// Two words saturate to a byte each, and push the last operand up.
void pack_bytes(Decoder& d, Type to, Type from) {
  if (!d.take("sat") || to.bits != 8 || from.bits != 32 || d.type().bits != 32) d.unknown();
  emit_scalar(d, d.out(0), [=](RawOperands x) {
    const auto byte = [&](uint64_t bits) { return saturate(to, integer_value(from, bits)) & 255; };
    return x[2] << 16 | byte(x[0]) << 8 | byte(x[1]);
  });
}

// It has one form only.
void convert_to_fp8(Decoder& d, Type to, Type from) {
  d.need_architecture(89);
  if (!d.take("rn") || !d.take("satfinite") || to.count != 2 || from.format != kF32) d.unknown();
  emit_scalar(d, d.out(0), [format = to.format, limit = to.format.largest()](RawOperands x) {
    const auto byte = [&](uint64_t bits) {
      return format.encode(std::clamp(kF32.decode(bits), -limit, limit));  // NaN passes.
    };
    return byte(x[0]) << 8 | byte(x[1]);
  });
}

void convert(Decoder& d) {
  const Type to = d.type(), from = d.type();
  if (d.take("pack")) return pack_bytes(d, to, from);
  if (to.format.bits() == 8) return convert_to_fp8(d, to, from);
  if (from.format.bits() == 8) d.unknown();
  if (to.kind != Type::kFloat && from.kind != Type::kFloat) return convert_integer(d, to, from);
  const int to_integer = d.take_one({"rni", "rzi", "rmi", "rpi"});
  const Finish finish(d);
  emit_scalar(d, d.out(0), [=](RawOperands x) {
    if (from.kind != Type::kFloat) return finish.write(to.format, integer_value(from, x[0]));
    double value = finish.read(from.format, x[0]);
    if (finish.rounding == Rounding::kNearestAway && std::isnan(value)) {
      return x[0] >> kTf32Shift << kTf32Shift;  // cvt.rna alone keeps a NaN's sign and payload.
    }
    if (to_integer >= 0) value = round_to_integer(value, Rounding(to_integer));
    if (to.kind != Type::kFloat) return saturate(to, value);
    const uint64_t first = finish.write(to.format, value);
    if (to.count == 1) return first;
    return first << 16 | finish.write(to.format, finish.read(from.format, x[1]));
  });
}

}  // namespace

bool decode_float(Decoder& d) {
  if (d.name() == "cvt") return convert(d), true;
  if (d.next_type().kind != Type::kFloat) return false;
  if (d.name() == "setp") return decode_setp(d, compare), true;
  for (const auto& [name, function] : kFunctions) {
    if (name == d.name()) return arithmetic(d, function), true;
  }
  d.unknown();
}

}  // namespace jaxconv::simulator
