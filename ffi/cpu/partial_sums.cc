#include "cpu/partial_sums.h"

#include "cpu/geometry.h"
#include "cpu/threads.h"

namespace jaxconv::cpu {
namespace {

constexpr int64_t kChannelsAtOnce = 64;

// Fewer floats are added up sooner than a thread wakes.
constexpr int64_t kFloatsWorthSharing = 1 << 17;

// The slots of one total, from the first of some channels on.
struct Slots {
  const float* first;
  int64_t count, pitch, row_pitch;

  const float* row(int64_t slot, SumsRow row) const {
    return first + slot * pitch + row * row_pitch;
  }
};

}  // namespace

int64_t workspace_floats(const Buffers& buffers) {
  const bool aligned = reinterpret_cast<uintptr_t>(buffers.workspace) % alignof(float) == 0 &&
                       buffers.workspace_bytes % alignof(float) == 0;
  return aligned ? buffers.workspace_bytes / sizeof(float) : 0;
}

PartialSums::PartialSums(const SumsLayout& layout, Buffers& buffers) : layout_(layout) {
  if (layout.floats() == 0 || workspace_floats(buffers) < layout.floats()) {
    heap_.resize(layout.floats());
    data_ = heap_.data();
    return;
  }
  data_ = static_cast<float*>(buffers.workspace);
  buffers.workspace = data_ + layout.floats();
  buffers.workspace_bytes -= layout.floats() * sizeof(float);
}

// Calls body(slots, where their totals go in a result, how many channels they have).
void PartialSums::for_each_total(const Pool& pool, auto body) const {
  const int64_t totals = layout_.per_image ? layout_.image_blocks : 1, all = layout_.channels;
  const int64_t count = layout_.image_blocks / totals * layout_.places;
  const Pool team{std::min(pool.threads, 1 + layout_.floats() / kFloatsWorthSharing),
                  pool.schedule};
  team.share(totals * ceil_div(all, kChannelsAtOnce), [&](Tasks& tasks) {
    while (const auto task = tasks.next()) {
      BlockIndex index(*task);
      const Range channels = index.take(all, kChannelsAtOnce);
      const int64_t total = index.take(totals);
      body(Slots{slot(total, 0) + channels.begin, count, layout_.rows * all, all},
           total * all + channels.begin, channels.size());
    }
  });
}

void PartialSums::add_up(void* first, void* second, const Pool& pool) const {
  for_each_total(pool, [&](const Slots& slots, int64_t offset, int64_t channels) {
    for (const auto& [row, result] : {std::pair{kFirstSum, first}, {kSecondSum, second}}) {
      if (!result) continue;
      double sums[kChannelsAtOnce] = {};
      for (int64_t slot = 0; slot < slots.count; ++slot) {
        for (int64_t c = 0; c < channels; ++c) sums[c] += slots.row(slot, row)[c];
      }
      std::copy_n(sums, channels, static_cast<float*>(result) + offset);
    }
  });
}

// Moves every slot's sums to the centre of the first, in double precision.
void PartialSums::merge_statistics(void* mean, void* variance, const Pool& pool) const {
  for_each_total(pool, [&](const Slots& slots, int64_t offset, int64_t channels) {
    const float* const centre = slots.row(0, kCentre);
    double counts[kChannelsAtOnce] = {}, sums[kChannelsAtOnce] = {}, squares[kChannelsAtOnce] = {};
    for (int64_t slot = 0; slot < slots.count; ++slot) {
      for (int64_t c = 0; c < channels; ++c) {
        const double count = slots.row(slot, kCount)[c], sum = slots.row(slot, kFirstSum)[c];
        const double move = double(slots.row(slot, kCentre)[c]) - centre[c];
        counts[c] += count;
        sums[c] += sum + count * move;
        squares[c] += slots.row(slot, kSecondSum)[c] + move * (2 * sum + count * move);
      }
    }
    for (int64_t c = 0; c < channels; ++c) {
      const double distance = sums[c] / counts[c];
      static_cast<float*>(mean)[offset + c] = centre[c] + distance;
      // This way round, it passes NaN on.
      static_cast<float*>(variance)[offset + c] =
          std::max(squares[c] / counts[c] - distance * distance, 0.0);
    }
  });
}

void CallSums::write(const Buffers& buffers, const Pool& pool) const {
  const auto& fused = buffers.fused;
  if (fused[kBiasGradient]) of_cotangent.add_up(fused[kBiasGradient], nullptr, pool);
  if (fused[kShiftGradient]) of_result.add_up(fused[kShiftGradient], fused[kScaleGradient], pool);
  if (fused[kMean]) of_result.merge_statistics(fused[kMean], fused[kVariance], pool);
}

}  // namespace jaxconv::cpu
