// Depthwise layers with few taps, and small groups with as many inputs as outputs. They have little
// arithmetic for each byte, so they make one pass over memory and copy nothing but the weights:
//
//   source --six pixels, in place--+
//                                  +--lane by lane--> sums --epilogue--> result
//   w ------diagonals--------------+
//
//   x ------five taps, in place----+
//                                  +--lane by lane--> diagonals -------> dw
//   dy -----in place---------------+
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/lanewise_products.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Whether the vectors that cover some channels of a pixel pass the end of the tensor.
inline bool overruns(const Source& tensor, int64_t pixel, Range channels) {
  return pixel + channels.begin + round_up(channels.size(), kDiagonalsAtOnce * kLanes) >
         tensor.size;
}

// The valid taps of some pixels: where each reads the source, and where it lies in the diagonals.
class Taps {
 public:
  Taps(const Source& source, const Diagonals& diagonals) : source_(source), diagonals_(diagonals) {}

  // Calls body(some pixels) for up to `most` at a time of one run, with its valid taps here.
  void for_each_batch(const Phase& phase, const PixelList& pixels, Range channels, int64_t most,
                      auto body) {
    for (Range same{0, 0}; same.end < pixels.size();) {
      same = {same.end, pixels.end_of_run(same.end)};
      select(phase, pixels.valid_taps(same.begin), channels);
      for (int64_t i = same.begin; i < same.end; i += most) {
        body(Range{i, std::min(i + most, same.end)});
      }
    }
  }

  std::span<const Step> steps() const { return steps_; }

  bool overrun(int64_t first_input) const {
    return !steps_.empty() && overruns(source_, first_input + steps_.back().row, channels_);
  }

  // What pixels with these taps will read for the first time.
  void list_lines(std::span<const int64_t> sources, Lines& lines) const {
    for (Range elements : unseen_) lines.add(source_.data, source_.dtype, sources, elements);
  }

 private:
  void select(const Phase& phase, const Ranges& valid_taps, Range channels) {
    channels_ = channels;
    steps_.clear();
    unseen_.clear();
    const auto& [depth, height, width] = phase.axes;
    for (int64_t d = valid_taps[0].begin; d < valid_taps[0].end; ++d) {
      for (int64_t h = valid_taps[1].begin; h < valid_taps[1].end; ++h) {
        for (int64_t w = valid_taps[2].begin; w < valid_taps[2].end; ++w) {
          const int64_t row = phase.source.at(distance(phase.axes, valid_taps, {d, h, w}));
          steps_.push_back({row, int32_t(diagonals_.place_of(phase.weights.at({d, h, w}))), 1});
          // The others have been read for the pixel above, or for the one before.
          if (h + height.stride >= valid_taps[1].end && w + width.stride >= valid_taps[2].end) {
            add_unseen(channels + row);
          }
        }
      }
    }
  }

  void add_unseen(Range elements) {
    if (unseen_.empty() || unseen_.back().end != elements.begin) unseen_.push_back(elements);
    unseen_.back().end = elements.end;
  }

  const Source& source_;
  const Diagonals& diagonals_;
  Range channels_;
  std::vector<Step> steps_;
  std::vector<Range> unseen_;
};

// Forward and backward-data. A task is a block of pixels and of channels, in all the phases: their
// results interleave, and two threads would fetch each other's lines.
class Lanewise {
 public:
  Lanewise(const Plan& plan, const Buffers& buffers)
      : plan_(plan),
        most_pixels_(most_pixels(plan.problem)),
        source_{buffers.lhs, plan.problem.lhs_dtype, plan.problem.lhs_elements()},
        w_{buffers.rhs, plan.problem.rhs_dtype, plan.problem.rhs_elements()},
        epilogue_(plan, buffers),
        diagonals_(plan.problem),
        packed_(scratch(Buffer::kPacked, diagonals_.floats(plan.block.outputs))),
        pitch_(spread_pitch(round_up(plan.block.outputs, kDiagonalsAtOnce * kLanes))),
        buffer_{scratch(Buffer::kSums, kTileRows * pitch_), pitch_, false},
        taps_(source_, diagonals_) {}

  void run(int64_t task) {
    // Tasks with the same weights follow each other.
    BlockIndex index(task);
    const Range pixels = index.take(most_pixels_, plan_.block.pixels[2]);
    select(index.take(plan_.problem.output_channels, plan_.block.outputs));
    for (int64_t phase = 0; phase < count_phases(plan_.problem); ++phase) {
      phase_ = make_phase(plan_.problem, phase);
      pixels_.fill(phase_, plan_.problem.batch, pixels);
      taps_.for_each_batch(phase_, pixels_, channels_, kTileRows,
                           [&](Range tile) { convolve(tile); });
    }
  }

 private:
  void select(Range channels) {
    if (channels == channels_) return;
    channels_ = channels;
    diagonals_.pack(w_, channels, packed_);
    epilogue_.select(channels);
    in_place_ =
        epilogue_.fits_microkernel(diagonals_.turns() == 1 ? kDiagonalsAtOnce * kLanes : kLanes);
  }

  Queue look_ahead(Range next) {
    // With a stride, there are too few multiply-adds for each line to pay for asking.
    const bool strided = plan_.problem.axes[2].stride > 1;
    if (strided || hardware_follows(channels_.size() * size_of(source_.dtype))) return {};
    lines_.clear();
    taps_.list_lines(pixels_.sources(next), lines_);
    epilogue_.list_lines(pixels_.results(next), lines_);
    return lines_.all();
  }

  // The pixels have the selected taps.
  void convolve(Range pixels) {
    const auto sources = pixels_.sources(pixels), results = pixels_.results(pixels);
    TileSums sums = buffer_.tile();
    if (in_place_) epilogue_.aim(sums, results, /*last_terms=*/true);
    Queue ahead = look_ahead(pixels_.tile_after(pixels));
    with_cursor(source_.dtype, taps_.overrun(sources.back()), [&]<class C>() {
      const int64_t width = in_place_ ? channels_.size() : kStripWidth;
      for (int64_t first = 0; first < channels_.size(); first += width) {
        const Range strip{first, std::min(first + width, channels_.size())};
        ahead = lanewise_product(C(source_) + channels_.begin, sources, taps_.steps(), diagonals_,
                                 packed_, strip, sums, ahead);
        if (!in_place_) epilogue_.write_pixels(buffer_.at(0, first), results, strip);
      }
    });
  }

  const Plan& plan_;
  const int64_t most_pixels_;
  const Source source_, w_;
  Epilogue epilogue_;
  const Diagonals diagonals_;
  float* const packed_;
  const int64_t pitch_;
  const Sums buffer_;

  // The task at hand.
  Phase phase_;
  Range channels_;
  bool in_place_ = false;  // The sums go straight to the result.
  PixelList pixels_;
  Taps taps_;
  Lines lines_;
};

// Backward-weight. A task is a block of channels, summed over one split of the pixels.
class LanewiseGradient {
 public:
  // The result holds one dw for each split.
  LanewiseGradient(const Plan& plan, const Buffers& buffers)
      : plan_(plan),
        phase_(make_phase(plan.problem, 0)),
        x_{buffers.lhs, plan.problem.lhs_dtype, plan.problem.lhs_elements()},
        dy_{buffers.rhs, plan.problem.rhs_dtype, plan.problem.rhs_elements()},
        result_(buffers.result),
        // Wide pixels share few sets of the first cache, so it holds fewer of them.
        batch_(plan.problem.input_channels * size_of(x_.dtype) < 1024 ? 12 : 6),
        diagonals_(plan.problem),
        packed_(scratch(Buffer::kSums, diagonals_.floats(plan.block.outputs))),
        taps_(x_, diagonals_) {}

  void run(int64_t task) {
    const Problem& problem = plan_.problem;
    BlockIndex index(task);
    channels_ = index.take(problem.output_channels, plan_.block.outputs);
    const int64_t split = index.take(plan_.splits);
    const Range mine = share_of(problem.output_pixels(), split, plan_.splits);

    std::fill_n(packed_, diagonals_.floats(channels_.size()), 0.0f);
    for (int64_t first = mine.begin; first < mine.end; first += plan_.block.pixels[2]) {
      pixels_.fill(phase_, problem.batch, intersect(mine, Range{0, plan_.block.pixels[2]} + first));
      taps_.for_each_batch(phase_, pixels_, channels_, batch_, [&](Range batch) { add(batch); });
    }
    with_type(problem.result_dtype, [&]<class T>() {
      diagonals_.unpack(packed_, channels_,
                        static_cast<T*>(result_) + split * problem.w_elements());
    });
  }

 private:
  Queue look_ahead(Range next) {
    if (hardware_follows(channels_.size() * size_of(x_.dtype))) return {};
    lines_.clear();
    taps_.list_lines(pixels_.sources(next), lines_);
    lines_.add(dy_.data, dy_.dtype, pixels_.results(next), channels_);
    return lines_.all();
  }

  // The pixels have the selected taps.
  void add(Range pixels) {
    const Queue ahead = look_ahead({pixels.end, std::min(pixels.end + batch_, pixels_.size())});
    const auto x = pixels_.sources(pixels), dy = pixels_.results(pixels);
    const bool overrun = taps_.overrun(x.back()) || overruns(dy_, dy.back(), channels_);
    with_cursor(x_.dtype, overrun, [&]<class C>() {
      lanewise_gradient(C(x_) + channels_.begin, C(dy_) + channels_.begin,
                        {x.data(), dy.data(), pixels.size()}, taps_.steps(), diagonals_, packed_,
                        channels_.size(), ahead);
    });
  }

  const Plan& plan_;
  const Phase phase_;
  const Source x_, dy_;
  void* const result_;
  const int64_t batch_;  // Pixels that are summed in registers.
  const Diagonals diagonals_;
  float* const packed_;

  // The task at hand.
  Range channels_;
  PixelList pixels_;
  Taps taps_;
  Lines lines_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
