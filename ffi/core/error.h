#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace jaxconv {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// For a request that is wrong, or that we cannot serve. Faults of the machine are
// std::runtime_error. The handlers turn both into XLA errors.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw std::invalid_argument(concat(message...));
}

inline int64_t in_range(const char* name, int64_t value, int64_t least, int64_t most) {
  require(least <= value && value <= most, name, " must be ", least, " to ", most, ", but is ",
          value);
  return value;
}

// The enumerator that a call stores as this number. They count from zero to `last`.
template <class Enum>
Enum numbered(const char* name, int64_t number, Enum last) {
  return Enum(in_range(name, number, 0, int64_t(last)));
}

}  // namespace jaxconv
