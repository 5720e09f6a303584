#include "simulator/fault.h"

#include <charconv>

namespace jaxconv::simulator {

std::string join(std::initializer_list<Phrase> phrases) {
  std::string text;
  for (const Phrase& phrase : phrases) {
    char digits[24];
    if (phrase.base == 16) {
      text += "0x";
      text.append(digits, std::to_chars(digits, digits + 24, uint64_t(phrase.number), 16).ptr);
    } else {
      text += phrase.base ? std::to_string(phrase.number) : phrase.text;
    }
  }
  return text;
}

void throw_fault(std::initializer_list<Phrase> phrases) { throw Fault(join(phrases)); }

}  // namespace jaxconv::simulator
