#pragma once

#include "core/handler.h"
#include "cpu/plan.h"

namespace jaxconv::cpu {

// What plans are made for, process-wide. Only tests change it.
struct Settings {
  Machine machine;
  std::string kernel;
};

void configure(const Settings& settings);

// What JAXCONV_CPU_ISA says. A name that is none is refused by whatever plans next.
void cap_instruction_set(std::string_view cap);

// As detected and capped, whatever was configured.
Machine this_machine();

// Process-wide, for measuring what threads gain. Zero lifts the limit.
void limit_threads(int64_t most);

// Cached. Without a number of threads, plans for all the cores.
Plan plan_for(const Problem& problem, std::optional<int64_t> threads = {});

struct Execute : DefaultStage {
  static auto bind() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }
  static void run(const Call& call, ffi::ThreadPool xla_pool);
};

}  // namespace jaxconv::cpu
