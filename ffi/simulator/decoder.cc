#include "simulator/decoder.h"

#include <cstring>
#include <set>
#include <utility>

namespace jaxconv::simulator {
namespace {

constexpr int kRegistersPerMultiprocessor = 65536;
constexpr int kMaxRegistersPerThread = 256;

constexpr std::pair<std::string_view, Type> kTypes[] = {
    {"b8", {Type::kBits, 8}},
    {"b16", {Type::kBits, 16}},
    {"b32", {Type::kBits, 32}},
    {"b64", {Type::kBits, 64}},
    {"u8", {Type::kUnsigned, 8}},
    {"u16", {Type::kUnsigned, 16}},
    {"u32", {Type::kUnsigned, 32}},
    {"u64", {Type::kUnsigned, 64}},
    {"s8", {Type::kSigned, 8}},
    {"s16", {Type::kSigned, 16}},
    {"s32", {Type::kSigned, 32}},
    {"s64", {Type::kSigned, 64}},
    {"f16", {Type::kFloat, 16, kF16}},
    {"bf16", {Type::kFloat, 16, kBf16}},
    {"f16x2", {Type::kFloat, 32, kF16, 2}},
    {"bf16x2", {Type::kFloat, 32, kBf16, 2}},
    {"e4m3", {Type::kFloat, 8, kE4m3}},
    {"e5m2", {Type::kFloat, 8, kE5m2}},
    {"e4m3x2", {Type::kFloat, 16, kE4m3, 2}},
    {"e5m2x2", {Type::kFloat, 16, kE5m2, 2}},
    {"tf32", {Type::kFloat, 32, kTf32}},
    {"f32", {Type::kFloat, 32, kF32}},
    {"f64", {Type::kFloat, 64, kF64}},
    {"pred", {Type::kPredicate, 1}},
};

const Type* find_type(std::string_view name) {
  const auto found = std::ranges::find(kTypes, name, [](auto& entry) { return entry.first; });
  return found == std::end(kTypes) ? nullptr : &found->second;
}

// The argument of each is the axis: .x, .y or .z.
#define SPECIAL(name, value)                                     \
  {name,                                                         \
   []([[maybe_unused]] const Warp& w, [[maybe_unused]] int lane, \
      [[maybe_unused]] int axis) -> uint32_t { return value; }}

uint32_t thread_index(const Warp& warp, int lane, int axis) {
  uint32_t index = warp.index * kLanes + lane;
  for (int i = 0; i < axis; ++i) index /= warp.launch.block[i];
  return index % warp.launch.block[axis];
}

constexpr std::pair<std::string_view, SpecialRegister::Source*> kSpecials[] = {
    {"%tid", thread_index},
    SPECIAL("%ntid", w.launch.block[axis]),
    SPECIAL("%ctaid", w.block.id[axis]),
    SPECIAL("%nctaid", w.launch.grid[axis]),
    SPECIAL("%laneid", lane),
    SPECIAL("%warpid", w.index),
    SPECIAL("%lanemask_lt", (1u << lane) - 1),
    SPECIAL("WARP_SZ", kLanes),
    SPECIAL("%clusterid", w.block.cluster.id[axis]),
    SPECIAL("%nclusterid", w.launch.grid[axis] / w.launch.cluster[axis]),
    SPECIAL("%cluster_ctaid", w.block.id[axis] % w.launch.cluster[axis]),
    SPECIAL("%cluster_nctaid", w.launch.cluster[axis]),
    SPECIAL("%cluster_ctarank", w.block.rank),
    SPECIAL("%cluster_nctarank", w.launch.cluster_blocks()),
    SPECIAL("%dynamic_smem_size", w.launch.dynamic_shared_bytes),
};
#undef SPECIAL

uint32_t shared_address(const Warp& warp, int, int offset) {
  return (warp.block.rank << kRankShift) + kSharedStart + offset;
}

// Puts `variable` at the end of a space that has `size` bytes so far.
int reserve(int& size, const Variable& variable) {
  const int offset = (size + variable.alignment - 1) / variable.alignment * variable.alignment;
  size = offset + variable.elements * variable.element_bytes;
  return offset;
}

void collect_names(const std::vector<Operand>& operands, std::set<std::string_view>& names) {
  for (const Operand& operand : operands) {
    if (!operand.name.starts_with('%')) names.insert(operand.name);
    collect_names(operand.items, names);
  }
}

}  // namespace

Program decode_kernel(std::string_view ptx, std::string_view name) {
  Program program{.name = std::string(name)};
  Decoder(parse_kernel(ptx, name), parse_target(ptx), program).decode_all();
  return program;
}

Decoder::Decoder(const KernelSyntax& syntax, Target target, Program& program)
    : syntax_(syntax), target_(target), program_(program) {}

void Decoder::decode_all() {
  lay_out_memory();
  read_directives();
  std::vector<uint32_t> starts;
  std::map<std::string_view, std::string> errors;  // One for each opcode.
  for (const Statement& statement : syntax_.statements) {
    starts.push_back(program_.code.size());
    try {
      decode(statement);
    } catch (const Fault& fault) {
      errors.try_emplace(statement.opcode, join({"\n  PTX line ", statement.line, ": ",
                                                 statement.opcode, ": ", fault.what()}));
    }
  }
  if (!errors.empty()) {
    std::string report;
    for (const auto& [opcode, error] : errors) report += error;
    fail("cannot run kernel ", program_.name, report);
  }
  starts.push_back(program_.code.size());
  const int last_line = statement_ ? statement_->line + 1 : 0;
  decode({.line = last_line, .text = "}", .opcode = "ret"});
  for (const auto& targets : jumps_) {
    for (uint32_t& target : *targets) target = starts[target];
  }
  mark_wgmma_registers();
  allocate(false);  // Malformed PTX may read a narrow register as a wide one.
}

void Decoder::decode(const Statement& statement) {
  statement_ = &statement;
  instruction_ = {};
  modifiers_.clear();
  for (std::string_view rest = statement.opcode; !rest.empty();) {
    modifiers_.push_back(rest.substr(0, rest.find('.')));
    rest.remove_prefix(std::min(rest.size(), modifiers_.back().size() + 1));
  }
  name_ = modifiers_[0];
  modifiers_.erase(modifiers_.begin());
  const bool known = decode_move(*this) || decode_control(*this) || decode_barrier(*this) ||
                     decode_copy(*this) || decode_matrix(*this) || decode_float(*this) ||
                     decode_integer(*this);
  if (!known) unknown();
  if (!modifiers_.empty()) fail("unknown modifier .", modifiers_[0]);
}

void Decoder::append(const Action* action) {
  instruction_.action.reset(action);
  instruction_.line = statement_->line;
  instruction_.text = statement_->text;
  if (statement_->guard) {
    instruction_.guard = lookup(statement_->guard->name);
    instruction_.guard_negated = statement_->guard->negated;
  }
  program_.code.push_back(std::exchange(instruction_, {}));
}

void Decoder::emit_nothing() {
  emit([](Warp&, Mask) {});
}

void Decoder::lay_out_memory() {
  for (const Variable& parameter : syntax_.parameters) {
    const int offset = reserve(program_.parameter_bytes, parameter);
    program_.parameters.push_back({offset, program_.parameter_bytes - offset});
    registers_[{0, parameter.name}] = constant(offset);
  }
  std::set<std::string_view> used;
  for (const Statement& statement : syntax_.statements) collect_names(statement.operands, used);
  for (bool dynamic : {false, true}) {
    for (const Scope& scope : syntax_.scopes) {
      for (const auto& [name, variable] : scope.variables) {
        if (variable.space == ".shared" && used.count(name) && !variable.elements == dynamic) {
          shared_offsets_[&variable] = reserve(program_.static_shared_bytes, variable);
        }
      }
    }
  }
}

void Decoder::read_directives() {
  auto extent = [&](std::string_view directive) -> std::optional<Dim3> {
    const auto found = syntax_.directives.find(directive);
    if (found == syntax_.directives.end()) return {};
    Dim3 values{1, 1, 1};
    for (size_t i = 0; i < found->second.size(); ++i) values.at(i) = found->second[i].value;
    return values;
  };
  program_.cluster = extent(".reqnctapercluster");
  if (const auto threads = extent(".reqntid") ? extent(".reqntid") : extent(".maxntid")) {
    program_.max_threads = (*threads)[0] * (*threads)[1] * (*threads)[2];
    if (const auto blocks = extent(".minnctapersm")) {
      const int share = kRegistersPerMultiprocessor / (program_.max_threads * (*blocks)[0]);
      program_.launch_registers = std::min(share / 8 * 8, kMaxRegistersPerThread);
    }
  }
  if (const auto limit = extent(".maxnreg")) program_.launch_registers = (*limit)[0];
}

// Only registers that are linked to a wgmma by moves need watching at run time.
void Decoder::mark_wgmma_registers() {
  std::vector<bool> linked(program_.rows);
  auto is_linked = [&](Register r) { return bool(linked[r.row]); };
  for (bool grew = true; std::exchange(grew, false);) {
    for (Instruction& each : program_.code) {
      program_.uses_wgmma |= each.is_wgmma;
      const bool uses =
          std::ranges::any_of(each.reads, is_linked) || std::ranges::any_of(each.writes, is_linked);
      each.near_wgmma = uses && !each.is_wgmma;
      if (!each.is_wgmma && !(each.is_move && uses)) continue;
      for (const auto* list : {&each.reads, &each.writes}) {
        for (Register r : *list) grew |= !linked[r.row], linked[r.row] = true;
      }
    }
  }
}

bool Decoder::dispatch(std::span<const Entry> table) {
  const auto entry = std::ranges::find(table, name_, &Entry::first);
  if (entry != table.end()) entry->second(*this);
  return entry != table.end();
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Decoder::take_one(Names modifiers) {
  for (const std::string_view& modifier : modifiers) {
    if (take(modifier)) return &modifier - modifiers.begin();
  }
  return -1;
}

int Decoder::need_one(Names modifiers) {
  const int index = take_one(modifiers);
  if (index < 0) unknown();
  return index;
}

std::string_view Decoder::take_prefixed(char first) {
  for (std::string_view modifier : modifiers_) {
    if (modifier.starts_with(first)) return take(modifier), modifier;
  }
  unknown();
}

void Decoder::ignore(Names modifiers) {
  for (std::string_view modifier : modifiers) take(modifier);
}

Type Decoder::next_type() const {
  const auto found = std::ranges::find_if(modifiers_, find_type);
  if (found == modifiers_.end()) unknown();
  return *find_type(*found);
}

Type Decoder::type() {
  const Type type = next_type();
  modifiers_.erase(std::ranges::find_if(modifiers_, find_type));
  return type;
}

Space Decoder::space() {
  static constexpr std::pair<std::string_view, Space> kSpaces[] = {
      {"global", Space::kGlobal},      {"const", Space::kGlobal},
      {"shared", Space::kShared},      {"shared::cta", Space::kShared},
      {"local", Space::kLocal},        {"param", Space::kParam},
      {"param::entry", Space::kParam}, {"shared::cluster", Space::kSharedCluster}};
  for (std::string_view modifier : modifiers_) {
    for (const auto& [name, space] : kSpaces) {
      if (modifier != name) continue;
      if (space == Space::kSharedCluster) need_architecture(90);
      return take(name), space;
    }
  }
  return Space::kGeneric;
}

void Decoder::need_architecture(int architecture) const {
  if (target_.architecture < architecture) {
    fail("needs sm_", architecture, ", but the target is sm_", target_.architecture);
  }
}

void Decoder::unknown() const { fail("unknown instruction"); }

const Operand& Decoder::operand(int index) const {
  if (index >= operands()) fail("too few operands");
  return statement_->operands[index];
}

Register Decoder::allocate(bool wide) {
  return {std::exchange(program_.rows, program_.rows + 1 + wide), wide};
}

Register Decoder::scratch() { return allocate(true); }

Register Decoder::constant(uint64_t value) {
  const auto [entry, fresh] = constants_.try_emplace(value);
  if (fresh) program_.constants.emplace_back(entry->second = allocate(true), value);
  return entry->second;
}

Register Decoder::special(SpecialRegister::Source* source, int argument) {
  return program_.specials.emplace_back(SpecialRegister{allocate(true), source, argument}).target;
}

Register Decoder::place(const Variable& variable) {
  if (variable.space == ".reg") {
    if (!variable.element_bytes) predicate_rows_.push_back(program_.rows);
    return allocate(variable.element_bytes == 8);
  }
  if (variable.space == ".shared") return special(shared_address, shared_offsets_.at(&variable));
  if (variable.space == ".local" || variable.space == ".param") {
    return constant(reserve(program_.local_bytes, variable));
  }
  const size_t elements = std::max<size_t>(variable.elements, variable.initial.size());
  auto& table = program_.tables.emplace_back(elements * variable.element_bytes / sizeof(Row) + 1);
  auto* next = reinterpret_cast<uint8_t*>(table.data());
  for (const Operand& item : variable.initial) {
    if (item.kind != Operand::kNumber) fail("cannot initialise ", variable.name);
    std::memcpy(next, &item.value, variable.element_bytes);
    next += variable.element_bytes;
  }
  return constant(uint64_t(table.data()));
}

Register Decoder::lookup(std::string_view name) {
  const std::string_view family = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (int scope = statement_->scope; scope >= 0; scope = syntax_.scopes[scope].parent) {
    if (const auto known = registers_.find({scope, name}); known != registers_.end()) {
      return known->second;
    }
    const auto& variables = syntax_.scopes[scope].variables;
    for (std::string_view key : {name, family}) {
      if (variables.count(key)) return registers_[{scope, name}] = place(variables.at(key));
    }
  }
  const size_t dot = name.find('.');
  for (const auto& [special_name, source] : kSpecials) {
    if (name.substr(0, dot) != special_name) continue;
    const int axis = dot == name.npos ? 0 : std::clamp(name.back() - 'x', 0, 2);
    return registers_[{0, name}] = special(source, axis);
  }
  fail("unknown name ", name);
}

Register Decoder::in(const Operand& operand) {
  if (operand.kind == Operand::kNumber) return constant(operand.value);
  if (operand.kind != Operand::kName) fail("expected a register or a number");
  const Register source = lookup(operand.name);
  if (!operand.negated && !operand.value) return instruction_.reads.emplace_back(source);

  // `!p` and `array+4` each get an instruction of their own.
  const Register result = scratch();
  Instruction interrupted = std::exchange(instruction_, {});
  emit_per_lane([=, negated = operand.negated, offset = operand.value](Warp& warp, int lane) {
    warp.set(result, lane, (warp.get(source, lane) ^ negated) + offset);
  });
  instruction_ = std::move(interrupted);
  return result;
}

Register Decoder::out(const Operand& operand) {
  if (operand.kind != Operand::kName) fail("expected a register");
  return operand.name == "_" ? scratch() : instruction_.writes.emplace_back(lookup(operand.name));
}

std::vector<Register> Decoder::ins(const Operand& operand) {
  if (operand.kind != Operand::kList) return {in(operand)};
  std::vector<Register> registers;
  for (const Operand& item : operand.items) registers.push_back(in(item));
  return registers;
}

std::vector<Register> Decoder::outs(int index) {
  if (operand(index).kind != Operand::kList) return {out(index)};
  std::vector<Register> registers;
  for (const Operand& item : operand(index).items) registers.push_back(out(item));
  return registers;
}

Address Decoder::address(int index) {
  const Operand& brackets = operand(index);
  if (brackets.kind != Operand::kAddress || brackets.items.empty()) fail("expected an address");
  const Operand& base = brackets.items[0];
  return {base.kind == Operand::kName ? lookup(base.name) : constant(0), base.value};
}

bool Decoder::is_predicate(int index) {
  return operand(index).kind == Operand::kName &&
         std::ranges::binary_search(predicate_rows_, lookup(operand(index).name).row);
}

int64_t Decoder::number(int index) const {
  if (operand(index).kind != Operand::kNumber) fail("operand ", index, " must be a number");
  return operand(index).value;
}

std::shared_ptr<const std::vector<uint32_t>> Decoder::targets(int index) {
  auto statements = jumps_.emplace_back(std::make_shared<std::vector<uint32_t>>());
  std::vector<Operand> labels{operand(index)};
  for (size_t i = 0; i < labels.size(); ++i) {
    const std::string_view label = labels[i].name;
    for (int at = statement_->scope;; at = syntax_.scopes[at].parent) {
      if (at < 0) fail("unknown label ", label);
      const Scope& scope = syntax_.scopes[at];
      if (scope.labels.count(label)) {
        statements->push_back(scope.labels.at(label));
        break;
      }
      if (i == 0 && scope.branch_targets.count(label)) {
        std::ranges::copy(scope.branch_targets.at(label), std::back_inserter(labels));
        break;
      }
    }
  }
  return statements;
}

}  // namespace jaxconv::simulator
