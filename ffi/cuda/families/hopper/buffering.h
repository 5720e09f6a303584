#pragma once

#include "cuda/families/hopper/arguments.h"
#include "cuda/families/hopper/layout.h"

namespace jaxconv::cuda::hopper {

// The ring keeps all the scheme's stages, unless tiles take longer to leave than to sum. Then it
// gives some up for more staging buffers. `size` is that of a result, in bytes.
Buffering share_out_memory(const Layout& layout, int size, bool reads_residual,
                           double summing_cycles);

}  // namespace jaxconv::cuda::hopper
