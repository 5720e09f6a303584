// The compiled kernels. The build generates their list from jaxconv/_core/schemes.toml.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "cuda/common/scheme.h"

namespace jaxconv::cuda {

struct Kernel {
  const char* symbol;
  std::string_view family;
  std::string_view scheme_name;  // Empty for a kernel that is auxiliary to others.
  Scheme scheme;
  std::vector<Operation> operations;
  std::vector<Dtype> dtypes;
  bool hopper_only;
  const unsigned char* fatbin;

  bool serves(Operation operation, Dtype dtype) const {
    return std::ranges::count(operations, operation) && std::ranges::count(dtypes, dtype);
  }
};

std::span<const Kernel> all_kernels();

// The hashes of the sources that were compiled, as JSON. See cmake/fingerprints.py.
const char* fingerprints();

// The kernel of a family without schemes, such as the one that adds up split sums.
const Kernel& auxiliary_kernel(std::string_view family);

}  // namespace jaxconv::cuda
