// The entry to the int8 kernels, which are a translation unit of their own.
#pragma once

#include "cpu/kernels/target.h"

namespace jaxconv::cpu::JAXCONV_ISA::int8 {

void multiply(const Plan& plan, const Buffers& buffers, const Pool& pool);

// Does nothing but multiply and add, and returns how many operations that were.
double spin(int64_t rounds, Products products);

}  // namespace jaxconv::cpu::JAXCONV_ISA::int8
