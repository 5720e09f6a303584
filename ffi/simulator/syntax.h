// PTX text as statements and declarations, with no meaning attached yet.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

namespace jaxconv::simulator {

struct Operand {
  enum Kind { kName, kNumber, kList, kAddress } kind = kName;
  std::string_view name;
  int64_t value = 0;           // A number's bits, or the offset in `name+4`.
  bool negated = false;        // !p
  std::vector<Operand> items;  // Of {a, b}, (a, b), a|b or [a, b].
};

struct Statement {
  int line;
  int scope;
  std::string_view text;
  std::string_view opcode;  // With its modifiers.
  std::optional<Operand> guard;
  std::vector<Operand> operands;
};

struct Variable {
  std::string_view space;  // .reg, .param, .shared, .local, .global or .const
  std::string_view name;
  int element_bytes = 0;
  int alignment = 1;
  int64_t elements = 1;  // Zero for the array of dynamic shared memory.
  std::vector<Operand> initial;
};

// Inline assembly reuses names, each time in braces of its own.
struct Scope {
  int parent = -1;
  std::map<std::string_view, Variable> variables;  // %r<9> stands under %r.
  std::map<std::string_view, int> labels;          // To the index of a statement.
  std::map<std::string_view, std::vector<Operand>> branch_targets;
};

struct KernelSyntax {
  std::vector<Variable> parameters;
  std::map<std::string_view, std::vector<Operand>> directives;  // Such as .maxntid.
  std::vector<Scope> scopes;                                    // The module's comes first.
  std::vector<Statement> statements;
};

// The result points into `ptx`.
KernelSyntax parse_kernel(std::string_view ptx, std::string_view name);

struct Target {
  int architecture;
  bool exact;  // As sm_90a, which runs on no later GPU.

  bool runs_on(int device) const { return exact ? device == architecture : device >= architecture; }
};

Target parse_target(std::string_view ptx);

}  // namespace jaxconv::simulator
