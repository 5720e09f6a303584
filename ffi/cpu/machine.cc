#include "cpu/machine.h"

#include <algorithm>

#include "core/error.h"

#ifdef _WIN32
#define NOMINMAX 1
#include <windows.h>
#else
#include <unistd.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif
#if defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif
#ifdef JAXCONV_X86_VARIANTS
#include <cpuid.h>
#endif
#if defined(__linux__) && defined(JAXCONV_X86_VARIANTS) && !defined(JAXCONV_EMULATE_AVX512)
#define JAXCONV_DETECTS_AMX
#include <sys/syscall.h>
#endif

namespace jaxconv::cpu {

// Defined by the builds of kernels/variant.cc.
extern const Variant baseline_variant, avx2_variant, avx512_variant;

namespace {

constexpr std::array<std::string_view, 6> kWidestFirst{"amx",      "avx512_bf16", "avx512",
                                                       "avx_vnni", "avx2",        "baseline"};

#ifdef JAXCONV_DETECTS_AMX
// From Linux's asm/prctl.h, which has them only since 5.16.
constexpr int kGetSupportedState = 0x1021, kRequestState = 0x1023, kAmxState = 18;

bool has_amx() {
  unsigned eax, ebx, ecx, edx;
  uint64_t supported = 0;
  constexpr unsigned kBfloat16AndInt8 = 1 << 22 | 1 << 25;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && !(~edx & kBfloat16AndInt8) &&
         syscall(SYS_arch_prctl, kGetSupportedState, &supported) == 0 && supported >> kAmxState & 1;
}

bool request_amx() { return syscall(SYS_arch_prctl, kRequestState, kAmxState) == 0; }
#else
[[maybe_unused]] bool has_amx() { return false; }
bool request_amx() { return false; }
#endif

#ifdef JAXCONV_X86_VARIANTS
bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  constexpr unsigned kAvxVnni = 1 << 4;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnni);
}
#endif

bool has_neon_dot_product() {
#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kDotProduct = 1 << 20;  // HWCAP_ASIMDDP, which old headers lack.
  return getauxval(AT_HWCAP) & kDotProduct;
#else
  return false;
#endif
}

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef JAXCONV_X86_VARIANTS
  // Every processor with AVX2 and FMA also has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef JAXCONV_EMULATE_AVX512
  const bool avx512 = true, vnni = true, bf16 = true;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
#endif
  if (vnni && bf16 && has_amx()) sets.push_back({"amx", &avx512_variant, true, true, true});
  if (bf16) sets.push_back({"avx512_bf16", &avx512_variant, vnni, true});
  if (avx512) sets.push_back({"avx512", &avx512_variant, vnni});
  if (avx2 && has_avx_vnni()) sets.push_back({"avx_vnni", &avx2_variant, true});
  if (avx2) sets.push_back({"avx2", &avx2_variant, false});
#endif
  sets.push_back({"baseline", &baseline_variant, has_neon_dot_product()});
  return sets;
}

// AMD's processors multiply pairs at twice the rate of float32, but recent ones from Intel at half.
bool pairs_are_faster() {
#if defined(JAXCONV_X86_VARIANTS) && !defined(JAXCONV_EMULATE_AVX512)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Zero or less if the system does not say.
int64_t cache_bytes([[maybe_unused]] int level) {
#if defined(__APPLE__)
  int64_t bytes = 0;
  size_t size = sizeof bytes;
  sysctlbyname(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize", &bytes, &size, nullptr, 0);
  return bytes;
#elif defined(_WIN32)
  DWORD size = 0;
  GetLogicalProcessorInformation(nullptr, &size);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(size / sizeof parts[0]);
  if (!GetLogicalProcessorInformation(parts.data(), &size)) return 0;
  const auto cache = std::ranges::find_if(parts, [&](const auto& part) {
    return part.Relationship == RelationCache && part.Cache.Level == level &&
           part.Cache.Type != CacheInstruction;
  });
  return cache == parts.end() ? 0 : cache->Cache.Size;
#elif defined(_SC_LEVEL2_CACHE_SIZE)
  return sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#else
  return 0;
#endif
}

// Not std::thread::hardware_concurrency, which may count only those that this process may use.
int64_t count_cores() {
#ifdef _WIN32
  return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
#else
  return sysconf(_SC_NPROCESSORS_CONF);
#endif
}

}  // namespace

bool InstructionSet::may_use_pairs() const {
  if (!amx) return pairs;
  static const bool is_granted = request_amx();
  return is_granted;
}

Products InstructionSet::int8_products() const {
  if (!bytes) return Products::kWidened;
  return amx && may_use_pairs() ? Products::kMatrices : Products::kBytes;
}

const std::vector<InstructionSet>& instruction_sets() {
  static const auto sets = detect_instruction_sets();
  return sets;
}

InstructionSet choose_instruction_set(std::string_view cap) {
  if (cap.empty() && instruction_sets()[0].amx) cap = "amx";
  if (cap.empty()) cap = pairs_are_faster() ? "avx512_bf16" : "avx512";
  const auto rank = [](std::string_view name) { return std::ranges::find(kWidestFirst, name); };
  require(rank(cap) != kWidestFirst.end(), "JAXCONV_CPU_ISA is '", cap,
          "'; set it to amx, avx512_bf16, avx512, avx_vnni, avx2 or baseline, or unset it");
  return *std::ranges::find_if(
      instruction_sets(), [&](const InstructionSet& set) { return rank(set.name) >= rank(cap); });
}

Machine detect_machine(std::string_view cap) {
  constexpr int64_t kKiB = 1024;
  const int64_t l2_bytes = cache_bytes(2);
  // A larger second level is shared by several cores or hardware threads.
  return {.isa = choose_instruction_set(cap),
          .l1_bytes = std::clamp(cache_bytes(1), 32 * kKiB, 128 * kKiB),
          .l2_bytes = l2_bytes > 0 ? std::clamp(l2_bytes, 256 * kKiB, 1024 * kKiB) : 512 * kKiB,
          .cores = std::max<int64_t>(count_cores(), 1)};
}

}  // namespace jaxconv::cpu
