// Backward-weight of 3x3 taps, as one matrix product over quads for each of Winograd's points:
//
//   x ---windows of some quads--> points --+
//                                          +--outer products--> points, summed over boxes --> dw
//   dy --the same quads---------> points --+
//
// A task is a block of dw under one tap in depth, summed over all the boxes or over one split.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/loader.h"
#include "cpu/kernels/winograd/windows.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// The outer product for a tile whose rows lie side by side, with their terms `pitch` apart.
template <int kRows, int kVectors>
[[gnu::noinline]] Queue transposed_product(const float* tile, int64_t pitch, int64_t terms,
                                           const Panels& panels, Range columns,
                                           const TileSums& sums, Queue ahead) {
  for (int64_t column = columns.begin; column < columns.end; column += kPanelWidth) {
    const float *packed = panels.from(size_t(column) / kPanelWidth).data, *term = tile;
    Vector block[kRows][kVectors] = {};
    for (int64_t i = 0; i < terms; ++i, term += pitch, packed += kPanelWidth) {
      const float* const rows[] = {term, term + 1, term + 2, term + 3, term + 4, term + 5};
      ahead.ask();
      add_outer<false>(rows, 0, packed, block);
    }
    deposit(sums, column, block, sums.add, /*last=*/false);
  }
  return ahead;
}

class WinogradGradient {
 public:
  // The result holds one dw for each split.
  WinogradGradient(const Plan& plan, const Buffers& buffers, const CallSums& sums)
      : plan_(plan),
        channels_(plan.problem),
        boxes_(plan.boxes()),
        segments_(plan.problem, plan.operands, buffers),
        most_quads_(count_quads(plan.block.images, plan.block.pixels)),
        x_pitch_(spread_pitch(plan.block.inputs + kTileRows)),
        panel_pitch_(spread_pitch(most_quads_ * kPanelWidth)),
        sums_pitch_(round_up(plan.block.outputs, kLanes)),
        x_(points_in(Buffer::kSource, most_quads_ * x_pitch_)),
        dy_(points_in(Buffer::kPacked, ceil_div(plan.block.outputs, kPanelWidth) * panel_pitch_)),
        sums_(points_in(Buffer::kPoints, round_up(plan.block.inputs, kTileRows) * sums_pitch_)),
        x_loader_(plan, Loader::kLhs, buffers, sums),
        dy_loader_(plan, Loader::kRhs, buffers, sums),
        windows_(plan),
        epilogue_(plan, buffers, sums) {}

  void run(int64_t task) {
    const int64_t split = start(task);
    const Range mine = share_of(boxes_.count(), split, plan_.splits);
    has_sums_ = false;
    if (!mine.empty()) locate(boxes_[mine.begin]);
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      const auto quads = std::exchange(quads_, {});
      lines_.clear();
      for (size_t first = 0; first < quads.size(); first += most_quads_) {
        // Segments can cut a box into more quads than it had.
        const size_t count = std::min<size_t>(quads.size() - first, most_quads_);
        transform(std::span(quads).subspan(first, count), /*loads=*/first == 0);
        if (first + count == quads.size() && i + 1 < mine.end) look_ahead(boxes_[i + 1]);
        multiply(count);
      }
      if (quads.empty() && i + 1 < mine.end) locate(boxes_[i + 1]);
    }
    write(split);
  }

 private:
  static constexpr int kTaps = 3, kSide = quad_window(kTaps), kPoints = quad_points(kTaps);

  static Points points_in(Buffer buffer, int64_t floats) {
    return {scratch(buffer, kPoints * spread_pitch(floats)), spread_pitch(floats)};
  }

  // Returns the task's split.
  int64_t start(int64_t task) {
    BlockIndex index(task);
    outputs_ = index.take(channels_.outputs, plan_.block.outputs);
    const int64_t group = index.take(channels_.groups);
    outputs_ = outputs_ + group * channels_.outputs;
    inputs_ = index.take(channels_.inputs, plan_.block.inputs);
    x_channels_ = inputs_ + group * channels_.inputs;
    const Range tap = index.take(plan_.problem.axes[0].kernel, 1);
    phase_ = under_taps(make_phase(plan_.problem, 0), {tap, {0, kTaps}, {0, kTaps}});
    return index.take(plan_.splits);
  }

  // Lists the quads of a box that read more of x than its padding in depth.
  void locate(const Box& box) {
    x_patch_.locate(x_loader_.operand(), phase_, box, x_channels_.size());
    dy_patch_.locate(dy_loader_.operand(), pointwise(phase_), box, outputs_.size());
    segments_.cut(box, parts_);
    quads_.clear();
    for (const Part& part : parts_) {
      listed_ = x_patch_.phase_of(part);
      listed_.result = dy_patch_.phase_of({part.box, part.box.pixels}).source;
      add_quads(listed_, part.box.images.size(), quads_);
    }
    std::erase_if(quads_, [](const Quad& quad) { return quad.depth_taps.empty(); });
  }

  // The microkernels fetch the next box while they multiply this one.
  void look_ahead(const Box& next) {
    locate(next);
    x_loader_.list_lines(x_patch_, {}, x_channels_, lines_);
    dy_loader_.list_lines(dy_patch_, {}, outputs_, lines_);
    for (const Quad& quad : quads_) {
      if (!x_patch_.is_staged()) windows_.list_lines(quad, 0, lines_);
      for (int h = 0; h < kQuadSide && !dy_patch_.is_staged(); ++h) {
        lines_.add_rows(loaded_dy_.source.data, loaded_dy_.source.dtype,
                        outputs_ + (quad.result + h * listed_.result.step[1]), kQuadSide,
                        listed_.result.step[2]);
      }
    }
  }

  void transform(std::span<const Quad> quads, bool loads) {
    if (loads) {
      windows_.select(x_loader_.load(x_patch_, x_channels_), listed_, x_channels_);
      loaded_dy_ = dy_loader_.load(dy_patch_, outputs_);
    }
    for (size_t i = 0; i < quads.size(); ++i) {
      windows_.transform(quads[i], 0, x_ + i * x_pitch_);
      const Place outputs{loaded_dy_.source,
                          quads[i].result + outputs_.begin - loaded_dy_.first_channel,
                          listed_.result.step, quads[i].outputs};
      to_points<OutputsToPoints, kQuadSide, kSide>(outputs, windows_.zeros(), outputs_.size(),
                                                   dy_ + i * kPanelWidth, panel_pitch_);
    }
  }

  void multiply(int64_t quads) {
    const int64_t tiles = ceil_div(inputs_.size(), kTileRows);
    for (int point = 0; point < kPoints; ++point) {
      const Sums sums{sums_[point], sums_pitch_, has_sums_};
      for (int64_t first = 0; first < inputs_.size(); first += kTileRows) {
        Queue ahead = lines_.take_share(kPoints * tiles);
        for_each_block(std::min<int64_t>(inputs_.size() - first, kTileRows), {0, outputs_.size()},
                       [&]<int kRows, int kVectors>(Range columns) {
                         ahead = transposed_product<kRows, kVectors>(
                             x_[point] + first, x_pitch_, quads, {dy_[point], panel_pitch_},
                             columns, sums.at(first, 0).tile(), ahead);
                       });
      }
    }
    has_sums_ = true;
  }

  void write(int64_t split) {
    if (!has_sums_) multiply(0);
    const Sums taps{scratch(Buffer::kSums, kTaps * kTaps * sums_pitch_), sums_pitch_, false};
    Strides dw = phase_.weights;
    dw.origin += split * plan_.problem.w_elements();
    dw.image_step = channels_.input_step;
    epilogue_.select(outputs_);
    Vector doubt{};
    for (int64_t i = 0; i < inputs_.size(); ++i) {
      doubt +=
          from_points<PointsToTaps, kSide, kTaps>(sums_ + i * sums_pitch_, outputs_.size(), taps);
      list_offsets(dw, all_of({1, kTaps, kTaps}), Range{i, i + 1} + inputs_.begin, offsets_);
      epilogue_.write_pixels(taps, offsets_, {0, outputs_.size()});
    }
    require_finite(doubt);
  }

  const Plan& plan_;
  const Channels channels_;
  const Boxes boxes_;
  const Segments segments_;
  const int64_t most_quads_;  // That are multiplied at one time.
  const int64_t x_pitch_, panel_pitch_, sums_pitch_;
  const Points x_, dy_, sums_;
  Loader x_loader_, dy_loader_;
  Windows windows_;
  Epilogue epilogue_;

  // The task at hand.
  Range inputs_, x_channels_, outputs_;
  Phase phase_;
  bool has_sums_ = false;

  // The box at hand.
  Patch x_patch_, dy_patch_;
  Parts parts_;
  Phase listed_;  // Its source is x's patch, and its result is dy's.
  Quads quads_;
  Loaded loaded_dy_{};
  Lines lines_;
  Offsets offsets_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
