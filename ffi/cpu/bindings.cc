#include "bindings.h"

namespace jaxconv {

void bind_cpu(nb::module_) {}

}  // namespace jaxconv
