// Hands an operand to a macrokernel as a plain tensor, whatever is fused on its way in:
//
//   operand --steps--+--margins--> patch, in the second cache     for windows that overlap
//   state -----------+
//
//   operand --steps--> tile, in the first cache, or kept          for a 1x1 layer
#pragma once

#include "cpu/kernels/load_steps.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Loader {
 public:
  enum Side { kLhs, kRhs };

  [[gnu::noinline]] Loader(const Plan& plan, Side side, const Buffers& buffers,
                           const CallSums& sums)
      : operand_(side == kLhs ? plan.operands.lhs : plan.operands.rhs),
        buffer_(side == kLhs ? Buffer::kLhsPatch : Buffer::kRhsPatch),
        given_{side == kLhs ? buffers.lhs : buffers.rhs, plan.problem.lhs_dtype,
               plan.problem.batch * operand_.image_elements()},
        kept_(operand_.is_kept
                  ? buffers
                        .fused[operand_.role == Operand::Role::kInput ? kKeptInput : kKeptCotangent]
                  : nullptr),
        whole_{kept_ ? kept_ : given_.data, given_.dtype, given_.size},
        state_(buffers.fused[kState]),
        steps_(plan.problem, operand_, given_.data, buffers),
        images_(operand_.image_elements()),
        totals_(sums.of_cotangent) {}

  const Operand& operand() const { return operand_; }

  // Valid until the next one. A partner must follow the patch in the buffer.
  [[gnu::noinline]] Loaded load(const Patch& patch, Range channels,
                                const Patch* partner = nullptr) {
    if (!patch.is_staged()) return {whole_};
    const Source staged = reserve((partner ? *partner : patch).end());
    for (const Patch* one : {&patch, partner}) {
      if (one) fill(*one, channels, const_cast<void*>(staged.data));
    }
    return {staged, channels.begin};
  }

  // What loading a patch will read. Rows are its offsets, which serve if it is read in place.
  [[gnu::noinline]] void list_lines(const Patch& patch, std::span<const int64_t> rows,
                                    Range channels, Lines& lines) const {
    if (!patch.is_staged()) return lines.add(whole_.data, whole_.dtype, rows, channels);
    const void* const second = operand_.changes_in_patches() ? steps_.second() : nullptr;
    for (const Copy& copy : patch.copies()) {
      for (const void* tensor : {copy.from_state ? state_ : whole_.data, second}) {
        if (!tensor) continue;
        lines.add_rows(tensor, whole_.dtype, channels + copy.from, copy.pixels, operand_.channels);
      }
    }
  }

  // From here on, `take` and `sweep` also keep and sum what they make. One task owns each pixel.
  void own(const Box& box, Range channels) {
    owns_ = true;
    if (operand_.is_summed) totals_.start(box, channels);
  }
  void release() {
    if (std::exchange(owns_, false) && operand_.is_summed) totals_.finish();
  }

  // Takes some channels of up to kTileRows pixels through the steps, and says where they are now.
  [[gnu::noinline]] Source take(std::span<const int64_t> pixels, Range channels, int64_t* rows) {
    const int64_t pitch = spread_pitch(channels.size());
    const bool keeps = owns_ && kept_;
    const Source target = keeps ? whole_ : reserve(kTileRows * pitch);
    for (size_t r = 0; r < pixels.size(); ++r) {
      rows[r] = keeps ? pixels[r] + channels.begin : r * pitch;
    }
    for (size_t first = 0; first < pixels.size();) {
      // Within an image, the pixels of a 1x1 layer are one row.
      const auto [image, count] = images_.first_run(pixels.subspan(first), kTileRows);
      convert(image, pixels[first], count, channels, at(target.data, rows[first]),
              keeps ? operand_.channels : pitch);
      first += count;
    }
    return target;
  }

  // What `take` will touch.
  [[gnu::noinline]] void list_lines(std::span<const int64_t> pixels, Range channels,
                                    Lines& lines) const {
    const void* const kept = owns_ ? kept_ : nullptr;
    for (const void* tensor : {given_.data, steps_.second(), kept}) {
      if (tensor) lines.add(tensor, given_.dtype, pixels, channels);
    }
  }

  // Takes a box of pixels, counted along one axis, through the steps.
  void sweep(const Box& box, Range channels) {
    constexpr int64_t kElementsAtOnce = 2048;  // They are summed from the first cache.
    const int64_t most = ceil_div(kElementsAtOnce, channels.size());
    const Range pixels = box.pixels.back();
    void* const buffer = kept_ ? nullptr : at(reserve(most * channels.size()).data, 0);
    own(box, channels);
    for (int64_t image = box.images.begin; image < box.images.end; ++image) {
      for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += most) {
        const int64_t first = image * operand_.image_elements() + pixel * operand_.channels;
        convert(image, first, std::min(most, pixels.end - pixel), channels,
                kept_ ? at(kept_, first + channels.begin) : buffer,
                kept_ ? operand_.channels : channels.size());
      }
    }
    release();
  }

 private:
  void* at(const void* tensor, int64_t offset) const {
    return static_cast<char*>(const_cast<void*>(tensor)) + offset * size_of(given_.dtype);
  }

  // With room for the whole vectors that the microkernels read at its end.
  Source reserve(int64_t elements) const {
    elements += kDiagonalsAtOnce * kLanes;
    const int64_t floats = ceil_div(elements * size_of(given_.dtype), int64_t{sizeof(float)});
    return {scratch(buffer_, floats), given_.dtype, elements};
  }

  [[gnu::noinline]] void fill(const Patch& patch, Range channels, void* buffer) {
    for (const Copy& copy : patch.copies()) {
      void* const to = at(buffer, copy.to);
      if (operand_.changes_in_patches() && !copy.from_state) {
        steps_.apply(copy.image, copy.from, copy.pixels, channels, to, patch.pitch());
      } else {
        duplicate(at(copy.from_state ? state_ : whole_.data, copy.from + channels.begin),
                  {copy.pixels, channels.size(), operand_.channels, patch.pitch()}, to);
      }
    }
  }

  void duplicate(const void* from, Stretches stretches, void* to) const {
    if (stretches.are_adjacent()) stretches.length *= std::exchange(stretches.rows, 1);
    constexpr int64_t kRowsAhead = 8;
    for (int64_t row = 0; row < stretches.rows; ++row) {
      if (const int64_t ahead = (row + kRowsAhead) * stretches.from_pitch; stretches.rows > 1) {
        prefetch(from, given_.dtype, {&ahead, 1}, {0, stretches.length});
      }
      std::memcpy(at(to, row * stretches.to_pitch), at(from, row * stretches.from_pitch),
                  stretches.length * size_of(given_.dtype));
    }
  }

  [[gnu::noinline]] void convert(int64_t image, int64_t first, int64_t count, Range channels,
                                 void* to, int64_t pitch) {
    steps_.apply(image, first, count, channels, to, pitch);
    if (!owns_ || !operand_.is_summed) return;
    with_type(given_.dtype, [&]<class T>() {
      float* const totals = totals_.row(image, kFirstSum);
      for (int64_t i = 0; i < channels.size(); i += kLanes) {
        const SomeLanes lanes(channels.size() - i);
        Vector sum{};
        for (int64_t r = 0; r < count; ++r) sum += lanes.load(static_cast<T*>(to) + r * pitch + i);
        add_to(totals + i, sum);
      }
    });
  }

  const Operand& operand_;
  const Buffer buffer_;
  const Source given_;
  const void* const kept_;
  const Source whole_;  // The operand as patches read it: past the steps, if they were kept.
  const void* const state_;
  LoadSteps steps_;
  Images images_;
  ChannelSums totals_;
  bool owns_ = false;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
