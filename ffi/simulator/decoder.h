// What the files in instructions/ use to turn a statement into a closure.
//
// Each takes the modifiers that it understands. One that is left over makes the statement unknown,
// so the simulator never runs an instruction as something that it is not.
#pragma once

#include "simulator/floats.h"
#include "simulator/machine.h"
#include "simulator/syntax.h"

namespace jaxconv::simulator {

struct Type {
  enum Kind { kBits, kUnsigned, kSigned, kFloat, kPredicate } kind;
  int bits;
  FloatFormat format{};
  int count = 1;  // Two for f16x2 and its like.

  int bytes() const { return bits / 8; }
  // To 64 bits, by sign or by zeros.
  uint64_t extend(uint64_t value) const {
    const int spare = 64 - bits;
    return kind == kSigned ? int64_t(value << spare) >> spare : value << spare >> spare;
  }
};

struct Address {
  Register base;
  int64_t offset;

  uint64_t at(const Warp& warp, int lane) const {
    const uint64_t sum = warp.get(base, lane) + offset;
    return base.wide ? sum : uint32_t(sum);
  }
};

class Decoder {
 public:
  using Names = std::initializer_list<std::string_view>;
  using Entry = std::pair<std::string_view, void (*)(Decoder&)>;

  Decoder(const KernelSyntax& syntax, Target target, Program& program);
  void decode_all();

  std::string_view name() const { return name_; }
  // Runs the table's entry for this statement, if it has one.
  bool dispatch(std::span<const Entry> table);

  bool take(std::string_view modifier);
  int take_one(Names modifiers);               // Its index, or -1.
  int need_one(Names modifiers);               // Its index.
  std::string_view take_prefixed(char first);  // Such as m64n8k16.
  void ignore(Names modifiers);
  Type type();
  Type next_type() const;
  Space space();
  void need_architecture(int architecture) const;
  [[noreturn]] void unknown() const;

  int operands() const { return statement_->operands.size(); }
  const Operand& operand(int index) const;
  Register in(const Operand& operand);
  Register in(int index) { return in(operand(index)); }
  Register out(const Operand& operand);
  Register out(int index) { return out(operand(index)); }
  // A list's items, or a lone operand.
  std::vector<Register> ins(const Operand& operand);
  std::vector<Register> ins(int index) { return ins(operand(index)); }
  std::vector<Register> outs(int index);
  Address address(int index);
  int64_t number(int index) const;
  bool is_predicate(int index);
  Register constant(uint64_t value);
  Register scratch();
  // The instructions that labels stand for, filled in once all are decoded.
  std::shared_ptr<const std::vector<uint32_t>> targets(int index);

  // These describe the instruction that is emitted next.
  Instruction& instruction() { return instruction_; }
  void converge(Register members) { instruction_.members = members; }
  void converge() { converge(constant(kAllLanes)); }

  template <class Body>
  void emit(Body body) {
    struct Closure : Action {
      explicit Closure(Body&& body) : body(std::move(body)) {}
      void run(Warp& warp, Mask lanes) const override { body(warp, lanes); }
      Body body;
    };
    append(new Closure(std::move(body)));
  }

  // body(warp, lane)
  template <class Body>
  void emit_per_lane(Body body) {
    emit([=](Warp& warp, Mask lanes) { warp.for_each(lanes, [&](int i) { body(warp, i); }); });
  }

  void emit_nothing();

 private:
  void append(const Action* action);
  void decode(const Statement& statement);
  void lay_out_memory();
  void read_directives();
  void mark_wgmma_registers();
  Register allocate(bool wide);
  Register special(SpecialRegister::Source* source, int argument);
  Register lookup(std::string_view name);
  Register place(const Variable& variable);

  const KernelSyntax& syntax_;
  const Target target_;
  Program& program_;

  const Statement* statement_ = nullptr;
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
  Instruction instruction_;

  std::map<std::pair<int, std::string_view>, Register> registers_;  // By scope and name.
  std::map<uint64_t, Register> constants_;
  std::vector<uint32_t> predicate_rows_;
  std::map<const Variable*, int> shared_offsets_;
  std::vector<std::shared_ptr<std::vector<uint32_t>>> jumps_;
};

// One for each file in instructions/. They return false for a name that is not theirs.
bool decode_integer(Decoder& d);
bool decode_float(Decoder& d);
bool decode_move(Decoder& d);
bool decode_control(Decoder& d);
bool decode_barrier(Decoder& d);
bool decode_copy(Decoder& d);
bool decode_matrix(Decoder& d);

void decode_bulk_copy(Decoder& d);
void decode_wgmma(Decoder& d);

}  // namespace jaxconv::simulator
