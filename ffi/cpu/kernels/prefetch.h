// Hardware prefetchers follow long streams, but tensors are read here in short, scattered rows.
#pragma once

#include "cpu/kernels/target.h"

namespace jaxconv::cpu::JAXCONV_ISA {

inline constexpr int kCacheLine = 64;

// Whether the hardware's prefetcher follows pixels that are read a column at a time: if a few lines
// hold them all, or if each has a page nearly to itself.
inline bool hardware_follows(int64_t pixel_bytes) {
  return pixel_bytes <= 4 * kCacheLine || pixel_bytes > 3072;
}

// Rows so short would take longer to list than to wait for.
inline bool shares_lines(int64_t row_bytes) { return row_bytes < kCacheLine / 2; }

JAXCONV_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Cache lines that a microkernel asks for one at a time, as it goes. A burst of prefetches would
// stall it for as long as the loads that they replace.
struct Queue {
  const uintptr_t *next = nullptr, *end = nullptr;

  [[gnu::always_inline]] void ask() {
    if (next != end) prefetch(*next++);
  }
  [[gnu::always_inline]] void ask(int64_t most) {
    for (const uintptr_t* last = next + std::min(most, end - next); next != last;)
      prefetch(*next++);
  }
};

// The lines of a queue. They need not exist.
class Lines {
 public:
  void clear() { size_ = taken_ = 0; }
  int64_t size() const { return size_; }
  Queue all() const { return {lines_.data(), lines_.data() + size_}; }

  void add(uintptr_t first, int64_t bytes) {
    const int64_t count = ceil_div(bytes, kCacheLine);
    uintptr_t* const to = grow(count);
    for (int64_t i = 0; i < count; ++i) to[i] = first + i * kCacheLine;
  }

  void add(Queue others, uintptr_t shift) {
    std::transform(others.next, others.end, grow(others.end - others.next),
                   [=](uintptr_t line) { return line + shift; });
  }

  // Some elements from each of `rows` on. Rows of zeros are skipped.
  void add(const void* tensor, Dtype dtype, std::span<const int64_t> rows, Range elements) {
    const int64_t size = size_of(dtype), bytes = elements.size() * size;
    if (rows.empty() || shares_lines(bytes)) return;
    const uintptr_t first = reinterpret_cast<uintptr_t>(tensor) + elements.begin * size;
    const int64_t count = std::ssize(rows);
    if (rows[0] >= 0 && rows.back() - rows[0] == (count - 1) * elements.size()) {
      return add(first + rows[0] * size, count * bytes);
    }
    uintptr_t* to = grow(count * ceil_div(bytes, kCacheLine));
    for (int64_t row : rows) {
      if (row < 0) continue;
      const uintptr_t start = first + row * size;
      for (uintptr_t line = start; line < start + bytes; line += kCacheLine) {
        *to++ = line;
        asm("" : "+r"(line));  // Too few for a vector loop to pay.
      }
    }
    size_ = to - lines_.data();
  }

  // Some elements, and the same again in each of the next rows, `count` in all.
  void add_rows(const void* tensor, Dtype dtype, Range elements, int64_t count, int64_t pitch) {
    const int64_t size = size_of(dtype), bytes = elements.size() * size;
    const uintptr_t first = reinterpret_cast<uintptr_t>(tensor) + elements.begin * size;
    if (pitch == elements.size()) return add(first, count * bytes);
    for (int64_t row = 0; row < count && !shares_lines(bytes); ++row) {
      add(first + row * pitch * size, bytes);
    }
  }

  // Hands the lines out in equal shares.
  Queue take_share(int64_t shares) {
    const int64_t first = taken_;
    taken_ = std::min(size_, first + ceil_div(size_, shares));
    return {lines_.data() + first, lines_.data() + taken_};
  }

 private:
  uintptr_t* grow(int64_t count) {
    size_ += count;
    if (size_ > std::ssize(lines_)) [[unlikely]] {
      lines_.resize(2 * size_);
    }
    return lines_.data() + size_ - count;
  }

  std::vector<uintptr_t> lines_;
  int64_t size_ = 0, taken_ = 0;
};

// Asks for some elements from each of `rows` on. They need not exist, and rows of zeros are
// skipped.
JAXCONV_INLINE void prefetch(const void* tensor, Dtype dtype, std::span<const int64_t> rows,
                             Range elements) {
  const int64_t size = size_of(dtype), bytes = elements.size() * size;
  for (int64_t row : rows) {
    if (row < 0) continue;
    const uintptr_t first = reinterpret_cast<uintptr_t>(tensor) + (row + elements.begin) * size;
    for (int64_t byte = 0; byte < bytes; byte += kCacheLine) prefetch(first + byte);
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
