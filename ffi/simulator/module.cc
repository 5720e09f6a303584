#include "simulator/module.h"

#include <cstring>

#include "simulator/fault.h"
#include "simulator/syntax.h"

namespace jaxconv::simulator {
namespace {

struct FatbinHeader {
  static constexpr uint32_t kMagic = 0xba55ed50;
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t bytes;
};

struct FatbinEntry {
  static constexpr uint16_t kPtx = 1;
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t bytes;
  uint32_t compressed_bytes;
};

template <class T>
T read(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

std::vector<std::string_view> ptx_texts(const char* image) {
  if (strnlen(image, 4) < 4 || read<uint32_t>(image) != FatbinHeader::kMagic) return {image};
  const auto header = read<FatbinHeader>(image);
  std::vector<std::string_view> texts;
  for (const char *at = image + header.header_bytes, *end = at + header.bytes; at < end;) {
    const auto entry = read<FatbinEntry>(at);
    at += entry.header_bytes;
    if (entry.kind == FatbinEntry::kPtx && !entry.compressed_bytes) {
      texts.emplace_back(at, strnlen(at, entry.bytes));
    }
    at += entry.bytes;
  }
  if (texts.empty()) fail("the fatbin holds no uncompressed PTX");
  return texts;
}

std::string_view newest_ptx(const void* image, int architecture) {
  std::string_view best;
  int best_architecture = 0;
  std::string targets;
  for (std::string_view text : ptx_texts(static_cast<const char*>(image))) {
    const Target target = parse_target(text);
    targets += join({" sm_", target.architecture, target.exact ? "a" : ""});
    if (target.runs_on(architecture) && target.architecture > best_architecture) {
      best = text, best_architecture = target.architecture;
    }
  }
  if (best.empty()) fail("code for", targets, " does not run on sm_", architecture);
  return best;
}

}  // namespace

Source& Source::of(const void* image, int architecture) {
  static std::mutex mutex;
  static std::map<std::string, Source> sources;
  std::string ptx(newest_ptx(image, architecture));
  std::lock_guard lock(mutex);
  const auto [entry, fresh] = sources.try_emplace(std::move(ptx));
  if (fresh) entry->second.ptx_ = entry->first;
  return entry->second;
}

const Program& Source::kernel(const std::string& name) {
  std::lock_guard lock(mutex_);
  if (!kernels_.count(name)) kernels_.emplace(name, decode_kernel(ptx_, name));
  return kernels_.at(name);
}

}  // namespace jaxconv::simulator
