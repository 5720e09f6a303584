#include "bindings.h"

namespace jaxconv {

void bind_simulator(nb::module_) {}

}  // namespace jaxconv
