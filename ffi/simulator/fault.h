#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace jaxconv::simulator {

// Something that a GPU or its driver would refuse, or might get wrong.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Hex {
  uint64_t value;
};

// A piece of a message. Faults have many call sites, and this keeps each of them small.
struct Phrase {
  Phrase(const char* text) : text(text) {}
  Phrase(std::string_view text) : text(text) {}
  Phrase(const std::string& text) : text(text) {}
  Phrase(std::integral auto number) : number(number), base(10) {}
  Phrase(Hex hex) : number(hex.value), base(16) {}

  std::string_view text;
  int64_t number = 0;
  int base = 0;
};

[[gnu::cold]] std::string join(std::initializer_list<Phrase> phrases);
[[noreturn, gnu::cold]] void throw_fault(std::initializer_list<Phrase> phrases);

template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  throw_fault({parts...});
}

}  // namespace jaxconv::simulator
