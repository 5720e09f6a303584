// Block sizes for each macrokernel. Each function fills in the plan's block and returns an estimate
// of the cycles that one core would take.
#pragma once

#include "cpu/plan.h"

namespace jaxconv::cpu {

double block_direct(Plan& plan, const Machine& machine, int64_t threads);
double block_unpacked(Plan& plan, const Machine& machine);
double block_unpacked_dot(Plan& plan, const Machine& machine);
double block_lanewise(Plan& plan, const Machine& machine);
double block_lanewise_gradient(Plan& plan, const Machine& machine);
double block_stencil(Plan& plan, const Machine& machine);
double block_weight_gradient(Plan& plan, const Machine& machine);
double block_winograd(Plan& plan, const Machine& machine, int64_t threads);
double block_winograd_gradient(Plan& plan, const Machine& machine);
double block_int8(Plan& plan, const Machine& machine, int64_t threads);

}  // namespace jaxconv::cpu
