// The compiled kernels. The build generates their list from jaxconv/_core/schemes.toml.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "core/problem.h"
#include "cuda/common/scheme.h"

namespace jaxconv::cuda {

// What a kernel is built for. As in PTX, code for sm_80 runs on later GPUs, and for sm_90a on none.
struct Target {
  int architecture;
  bool is_specific;

  bool covers(int gpu) const { return is_specific ? gpu == architecture : gpu >= architecture; }
};

struct Kernel {
  const char* symbol;
  std::string_view family;
  std::string_view scheme_name;  // Empty for a kernel that is auxiliary to others.
  Scheme scheme;
  std::vector<Operation> operations;
  std::vector<Dtype> dtypes;
  Target target;
  bool keeps_float32;  // Or it rounds it to tf32.
  const unsigned char* fatbin;

  // It keeps float32 at three times the work (common/limbs.cuh), so it runs only if asked for.
  bool is_tf32x3() const { return family.find("tf32x3") != family.npos; }

  // No kernel mixes its operands' types, and each writes that type or float32. One for 8 bits
  // writes whatever such a Problem may ask for.
  bool serves(const Problem& problem) const {
    const Dtype dtype = problem.lhs_dtype;
    return std::ranges::count(operations, problem.operation) && std::ranges::count(dtypes, dtype) &&
           problem.rhs_dtype == dtype &&
           (is_quantised(dtype) || problem.result_dtype == dtype ||
            problem.result_dtype == Dtype::kFloat32);
  }
};

std::span<const Kernel> all_kernels();

// The hashes of the sources that were compiled, as JSON. See cmake/fingerprints.py.
const char* fingerprints();

// The kernel of a family without schemes, such as the one that adds up split sums.
const Kernel& auxiliary_kernel(std::string_view family);

}  // namespace jaxconv::cuda
