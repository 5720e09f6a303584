// From what cuModuleLoadData takes to decoded kernels. Each text is kept, and decoded, only once.
#pragma once

#include <map>
#include <mutex>

#include "simulator/program.h"

namespace jaxconv::simulator {

class Source {
 public:
  // `image` is PTX text, or a fatbin that holds PTX uncompressed.
  static Source& of(const void* image, int architecture);

  const Program& kernel(const std::string& name);

 private:
  std::string_view ptx_;
  std::mutex mutex_;
  std::map<std::string, Program> kernels_;
};

}  // namespace jaxconv::simulator
