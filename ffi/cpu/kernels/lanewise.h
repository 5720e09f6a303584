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
#include "cpu/kernels/loader.h"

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
          const int64_t row = phase.source.across(distance(phase.axes, valid_taps, {d, h, w}));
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
  Lanewise(const Plan& plan, const Buffers& buffers, const CallSums& sums)
      : plan_(plan),
        boxes_(plan.boxes()),
        is_cached_(plan.stays_cached(plan.problem.lhs_bytes() / plan.threads)),
        w_{buffers.rhs, plan.problem.rhs_dtype, plan.problem.rhs_elements()},
        loader_(plan, Loader::kLhs, buffers, sums),
        parts_(plan.problem, plan.operands, buffers),
        epilogue_(plan, buffers, sums),
        diagonals_(plan.problem),
        packed_(scratch(Buffer::kPacked, diagonals_.floats(plan.block.outputs))),
        pitch_(spread_pitch(round_up(plan.block.outputs, kDiagonalsAtOnce * kLanes))),
        buffer_{scratch(Buffer::kSums, kTileRows * pitch_), pitch_, false},
        taps_(source_, diagonals_) {}

  void run(int64_t task) {
    // Tasks with the same weights follow each other.
    BlockIndex index(task);
    const Box box = boxes_.take(index);
    select(index.take(plan_.problem.output_channels, plan_.block.outputs));
    epilogue_.start(box);
    for (int64_t number = 0; number < count_phases(plan_.problem); ++number) {
      const Phase phase = make_phase(plan_.problem, number);
      if (!plan_.takes_boxes()) {
        convolve(phase, plan_.problem.batch, box.pixels[2]);
        continue;
      }
      for (parts_.start(phase, within(phase, box), channels_.size()); parts_.next();) {
        const Part& part = parts_.part();
        convolve(parts_.patch().phase_of(part), part.box.images.size(), kAll);
      }
    }
    epilogue_.finish();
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

  [[gnu::noinline]] void convolve(const Phase& phase, int64_t images, Range pixels) {
    const Loaded loaded = loader_.load(parts_.patch(), channels_);
    source_ = loaded.source, columns_ = channels_ + -loaded.first_channel;
    pixels_.clear();
    pixels_.add(phase, images, pixels);
    taps_.for_each_batch(phase, pixels_, columns_, kTileRows, [&](Range tile) { convolve(tile); });
  }

  Queue look_ahead(Range next) {
    // With a stride, there are too few multiply-adds for each line to pay for asking.
    const bool strided = plan_.problem.axes[2].stride > 1;
    if (strided || is_cached_ || hardware_follows(channels_.size() * size_of(source_.dtype)))
      return {};
    lines_.clear();
    taps_.list_lines(pixels_.sources(next), lines_);
    epilogue_.list_lines(pixels_.results(next), lines_);
    return lines_.all();
  }

  // Two strips on if a tile is long, and else the next tile. The last tap reads the newest pixel.
  LookAhead beyond(int64_t source, int64_t result) const {
    const int64_t channels = plan_.problem.output_channels;
    LookAhead ahead{channels_.size() > 8 * kStripWidth ? 2 * kStripWidth : kTileRows * channels};
    if (taps_.steps().empty() || parts_.patch().is_staged()) return ahead;
    const int64_t shift = (source + taps_.steps().back().row - result) * size_of(source_.dtype);
    ahead.source = reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(source_.data) + shift);
    return ahead;
  }

  // The pixels have the selected taps.
  void convolve(Range pixels) {
    const auto sources = pixels_.sources(pixels), results = pixels_.results(pixels);
    TileSums sums = buffer_.tile();
    if (in_place_) epilogue_.aim(sums, results, /*last_terms=*/true);
    Queue ahead = look_ahead(pixels_.tile_after(pixels));
    const int64_t width = in_place_ ? channels_.size() : epilogue_.strip_width();
    const LookAhead later = epilogue_.is_long() ? beyond(sources[0], results[0]) : LookAhead{};
    with_cursor(source_.dtype, taps_.overrun(sources.back()), [&]<class C>() {
      for (int64_t first = 0; first < channels_.size(); first += width) {
        const Range strip{first, std::min(first + width, channels_.size())};
        ahead = lanewise_product(C(source_) + columns_.begin, sources, taps_.steps(), diagonals_,
                                 packed_, strip, sums, ahead);
        if (!in_place_) epilogue_.write_pixels(buffer_.at(0, first), results, strip, later);
      }
    });
    if (in_place_) epilogue_.observe(results, {0, channels_.size()});
  }

  const Plan& plan_;
  const Boxes boxes_;
  const bool is_cached_;  // The last layer has left the source there.
  const Source w_;
  Loader loader_;
  PatchWalker parts_;
  Epilogue epilogue_;
  const Diagonals diagonals_;
  float* const packed_;
  const int64_t pitch_;
  const Sums buffer_;

  // The task at hand.
  Source source_{};
  Range channels_, columns_;  // The second is where the source has them.
  bool in_place_ = false;     // The sums go straight to the result.
  PixelList pixels_;
  Taps taps_;
  Lines lines_;
};

// Backward-weight. A task is a block of channels, summed over one split of the pixels.
class LanewiseGradient {
 public:
  // The result holds one dw for each split.
  LanewiseGradient(const Plan& plan, const Buffers& buffers, const CallSums& sums)
      : plan_(plan),
        phase_(make_phase(plan.problem, 0)),
        x_loader_(plan, Loader::kLhs, buffers, sums),
        dy_loader_(plan, Loader::kRhs, buffers, sums),
        parts_(plan.problem, plan.operands, buffers),
        result_(buffers.result),
        // Wide pixels share few sets of the first cache, so it holds fewer of them.
        batch_(plan.problem.input_channels * size_of(plan.problem.lhs_dtype) < 1024 ? 12 : 6),
        diagonals_(plan.problem),
        packed_(scratch(Buffer::kSums, diagonals_.floats(plan.block.outputs))),
        taps_(x_, diagonals_) {}

  void run(int64_t task) {
    const Problem& problem = plan_.problem;
    BlockIndex index(task);
    channels_ = index.take(problem.output_channels, plan_.block.outputs);
    const int64_t split = index.take(plan_.splits);

    std::fill_n(packed_, diagonals_.floats(channels_.size()), 0.0f);
    if (plan_.takes_boxes()) {
      const Boxes boxes = plan_.boxes();
      const Range mine = share_of(boxes.count(), split, plan_.splits);
      for (int64_t i = mine.begin; i < mine.end; ++i) add(boxes[i]);
    } else {
      const Range mine = share_of(problem.output_pixels(), split, plan_.splits);
      for (int64_t first = mine.begin; first < mine.end; first += plan_.block.pixels[2]) {
        add(phase_, problem.batch, intersect(mine, Range{0, plan_.block.pixels[2]} + first));
      }
    }
    with_type(problem.result_dtype, [&]<class T>() {
      diagonals_.unpack(packed_, channels_,
                        static_cast<T*>(result_) + split * problem.w_elements());
    });
  }

 private:
  void add(const Box& box) {
    for (parts_.start(phase_, box, channels_.size()); parts_.next();) {
      const Part& part = parts_.part();
      dy_patch_.locate(dy_loader_.operand(), pointwise(phase_), part.box, channels_.size());
      Phase phase = parts_.patch().phase_of(part);
      phase.result = dy_patch_.strides_from_corner();
      add(phase, part.box.images.size(), kAll);
    }
  }

  [[gnu::noinline]] void add(const Phase& phase, int64_t images, Range pixels) {
    const Loaded x = x_loader_.load(parts_.patch(), channels_),
                 dy = dy_loader_.load(dy_patch_, channels_);
    x_ = x.source, x_columns_ = channels_ + -x.first_channel;
    dy_ = dy.source, dy_columns_ = channels_ + -dy.first_channel;
    pixels_.clear();
    pixels_.add(phase, images, pixels);
    taps_.for_each_batch(phase, pixels_, x_columns_, batch_, [&](Range batch) { add(batch); });
  }

  Queue look_ahead(Range next) {
    if (hardware_follows(channels_.size() * size_of(x_.dtype))) return {};
    lines_.clear();
    taps_.list_lines(pixels_.sources(next), lines_);
    lines_.add(dy_.data, dy_.dtype, pixels_.results(next), dy_columns_);
    return lines_.all();
  }

  // The pixels have the selected taps.
  void add(Range pixels) {
    const Queue ahead = look_ahead({pixels.end, std::min(pixels.end + batch_, pixels_.size())});
    const auto x = pixels_.sources(pixels), dy = pixels_.results(pixels);
    const bool overrun = taps_.overrun(x.back()) || overruns(dy_, dy.back(), dy_columns_);
    with_cursor(x_.dtype, overrun, [&]<class C>() {
      lanewise_gradient(C(x_) + x_columns_.begin, C(dy_) + dy_columns_.begin,
                        {x.data(), dy.data(), pixels.size()}, taps_.steps(), diagonals_, packed_,
                        channels_.size(), ahead);
    });
  }

  const Plan& plan_;
  const Phase phase_;
  Loader x_loader_, dy_loader_;
  PatchWalker parts_;
  void* const result_;
  const int64_t batch_;  // Pixels that are summed in registers.
  const Diagonals diagonals_;
  float* const packed_;

  // The task at hand.
  Source x_{}, dy_{};
  Range channels_, x_columns_, dy_columns_;  // The last two are where x_ and dy_ have them.
  Patch dy_patch_;
  PixelList pixels_;
  Taps taps_;
  Lines lines_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
