#include "simulator/syntax.h"

#include <algorithm>
#include <bit>
#include <charconv>

#include "simulator/fault.h"

namespace jaxconv::simulator {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool in_word(char c) {
  return is_digit(c) || ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '$' || c == '%' ||
         c == '.';
}

bool is_space(std::string_view word) {
  return word == ".reg" || word == ".param" || word == ".shared" || word == ".local" ||
         word == ".global" || word == ".const";
}

class Tokens {
 public:
  explicit Tokens(std::string_view text) : text_(text) { next(); }

  std::string_view peek() const { return token_; }
  int line() const { return line_; }

  std::string_view next() {
    const std::string_view taken = token_;
    skip_blanks();
    const size_t start = position_;
    if (rest().starts_with('"')) {
      position_ = std::min(text_.find('"', start + 1), text_.size() - 1) + 1;
    } else if (!rest().empty() && in_word(text_[position_++])) {
      while (!rest().empty() && (in_word(text_[position_]) || rest().starts_with("::"))) {
        position_ += text_[position_] == ':' ? 2 : 1;
      }
    }
    token_ = text_.substr(start, position_ - start);
    if (taken.empty() && start == text_.size()) fail("the PTX ends too early");
    return taken;
  }

  bool accept(std::string_view token) { return token_ == token && !next().empty(); }

  void expect(std::string_view token) {
    if (!accept(token)) fail("PTX line ", line_, ": expected ", token, ", but found ", token_);
  }

  void skip_line() {
    for (const int line = line_; line_ == line && !token_.empty();) next();
  }

 private:
  std::string_view rest() const { return text_.substr(position_); }

  void skip_blanks() {
    while (!rest().empty()) {
      size_t end = position_ + 1;
      if (rest().starts_with("//")) {
        end = std::min(text_.find('\n', position_), text_.size());
      } else if (rest().starts_with("/*")) {
        end = std::min(text_.find("*/", position_), text_.size() - 2) + 2;
      } else if (text_[position_] > ' ') {
        return;
      }
      while (position_ < end) line_ += text_[position_++] == '\n';
    }
  }

  std::string_view text_, token_;
  size_t position_ = 0;
  int line_ = 1;
};

class Parser : Tokens {
 public:
  using Tokens::Tokens;

  KernelSyntax kernel(std::string_view name) && {
    kernel_.scopes.emplace_back();
    while (!peek().empty()) {
      if (is_space(peek())) {
        declare(0);
      } else if (const auto word = next(); word == ".entry" && accept(name)) {
        signature();
        body(0);
        return std::move(kernel_);
      } else if (word == ".entry" || word == ".func") {
        skip_function();
      }
    }
    fail("the module has no kernel named ", name);
  }

  Target target() {
    while (next() != ".target");
    Target target{.exact = !is_digit(peek().back())};
    if (!peek().starts_with("sm_")) fail("unknown PTX target ", peek());
    std::from_chars(peek().begin() + 3, peek().end(), target.architecture);
    return target;
  }

 private:
  void skip_function() {
    for (int depth = 0;;) {
      const auto token = next();
      depth += (token == "{") - (token == "}");
      if (depth == 0 && (token == "}" || token == ";")) return;
    }
  }

  int64_t number() {
    const bool negative = accept("-");
    std::string_view digits = next();
    if (digits.ends_with('U')) digits.remove_suffix(1);
    if (digits.find('.') != digits.npos) {
      const float value = std::stof(std::string(digits));
      return std::bit_cast<uint32_t>(negative ? -value : value);
    }
    int base = 10;
    if (digits.size() > 1 && digits[0] == '0') {  // 0f and 0d give the bits of a float.
      base = is_digit(digits[1]) ? 8 : (digits[1] | 32) == 'b' ? 2 : 16;
      digits.remove_prefix(base == 8 ? 1 : 2);
    }
    uint64_t value = 0;
    if (std::from_chars(digits.begin(), digits.end(), value, base).ptr != digits.end()) {
      fail("PTX line ", line(), ": cannot read the number ", digits);
    }
    return negative ? -value : value;
  }

  std::vector<Operand> operands() {
    std::vector<Operand> items;
    do items.push_back(operand());
    while (accept(","));
    return items;
  }

  std::vector<Operand> operands_until(std::string_view end) {
    auto items = peek() == end ? std::vector<Operand>{} : operands();
    expect(end);
    return items;
  }

  Operand operand() {
    if (accept("{")) return {.kind = Operand::kList, .items = operands_until("}")};
    if (accept("(")) return {.kind = Operand::kList, .items = operands_until(")")};
    if (accept("[")) return {.kind = Operand::kAddress, .items = operands_until("]")};
    Operand result{.negated = accept("!")};
    if (peek() == "-" || (!peek().empty() && is_digit(peek()[0]))) {
      result = {.kind = Operand::kNumber, .value = number()};
    } else {
      result.name = next();
    }
    while (accept("+") || peek() == "-") result.value += number();
    if (accept("|")) return {.kind = Operand::kList, .items = {result, operand()}};
    return result;
  }

  // Such as `.shared .align 16 .b8`.
  Variable variable_type() {
    Variable variable{.space = next()};
    bool pointer = false;  // What follows .ptr describes the memory that it points to.
    while (peek().starts_with('.')) {
      const auto word = next();
      pointer |= word == ".ptr";
      if (word == ".align") {
        if (const int alignment = number(); !pointer) variable.alignment = alignment;
      } else if (const size_t digit = word.find_first_of("1368"); digit != word.npos) {
        std::from_chars(word.begin() + digit, word.end(), variable.element_bytes);
        variable.element_bytes /= 8;
      }
    }
    variable.alignment = std::max(variable.alignment, variable.element_bytes);
    return variable;
  }

  Variable named(Variable variable) {
    variable.name = next();
    if (accept("<")) number(), expect(">");
    while (accept("[")) variable.elements *= peek() == "]" ? 0 : number(), expect("]");
    if (accept("=")) variable.initial = accept("{") ? operands_until("}") : operands();
    return variable;
  }

  void declare(int scope) {
    const Variable type = variable_type();
    do {
      const Variable variable = named(type);
      kernel_.scopes[scope].variables[variable.name] = variable;
    } while (accept(","));
    expect(";");
  }

  void signature() {
    if (accept("(")) {
      for (; !accept(")"); accept(",")) kernel_.parameters.push_back(named(variable_type()));
    }
    while (!accept("{")) {
      auto& values = kernel_.directives[next()];
      if (!peek().empty() && is_digit(peek()[0])) values = operands();
    }
  }

  void body(int parent) {
    const int scope = kernel_.scopes.size();
    kernel_.scopes.push_back({.parent = parent});
    while (!accept("}")) {
      if (accept("{")) {
        body(scope);
      } else if (is_space(peek())) {
        declare(scope);
      } else if (peek() == ".loc" || peek() == ".pragma") {
        skip_line();
      } else if (!accept(";")) {
        label_or_statement(scope);
      }
    }
  }

  void label_or_statement(int scope) {
    Statement statement{.line = line(), .scope = scope};
    const char* start = peek().data();
    if (accept("@")) statement.guard = operand();
    statement.opcode = next();
    if (!accept(":")) {
      if (peek() != ";") statement.operands = operands();
      statement.text = {start, peek().data()};
      expect(";");
      kernel_.statements.push_back(std::move(statement));
    } else if (accept(".branchtargets")) {
      kernel_.scopes[scope].branch_targets[statement.opcode] = operands_until(";");
    } else {
      kernel_.scopes[scope].labels[statement.opcode] = kernel_.statements.size();
    }
  }

  KernelSyntax kernel_;
};

}  // namespace

KernelSyntax parse_kernel(std::string_view ptx, std::string_view name) {
  return Parser(ptx).kernel(name);
}

Target parse_target(std::string_view ptx) { return Parser(ptx).target(); }

}  // namespace jaxconv::simulator
