// Copies the input of a box to its patch:
//
//   int8 input ----------------------+--> slots --zip, if depthwise--> patch
//   float input --quantum, round-----+
//   padding: the zero point ---------+
//
// Every store is of whole vectors, and what it writes too much is overwritten by the next.
#pragma once

#include "cpu/kernels/int8/words.h"
#include "cpu/kernels/prefetch.h"

namespace jaxconv::cpu::JAXCONV_ISA::int8 {

// What one task reads for one chunk of its sums.
struct Window {
  Phase chunk;
  Box box;
  Range channels;
};

template <class Format>
class Stager {
 public:
  using Element = typename Format::Element;

  Stager(const Plan& plan, const Buffers& buffers)
      : operand_(plan.operands.lhs),
        input_{buffers.lhs, plan.problem.lhs_dtype, plan.problem.batch * operand_.image_elements()},
        quanta_(static_cast<const float*>(buffers.fused[kInputQuantum])),
        zero_points_(static_cast<const float*>(buffers.fused[kInputZeroPoint])),
        image_quanta_(plan.problem.fusion.per_image[kInputQuantum] ? operand_.channels : 0),
        strides_(Strides::dense(operand_.size, operand_.channels)) {}

  // The layout and the channels of the next patches.
  void select(Int8Layout& layout, Range channels) {
    layout_ = &layout;
    const int64_t run = layout.run_words(layout.taps, channels.size()) * Format::kTerms;
    const int64_t length = std::max(run, layout.pitch);
    const bool differs = zero_points_ && channels != channels_;
    channels_ = channels;
    if (!differs && length <= padded_) return;
    padded_ = length;

    repeat(zero_points_, zeros_);
    padding_.resize(length + 2 * kChannelsAtOnce);
    for (int64_t i = 0; i < layout.pitch; i += kChannelsAtOnce) {
      const float* const from = zeros_.data() + i;
      Format::store_input(padding_.data() + i,
                          to_int8({load(from), load(from + kLanes), load(from + 2 * kLanes),
                                   load(from + 3 * kLanes)}));
    }
    for (int64_t i = layout.pitch; i < length; ++i) padding_[i] = padding_[i - layout.pitch];
  }

  // Slots that hold nothing but padding, as far as a run reads.
  const Element* padding() const { return padding_.data(); }

  [[gnu::noinline]] void stage(const Window& window, char* patch) {
    const Int8Layout& layout = *layout_;
    locate(window);
    // A zip reads up to a row past its last slot.
    const int64_t slots_bytes =
        (2 * layout.columns.size() * layout.pitch + 2 * kChannelsAtOnce) * int64_t{sizeof(Element)};
    char* const slots = layout.is_depthwise ? scratch_bytes(Buffer::kSource, slots_bytes) : nullptr;
    for (int64_t image = window.box.images.begin; image < window.box.images.end; ++image) {
      if (quanta_) select_quanta(image);
      for (int64_t row : rows_) {
        const int64_t first = row < 0 ? row : row + image * strides_.image_step;
        copy_row(first, reinterpret_cast<Element*>(slots ? slots : patch));
        if (slots) zip_row(reinterpret_cast<Element*>(slots), patch);
        patch += layout.row_bytes;
      }
    }
  }

  // What `stage` would read, until there are so many lines.
  [[gnu::noinline]] void list_lines(const Window& window, int64_t most, Lines& lines) {
    locate(window);
    for (int64_t image = window.box.images.begin; image < window.box.images.end; ++image) {
      for (int64_t row : rows_) {
        for (const auto [offset, count] : columns_.list) {
          if (lines.size() >= most) return;
          if (row < 0 || offset < 0) continue;
          const int64_t first = image * strides_.image_step + row + offset;
          lines.add_rows(input_.data, input_.dtype, Range{0, window.channels.size()} + first, count,
                         columns_.step);
        }
      }
    }
  }

 private:
  static constexpr int kChannelsAtOnce = 4 * kLanes;

  // Finds the rows and the columns in the first image. A halo finds the margins by itself.
  void locate(const Window& window) {
    Phase phase{.axes = window.chunk.axes, .source = strides_};
    phase.source.origin = window.channels.begin;
    for (int i = 0; i < kMaxRank; ++i) {
      Axis& axis = phase.axes[i];
      axis.input = operand_.size[i];
      axis.padding_low += operand_.low[i] - window.box.pixels[i].begin * axis.stride;
    }
    Axis width = std::exchange(phase.axes[2], Axis{});
    if (layout_->is_in_order) width.stride = 1;
    layout_->columns.list(width, operand_.modes[2], operand_.channels, columns_);
    layout_->rows.list(phase, rows_, operand_.modes);
  }

  // The values of the selected channels in a slot, and in the slots that a vector reaches after it.
  void repeat(const float* values, std::vector<float>& to) const {
    const int64_t pitch = layout_->pitch;
    to.assign(pitch + kChannelsAtOnce, 0);
    if (!values) return;
    std::copy_n(values + channels_.begin, channels_.size(), to.data());
    for (int64_t i = 0; i < kChannelsAtOnce; ++i) to[pitch + i] = to[i];
  }

  void select_quanta(int64_t image) {
    const Range wanted = channels_ + image * image_quanta_;
    if (std::exchange(inverted_, wanted) == wanted) return;
    repeat(quanta_ + image * image_quanta_, inverses_);
    for (float& value : inverses_) value = 1 / value;
  }

  void copy_row(int64_t row, Element* to) const {
    const int64_t pitch = layout_->pitch, channels = channels_.size(), step = columns_.step;
    for (const auto [offset, count] : columns_.list) {
      if (row < 0 || offset < 0) {
        pad(count, to);
      } else if (step == pitch && channels == pitch) {
        copy({row + offset, count * pitch, 1, 0}, to);
      } else {
        copy({row + offset, channels, count, step}, to);
      }
      to += count * pitch;
    }
  }

  void pad(int64_t slots, Element* to) const {
    const int64_t pitch = layout_->pitch, channels = channels_.size();
    const Element* const from = padding_.data();
    for (; slots > 0; --slots, to += pitch) {
      for (int64_t i = 0; i < channels; i += Format::kTerms * kLanes) {
        store_words(to + i, load_as<Words>(from + i));
      }
    }
  }

  // `count` stretches of the input that lie `step` apart. Each starts a slot.
  struct Stretches {
    int64_t first, length, count, step;
  };

  void copy(Stretches from, Element* to) const {
    if (quanta_) return with_type(input_.dtype, [&]<class T>() { quantise<T>(from, to); });
    const Source input = input_;
    const int64_t pitch = layout_->pitch;
    int8_t spare[kVectorBytes];
    for (; from.count > 0; --from.count, from.first += from.step, to += pitch) {
      for (int64_t i = 0; i < from.length; i += kChannelsAtOnce) {
        Format::store_input(to + i, load_as<Bytes>(readable(input, from.first + i, spare)));
      }
    }
  }

  template <class T>
  [[gnu::noinline]] void quantise(Stretches from, Element* to) const {
    const Source input = input_;
    const int64_t pitch = layout_->pitch, advance = kChannelsAtOnce % pitch;
    const float *const inverses = inverses_.data(), *const zeros = zeros_.data();
    for (; from.count > 0; --from.count, from.first += from.step, to += pitch) {
      int64_t i = 0, channel = 0;
      const auto convert = [&]<int kVectors>(auto read) JAXCONV_INLINED {
        Vector values[kVectors];
        JAXCONV_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int64_t c = channel + v * kLanes;
          values[v] =
              multiply_add(read(from.first + i + v * kLanes), load(inverses + c), load(zeros + c));
        }
        Format::store_input(to + i, to_int8(values));
      };
      const int64_t end =
          std::min(from.length - kLanes, input.size - from.first - kChannelsAtOnce + 1);
      for (; i < end; i += kChannelsAtOnce) {
        convert.template operator()<4>([&](int64_t offset) JAXCONV_INLINED {
          return load(static_cast<const T*>(input.data) + offset);
        });
        channel += channel + advance < pitch ? advance : advance - pitch;
      }
      for (; i < from.length; i += kLanes) {
        convert.template operator()<1>([&](int64_t offset)
                                           JAXCONV_INLINED { return input.read<T>(offset); });
        if (i + kLanes < from.length) channel = (channel + kLanes) % pitch;
      }
    }
  }

  void zip_row(const Element* slots, char* to) const {
    const Int8Layout& layout = *layout_;
    const int64_t taps = layout.taps[2], width = layout.pixels[2] * layout.pitch;
    // If later taps find their words at later pixels, the first taps make the whole row.
    const bool shares = layout.word_shift < layout.pixels[2];
    const int64_t length = shares ? layout.row_bytes / kWordBytes : width;
    for (int64_t tap = 0; tap < (shares ? 1 : taps); tap += Format::kTerms) {
      const Element* from[Format::kTerms];
      for (int t = 0; t < Format::kTerms; ++t) {
        from[t] = slots + layout.slot(std::min(tap + t, taps - 1)) * layout.pitch;
      }
      for (int64_t i = 0; i < length; i += Format::kTerms * kLanes) {
        Words words[Format::kTerms];
        JAXCONV_UNROLL
        for (int t = 0; t < Format::kTerms; ++t) words[t] = load_as<Words>(from[t] + i);
        Format::zip(words);
        JAXCONV_UNROLL
        for (int v = 0; v < Format::kTerms; ++v) {
          store_words(to + (i + v * kLanes) * kWordBytes, words[v]);
        }
      }
      to += length * kWordBytes;
    }
  }

  const Operand& operand_;
  const Source input_;
  const float *const quanta_, *const zero_points_;
  const int64_t image_quanta_;  // From one image's to the next.
  const Strides strides_;

  Int8Layout* layout_ = nullptr;
  Range channels_, inverted_;
  int64_t padded_ = 0;
  std::vector<float> inverses_, zeros_;
  std::vector<Element> padding_;
  Offsets rows_;
  Streaks columns_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA::int8
