// One chunk of w, packed as a column of words for each vector of outputs.
//
// Packing also sums what a pixel of nothing but padding would: the zero point times the weights.
// The epilogue subtracts that, which is all that a zero point costs.
#pragma once

#include "cpu/kernels/int8/words.h"
#include "cpu/kernels/prefetch.h"

namespace jaxconv::cpu::JAXCONV_ISA::int8 {

struct Columns {
  const char* data;
  int64_t pitch;  // In bytes, from one vector of outputs to the next.

  Columns from(int64_t output) const { return {data + output / kLanes * pitch, pitch}; }
};

template <class Format>
class Weights {
 public:
  using Element = typename Format::Element;

  Weights(const Plan& plan, const void* w)
      : w_{w, Dtype::kInt8, plan.problem.w_elements()},
        channels_(plan.problem),
        is_depthwise_(!plan.by_group()),
        by_term_(is_depthwise_ ||
                 (plan.problem.operation == Operation::kForward && plan.bundle == 1)),
        most_outputs_(round_up(plan.block.outputs, kOutputGranule)),
        padding_sums_(scratch_bytes(Buffer::kResultSums, most_outputs_ * kWordBytes)) {}

  void clear_padding_sums() { std::memset(padding_sums_, 0, most_outputs_ * kWordBytes); }

  // The channels count across all groups. `padding` is that of the stager.
  [[gnu::noinline]] void pack(const Int8Layout& layout, const Phase& chunk, Range inputs,
                              Range outputs, const Element* padding) {
    const Point taps = sizes(chunk.axes, &Axis::kernel);
    if (is_depthwise_) inputs = {0, 1};
    run_words_ = layout.run_words(taps, inputs.size());
    words_ = layout.count_runs(taps) * run_words_;
    pitch_ = spread_pitch(round_up(words_, kLanes) * kLanes) * kWordBytes;
    data_ = scratch_bytes(Buffer::kPacked, most_outputs_ / kLanes * pitch_);
    padding_ = padding;
    layout.list_taps(chunk, inputs.size(), taps_);
    by_term_ ? pack_by_term(inputs, outputs) : pack_by_output(inputs, outputs);
  }

  Columns columns() const { return {data_, pitch_}; }
  int64_t run_words() const { return run_words_; }
  const char* padding_sums() const { return padding_sums_; }

 private:
  static constexpr int kTerms = Format::kTerms, kZipped = kTerms * kLanes;

  // A row of w holds the outputs of one term, so each word is zipped from several rows.
  void pack_by_term(Range inputs, Range outputs) {
    constexpr int64_t kWordsAtOnce = 8, kRowsAhead = kWordsAtOnce * kTerms;
    rows_.assign(words_ * kTerms + kRowsAhead, -1);
    const int64_t first = inputs.begin % channels_.inputs * channels_.input_step + outputs.begin;
    for (const auto [term, weight] : taps_) {
      for (int64_t i = 0; i < inputs.size(); ++i) {
        rows_[term + i] = weight + first + i * channels_.input_step;
      }
    }

    const Source w = w_;
    const int64_t pitch = pitch_, run_words = run_words_;
    int8_t spare[kVectorBytes];
    for (int64_t start = 0; start < words_; start += kWordsAtOnce) {
      const int64_t end = std::min(start + kWordsAtOnce, words_), start_in_run = start % run_words;
      for (int64_t column = 0; column < outputs.size(); column += kZipped) {
        char* const to = data_ + column / kLanes * pitch;
        Words sums[kTerms], padding[kTerms] = {};
        if (is_depthwise_) spread_padding(column, padding);
        JAXCONV_UNROLL
        for (int v = 0; v < kTerms; ++v) sums[v] = load_as<Words>(padding_sum(column + v * kLanes));

        const int64_t* row = rows_.data() + start * kTerms;
        for (int64_t word = start, in_run = start_in_run; word < end; ++word, row += kTerms) {
          Words words[kTerms];
          JAXCONV_UNROLL
          for (int t = 0; t < kTerms; ++t) {
            prefetch(reinterpret_cast<uintptr_t>(w.data) + row[kRowsAhead + t] + column);
            words[t] =
                row[t] < 0 ? Words{} : Format::load_weights(readable(w, row[t] + column, spare));
          }
          Format::zip(words);
          const Words in_all_lanes = broadcast_word(padding_ + in_run * kTerms);
          if (++in_run == run_words) in_run = 0;
          JAXCONV_UNROLL
          for (int v = 0; v < kTerms; ++v) {
            store_words(to + v * pitch + word * kVectorBytes, words[v]);
            Format::accumulate(sums[v], is_depthwise_ ? padding[v] : in_all_lanes, words[v]);
          }
        }
        JAXCONV_UNROLL
        for (int v = 0; v < kTerms; ++v) store_words(padding_sum(column + v * kLanes), sums[v]);
      }
    }
  }

  // Each channel's padding, in all the terms of its word.
  [[gnu::always_inline]] void spread_padding(int64_t channel, Words (&words)[kTerms]) const {
    JAXCONV_UNROLL
    for (Words& term : words) term = load_as<Words>(padding_ + channel);
    Format::zip(words);
  }

  // Gathers the terms of each output in a row, and transposes a vector's worth of such rows.
  void pack_by_output(Range inputs, Range outputs) {
    const int64_t depth = round_up(words_, kLanes), row_terms = (depth + kLanes) * kTerms;
    auto* const rows = reinterpret_cast<int8_t*>(scratch_bytes(Buffer::kStack, kLanes * row_terms));
    for (int64_t column = 0; column < outputs.size(); column += kLanes) {
      std::memset(rows, 0, kLanes * row_terms);
      for (int64_t r = 0; r < std::min<int64_t>(kLanes, outputs.size() - column); ++r) {
        gather(inputs, outputs.begin + column + r, rows + r * row_terms);
      }
      char* const to = data_ + column / kLanes * pitch_;
      for (int64_t word = 0; word < depth; word += kLanes) {
        Vector square[kLanes];
        JAXCONV_UNROLL
        for (int r = 0; r < kLanes; ++r) {
          square[r] = Vector(Format::load_weights(rows + r * row_terms + word * kTerms));
        }
        transpose(square);
        JAXCONV_UNROLL
        for (int r = 0; r < kLanes; ++r)
          store_words(to + (word + r) * kVectorBytes, Words(square[r]));
      }
      Words sums = load_as<Words>(padding_sum(column));
      for (int64_t run = 0; run < words_; run += run_words_) {
        for (int64_t i = 0; i < run_words_; ++i) {
          Format::accumulate(sums, broadcast_word(padding_ + i * kTerms),
                             load_as<Words>(to + (run + i) * kVectorBytes));
        }
      }
      store_words(padding_sum(column), sums);
    }
  }

  // In a bundle, only the inputs of the output's own group have weights.
  void gather(Range inputs, int64_t output, int8_t* row) const {
    const int64_t group = output / channels_.outputs, step = channels_.input_step;
    const Range own = intersect(inputs, Range{0, channels_.inputs} + group * channels_.inputs);
    if (own.empty()) return;
    const int8_t* const first =
        static_cast<const int8_t*>(w_.data) +
        channels_.weight(group, own.begin % channels_.inputs, output % channels_.outputs);
    for (const auto [term, weight] : taps_) {
      int8_t* const to = row + term + own.begin - inputs.begin;
      if (step == 1) {
        std::memcpy(to, first + weight, own.size());
      } else {
        for (int64_t i = 0; i < own.size(); ++i) to[i] = first[weight + i * step];
      }
    }
  }

  char* padding_sum(int64_t output) const { return padding_sums_ + output * kWordBytes; }

  const Source w_;
  const Channels channels_;
  const bool is_depthwise_, by_term_;
  const int64_t most_outputs_;
  char* const padding_sums_;

  char* data_ = nullptr;
  int64_t run_words_ = 0, words_ = 0, pitch_ = 0;
  const Element* padding_ = nullptr;
  std::vector<TapTerms> taps_;
  Offsets rows_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA::int8
