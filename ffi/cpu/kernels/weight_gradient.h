// Backward-weight, a sum over pixels. A row of the product is one input channel under one tap:
//
//   x ---patch, one plane for each input--> Tile   --+
//                                                    +--outer, dot or lane product--> sums --> dw
//   dy --the same box of pixels, packed---> Panels --+
//
// Every tap reads the same patch, from a different start. A task is a block of dw, summed over all
// the boxes of pixels or over one split of them.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/groups.h"
#include "cpu/kernels/microkernels.h"
#include "cpu/kernels/pack.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class WeightGradient {
 public:
  // The result holds one dw for each split.
  WeightGradient(const Plan& plan, const Buffers& buffers)
      : plan_(plan),
        channels_(plan.problem),
        phase_(make_phase(plan.problem, 0)),
        slot_(plan.by_group() ? 1 : kLanes),
        x_{buffers.lhs, plan.problem.dtype, plan.problem.lhs_elements()},
        dy_{buffers.rhs, plan.problem.dtype, plan.problem.rhs_elements()},
        epilogue_(plan, buffers) {}

  void run(int64_t task) {
    const int64_t split = start(task);
    const Block& block = plan_.block;
    const auto [images, pixels] = plan_.summed();
    const int64_t boxes = count_blocks(pixels, block.pixels) * ceil_div(images, block.images);
    const int64_t pitch = round_up(outputs_.size(), kLanes);
    Sums sums{scratch(Buffer::kSums, round_up(count_rows(), kTileRows) * pitch), pitch, false};

    for (int64_t i = boxes * split / plan_.splits; i < boxes * (split + 1) / plan_.splits; ++i) {
      BlockIndex index(i);
      pixels_ = index.take(pixels, block.pixels);
      images_ = index.take(images, block.images);
      pack_x();
      pack_dy();
      multiply(sums);
      sums.add = true;
    }
    write(sums, split);
  }

 private:
  // Returns the task's split.
  int64_t start(int64_t task) {
    BlockIndex index(task);
    if (plan_.by_group()) {
      const Range outputs = index.take(channels_.outputs, plan_.block.outputs);
      group_ = index.take(channels_.groups);
      const int64_t first = group_ * channels_.outputs;
      outputs_ = {first + outputs.begin, first + outputs.end};
    } else {
      outputs_ = index.take(channels_.all_outputs(), plan_.block.outputs);
    }
    inputs_ = index.take(channels_.inputs, plan_.block.inputs);
    if (!plan_.by_group()) groups_.select(channels_, inputs_, outputs_);
    taps_ = index.take(sizes(phase_.axes, &Axis::kernel), plan_.block.taps);
    return index.take(plan_.splits);
  }

  int64_t count_rows() const { return volume(sizes(taps_)) * inputs_.size(); }
  int64_t count_vectors() const { return ceil_div(outputs_.size(), kLanes); }

  Range partner_images() const { return images_ + plan_.partner.images; }
  Box partner_pixels() const {
    const Point& distance = plan_.partner.pixels;
    return {pixels_[0] + distance[0], pixels_[1] + distance[1], pixels_[2] + distance[2]};
  }

  void pack_x() {
    patch_.shape(phase_.axes, sizes(pixels_), sizes(taps_), images_.size());
    patch_.list(phase_.source, corner(pixels_), corner(taps_), images_.begin, offsets_);
    if (plan_.pairs)
      patch_.list(phase_.source, corner(partner_pixels()), corner(taps_), partner_images().begin,
                  partners_);
    plane_pitch_ = spread_pitch(patch_.size() * slot_);
    if (plan_.by_group()) {
      planes_ = scratch(Buffer::kSource, inputs_.size() * plane_pitch_);
      pack_transposed({x_, offsets_, group_ * channels_.inputs + inputs_.begin, partners_},
                      inputs_.size(), planes_, plane_pitch_);
    } else {
      planes_ = scratch(Buffer::kSource, count_vectors() * inputs_.size() * plane_pitch_);
      groups_.pack(x_, offsets_, planes_, plane_pitch_);
    }
  }

  void pack_dy() {
    list_box(phase_.result, pixels_, images_, offsets_);
    if (plan_.pairs) list_box(phase_.result, partner_pixels(), partner_images(), partners_);
    const Rows rows{dy_, offsets_, outputs_.begin, partners_};
    const int width = plan_.kernel.lanes == Lanes::kOutputs ? kPanelWidth : slot_;
    const int64_t pitch = spread_pitch(rows.size() * width);
    float* panels = scratch(Buffer::kPacked, ceil_div(outputs_.size(), width) * pitch);
    if (plan_.kernel.lanes == Lanes::kSum) {
      pack_transposed(rows, outputs_.size(), panels, pitch);
    } else if (plan_.kernel.lanes == Lanes::kOutputs) {
      pack_panels<kPanelWidth>(rows, outputs_.size(), panels, pitch);
    } else {
      pack_panels<kLanes>(rows, outputs_.size(), panels, pitch);
    }
    panels_ = {panels, pitch};
  }

  // For each tap: where it starts in a plane, and the pixels for which it reads x, not padding.
  void locate_taps() {
    places_.clear();
    const auto reach = [&](int axis, int64_t tap) {
      if (plan_.partner.pixels[axis] > 0) return pixels_[axis];
      return intersect(outputs_inside(phase_.axes[axis], taps_[axis].begin + tap), pixels_[axis]);
    };
    for (int64_t d = 0; d < taps_[0].size(); ++d) {
      for (int64_t h = 0; h < taps_[1].size(); ++h) {
        for (int64_t w = 0; w < taps_[2].size(); ++w) {
          places_.push_back(
              {patch_.tap_slot({d, h, w}) * slot_, {reach(0, d), reach(1, h), reach(2, w)}});
        }
      }
    }
  }

  // One step for each row of the pixels.
  void list_steps(const Box& pixels) {
    steps_.clear();
    if (empty(pixels)) return;
    const Grid packed = Grid::dense(sizes(pixels_), images_.size());
    const Point origin = corner(pixels_);
    for (int64_t d = pixels[0].begin; d < pixels[0].end; ++d) {
      for (int64_t h = pixels[1].begin; h < pixels[1].end; ++h) {
        const Point first{d - origin[0], h - origin[1], pixels[2].begin - origin[2]};
        steps_.add(patch_.pixel_slot(first) * slot_, packed.at(first) * slot_,
                   pixels[2].size() * images_.size() * slot_);
      }
    }
  }

  void multiply(Sums sums) {
    locate_taps();
    std::optional<Box> listed;
    int64_t tap = 0, input = 0;
    for (int64_t first = 0; first < count_rows(); first += kTileRows) {
      Tile tile;
      Box reach = places_[tap].reach;
      for (int r = 0; r < kTileRows; ++r) {
        tile.rows[r] = planes_ + input * plane_pitch_ + places_[tap].start;
        if (input == 0 && r > 0) reach = hull(reach, places_[tap].reach);
        if (first + r + 1 < count_rows() && ++input == inputs_.size()) input = 0, ++tap;
      }
      if (listed != reach) list_steps(listed.emplace(reach));
      tile.steps = steps_.list();
      multiply(tile, sums.at(first, 0));
    }
  }

  void multiply(Tile tile, Sums sums) const {
    if (tile.steps.empty() && sums.add) return;
    const Stream ahead = Stream::idle(sums.data);
    const int64_t outputs = outputs_.size();
    if (plan_.kernel.lanes == Lanes::kOutputs) {
      for (int64_t i = 0; i < outputs; i += kPanelWidth) {
        outer_product(tile, panels_.from(i / kPanelWidth).data, outputs - i, plan_.pairs,
                      sums.at(0, i), ahead);
      }
    } else if (plan_.kernel.lanes == Lanes::kSum) {
      for (int64_t i = 0; i < outputs; i += kDotColumns) {
        dot_product(tile, panels_.from(i), outputs - i, sums.at(0, i), ahead);
      }
    } else {
      for (int64_t i = 0; i < outputs; i += kLanes) {
        if (i > 0) {
          for (const float*& row : tile.rows) row += inputs_.size() * plane_pitch_;
        }
        lane_product(tile, panels_.from(i / kLanes).data, sums.at(0, i), ahead);
      }
    }
  }

  void write(Sums sums, int64_t split) {
    // The inputs of a tap take the place of the images of a pixel.
    Grid dw = phase_.weights;
    dw.origin = split * plan_.problem.w_elements();
    dw.image_step = channels_.input_step;
    list_box(dw, taps_, inputs_, offsets_);
    epilogue_.select(outputs_);
    epilogue_.write_pixels(sums, offsets_, {0, outputs_.size()});
  }

  struct Place {
    int64_t start;
    Box reach;
  };

  const Plan& plan_;
  const Channels channels_;
  const Phase phase_;
  const int slot_;  // Floats for each pixel of a plane.
  const Source x_, dy_;
  Epilogue epilogue_;

  // The task at hand.
  int64_t group_ = 0;
  Range inputs_, outputs_;
  Box taps_;
  GroupPacker groups_;

  // The box at hand.
  Range images_;
  Box pixels_;
  Patch patch_;
  float* planes_;
  int64_t plane_pitch_;
  Panels panels_;

  std::vector<Place> places_;
  Steps steps_;
  Offsets offsets_, partners_;
};

// Adds up the splits in their order, so that the bits do not depend on which finished first.
inline void add_splits(const Plan& plan, const Source& parts, Range elements, void* result) {
  with_type(plan.problem.result_dtype, [&]<class T>() {
    const int64_t part_size = plan.problem.w_elements();
    for (int64_t i = elements.begin; i < elements.end; i += kLanes) {
      Vector sum = parts.read<float>(i);
      for (int64_t split = 1; split < plan.splits; ++split) {
        sum += parts.read<float>(split * part_size + i);
      }
      store_some(static_cast<T*>(result) + i, sum, std::min<int64_t>(elements.end - i, kLanes));
    }
  });
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
