#include "cuda/families/thin/term_order.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace jaxconv::cuda {
namespace {

constexpr int kBanks = 32, kWordBytes = 4;

// Lanes that read the same word share a pass; other words of the same bank each take their own.
int count_conflicts(std::span<const int> terms, std::span<const int> offsets,
                    const GatherPattern& pattern) {
  int conflicts = 0;
  for (const std::vector<int>& windows : pattern.windows) {
    std::array<int, kBanks> words, depths{};
    auto end = words.begin();
    for (int term : terms) {
      for (int window : windows) {
        const int word = (window + offsets[term]) / kWordBytes;
        if (std::find(words.begin(), end, word) == end) *end++ = word, ++depths[word % kBanks];
      }
    }
    conflicts += std::max(std::ranges::max(depths) - 1, 0);
  }
  return conflicts;
}

}  // namespace

TermOrder order_terms(std::span<const int> offsets, const GatherPattern& pattern, int loads) {
  std::vector<int> left(offsets.size());
  std::iota(left.begin(), left.end(), 0);
  TermOrder order;
  for (int later = loads - 1; later >= 0; --later) {
    std::vector<int> load;
    while (std::ssize(load) < pattern.terms && !left.empty()) {
      // The first term that adds no conflict, or else the first, if later loads have no room.
      const int before = count_conflicts(load, offsets, pattern);
      auto next = std::ranges::find_if(left, [&, longer = load](int term) mutable {
        longer.resize(load.size() + 1);
        longer.back() = term;
        return count_conflicts(longer, offsets, pattern) == before;
      });
      if (next == left.end()) {
        if (!load.empty() && std::ssize(left) <= later * pattern.terms) break;
        next = left.begin();
      }
      load.push_back(*next);
      left.erase(next);
    }
    order.conflicts += count_conflicts(load, offsets, pattern);
    load.resize(pattern.terms, load.empty() ? ~0 : ~load[0]);
    order.terms.insert(order.terms.end(), load.begin(), load.end());
  }
  return order;
}

}  // namespace jaxconv::cuda
