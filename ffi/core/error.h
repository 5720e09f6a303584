#pragma once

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

}  // namespace jaxconv
