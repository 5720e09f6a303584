// Finds block sizes, given an estimate of what each choice costs.
#pragma once

#include <cmath>

#include "cpu/plan.h"

namespace jaxconv::cpu {

// The size of the fewest equal blocks, of at most `limit` if the granule allows, that cover `size`.
inline int64_t even_block(int64_t size, int64_t limit, int64_t granule = 1) {
  const int64_t blocks = ceil_div(size, std::max(limit / granule * granule, granule));
  return std::min(size, round_up(ceil_div(size, blocks), granule));
}

struct Estimate {
  double tasks;
  double task_cycles;
  double cache_share = 0;  // A block fits if this is at most one.
  double mean_task = 1;    // As a share of the longest, whose cycles those are.

  double cycles() const { return tasks * task_cycles; }
  // Threads never start and run in step, so a fraction of a task is lost even in full rounds.
  double cycles_on(int64_t threads) const {
    const double rounds = std::ceil(tasks / threads);
    return (1 + (rounds - 1) * mean_task + (threads > 1 ? 0.5 : 0)) * task_cycles;
  }
};

inline std::array<int64_t*, 9> axes_of(Block& block) {
  return {&block.images,  &block.pixels[0], &block.pixels[1], &block.pixels[2], &block.taps[0],
          &block.taps[1], &block.taps[2],   &block.inputs,    &block.outputs};
}

// A greedy search that cuts one axis at a time.
class Search {
 public:
  // Blocks are multiples of the granule, or whole axes.
  Search(const Block& whole, const Block& granule, const Block& start)
      : whole_(whole), granule_(granule), block_(start) {}
  Search(const Block& whole, const Block& granule) : Search(whole, granule, whole) {}

  // Takes the cuts that free the most cache for the least time, until the block fits.
  void fit(auto estimate) {
    for (Estimate now = estimate(block_); now.cache_share > 1; now = estimate(block_)) {
      const bool found = cut(kCoarse, INFINITY, [&](const Block& block) -> double {
        const Estimate next = estimate(block);
        const double freed = 1 - next.cache_share / now.cache_share;
        // Among cuts that cost nothing, the one that frees the most wins.
        const double cost = next.cycles() / now.cycles() - 1 + 1e-4;
        return freed > 0 ? cost / freed : INFINITY;
      });
      if (!found) break;
    }
  }

  // Goes on cutting for as long as that saves time, by giving more threads a task.
  void spread(auto cycles) {
    while (cut(kCoarse, 0.995 * cycles(block_), cycles)) {
    }
    // Coarse cuts pass over the sizes whose tasks just fill the last round of many threads.
    while (cut(kFine, 0.97 * cycles(block_), cycles)) {
    }
  }

  // Returns the cycles of one core. The taps stay as the cache has them.
  double fit_and_spread(auto estimate, const Machine& machine, int64_t threads) {
    fit(estimate);
    const double cycles = estimate(block_).cycles();
    threads = machine.threads_worth_waking(cycles, threads);
    granule_.taps = whole_.taps;
    spread([&](const Block& block) { return estimate(block).cycles_on(threads); });
    return cycles;
  }

  const Block& block() const { return block_; }

 private:
  // What a cut may leave of a block, in 24ths.
  static constexpr int kCoarse[] = {16, 12};
  static constexpr int kFine[] = {23, 22, 21, 20, 19, 18, 17, 16, 15, 14, 13, 12, 11, 10, 9, 8, 6};

  // Makes the cut with the lowest score, if that is below `best`.
  bool cut(std::span<const int> shares, double best, auto score) {
    const Block start = block_;
    bool found = false;
    for (size_t axis = 0; axis < axes_of(block_).size(); ++axis) {
      int64_t tried = *axes_of(whole_)[axis];
      for (int share : shares) {
        Block trial = start;
        int64_t& size = *axes_of(trial)[axis];
        // Rounding down would turn one block into three, where two are wanted.
        const int64_t granule = *axes_of(granule_)[axis];
        const int64_t limit = std::min(round_up(ceil_div(size * share, 24), granule), size - 1);
        const int64_t smaller = even_block(*axes_of(whole_)[axis], limit, granule);
        if (smaller >= std::min(size, tried)) continue;
        size = tried = smaller;
        if (const double value = score(trial); value < best) {
          best = value, block_ = trial, found = true;
        }
      }
    }
    return found;
  }

  Block whole_, granule_, block_;
};

// Blocks a weight gradient, and splits its sum if that gives more threads a task.
double fit_and_split(Plan& plan, const Machine& machine, Search& search, auto estimate,
                     auto pixel_blocks) {
  const Problem& problem = plan.problem;
  search.fit(estimate);
  const double cycles = estimate(search.block()).cycles();
  const int64_t threads = machine.threads_worth_waking(cycles, machine.cores);

  // Each split of the pixels makes more tasks, but writes a copy of dw that must be added up.
  constexpr int64_t kMaxWorkspaceBytes = 64 << 20;
  const auto best_split = [&](const Block& block) {
    const Estimate unsplit = estimate(block);
    const int64_t most = std::min<int64_t>(
        {pixel_blocks(block), 8 * threads, kMaxWorkspaceBytes / 4 / problem.w_elements()});
    std::pair<double, int64_t> best{unsplit.cycles_on(threads), 1};
    for (int64_t splits = 2; splits <= most; splits += ceil_div(splits, 8)) {
      const double part = double(ceil_div(pixel_blocks(block), splits)) / pixel_blocks(block);
      const Estimate split{unsplit.tasks * splits, unsplit.task_cycles * part};
      const double add_up = 4.0 * splits * problem.w_elements() / threads + machine.wake_cycles / 2;
      best = std::min(best, {split.cycles_on(threads) + add_up, splits});
    }
    return best;
  };
  search.spread([&](const Block& block) { return best_split(block).first; });
  plan.block = search.block();
  plan.splits = best_split(plan.block).second;
  return cycles;
}

}  // namespace jaxconv::cpu
