// Backward-weight, a sum over pixels. A row of the product is one input channel under one tap:
//
//   x ---halo, one plane for each input--> Tile   --+
//                                                   +--outer, dot or lane product--> sums --> dw
//   dy --the same pixels, packed---------> Panels --+
//
// Every tap reads the same halo, from a different start. A task is a block of dw, summed over all
// the blocks of pixels or over one split of them.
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
        x_{buffers.lhs, plan.problem.lhs_dtype, plan.problem.lhs_elements()},
        dy_{buffers.rhs, plan.problem.rhs_dtype, plan.problem.rhs_elements()},
        epilogue_(plan, buffers) {}

  void run(int64_t task) {
    const int64_t split = start(task);
    const Block& block = plan_.block;
    const auto [images, pixels] = plan_.summed();
    const int64_t pixel_blocks =
        count_blocks(pixels, block.pixels) * ceil_div(images, block.images);
    const int64_t pitch = round_up(outputs_.size(), kLanes);
    Sums sums{scratch(Buffer::kSums, round_up(count_rows(), kTileRows) * pitch), pitch, false};

    const Range mine = share_of(pixel_blocks, split, plan_.splits);
    locate(mine.begin, next_);
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      std::swap(current_, next_);
      pack_x();
      pack_dy();
      next_lines_.clear();
      if (i + 1 < mine.end) look_ahead(i + 1);
      multiply(sums);
      sums.add = true;
    }
    write(sums, split);
  }

 private:
  // Some pixels of dy, and the rows of x and dy that they multiply.
  struct PixelBlock {
    Range images;
    Ranges pixels;
    Halo halo;
    Offsets x, dy, x_partners, dy_partners;
  };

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

  int64_t first_input() const { return group_ * channels_.inputs + inputs_.begin; }

  void locate(int64_t number, PixelBlock& part) const {
    BlockIndex index(number);
    part.pixels = index.take(plan_.summed().pixels, plan_.block.pixels);
    part.images = index.take(plan_.summed().images, plan_.block.images);
    part.halo.shape(phase_.axes, sizes(part.pixels), sizes(taps_), part.images.size());
    const auto list = [&](const PixelCount& shift, Offsets& x, Offsets& dy) {
      const auto& [d, h, w] = shift.pixels;
      const Ranges pixels{part.pixels[0] + d, part.pixels[1] + h, part.pixels[2] + w};
      const Range images = part.images + shift.images;
      part.halo.list(phase_.source, corner(pixels), corner(taps_), images.begin, x);
      list_offsets(phase_.result, pixels, images, dy);
    };
    list({}, part.x, part.dy);
    if (plan_.pairs) list(plan_.partner, part.x_partners, part.dy_partners);
  }

  // The microkernels fetch the next block while they multiply this one.
  void look_ahead(int64_t number) {
    locate(number, next_);
    const Range inputs =
        plan_.by_group() ? Range{0, inputs_.size()} + first_input() : groups_.columns();
    for (const Offsets* rows : {&next_.x, &next_.x_partners}) {
      next_lines_.add(x_.data, x_.dtype, *rows, inputs);
    }
    for (const Offsets* rows : {&next_.dy, &next_.dy_partners}) {
      next_lines_.add(dy_.data, dy_.dtype, *rows, outputs_);
    }
  }

  void pack_x() {
    plane_pitch_ = spread_pitch(current_.halo.size() * slot_);
    if (plan_.by_group()) {
      planes_ = scratch(Buffer::kSource, inputs_.size() * plane_pitch_);
      pack_transposed({x_, current_.x, first_input(), current_.x_partners}, inputs_.size(), planes_,
                      plane_pitch_);
    } else {
      planes_ = scratch(Buffer::kSource, count_vectors() * inputs_.size() * plane_pitch_);
      groups_.pack(x_, current_.x, planes_, plane_pitch_);
    }
  }

  void pack_dy() {
    const Rows rows{dy_, current_.dy, outputs_.begin, current_.dy_partners};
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
      if (plan_.partner.pixels[axis] > 0) return current_.pixels[axis];
      return intersect(outputs_inside(phase_.axes[axis], taps_[axis].begin + tap),
                       current_.pixels[axis]);
    };
    for (int64_t d = 0; d < taps_[0].size(); ++d) {
      for (int64_t h = 0; h < taps_[1].size(); ++h) {
        for (int64_t w = 0; w < taps_[2].size(); ++w) {
          places_.push_back(
              {current_.halo.tap_slot({d, h, w}) * slot_, {reach(0, d), reach(1, h), reach(2, w)}});
        }
      }
    }
  }

  // One step for each row of the pixels.
  void list_steps(const Ranges& pixels) {
    steps_.clear();
    if (empty(pixels)) return;
    const Strides packed = Strides::dense(sizes(current_.pixels), current_.images.size());
    const Point origin = corner(current_.pixels);
    for (int64_t d = pixels[0].begin; d < pixels[0].end; ++d) {
      for (int64_t h = pixels[1].begin; h < pixels[1].end; ++h) {
        const Point first{d - origin[0], h - origin[1], pixels[2].begin - origin[2]};
        steps_.add(current_.halo.pixel_slot(first) * slot_, packed.at(first) * slot_,
                   pixels[2].size() * current_.images.size() * slot_);
      }
    }
  }

  void multiply(Sums sums) {
    locate_taps();
    std::optional<Ranges> listed;
    const int64_t tiles = ceil_div(count_rows(), kTileRows);
    int64_t tap = 0, input = 0;
    for (int64_t first = 0; first < count_rows(); first += kTileRows) {
      Tile tile;
      Ranges reach = places_[tap].reach;
      for (int r = 0; r < kTileRows; ++r) {
        tile.rows[r] = planes_ + input * plane_pitch_ + places_[tap].start;
        if (input == 0 && r > 0) reach = hull(reach, places_[tap].reach);
        if (first + r + 1 < count_rows() && ++input == inputs_.size()) input = 0, ++tap;
      }
      if (listed != reach) list_steps(listed.emplace(reach));
      tile.steps = steps_.list();
      multiply(tile, sums.at(first, 0).tile(), next_lines_.take_share(tiles));
    }
  }

  void multiply(Tile tile, const TileSums& sums, Queue ahead) const {
    if (tile.steps.empty() && sums.add) return;
    const Range columns{0, outputs_.size()};
    if (plan_.kernel.lanes == Lanes::kOutputs) {
      outer_product(tile, panels_, columns, plan_.pairs, sums, ahead);
    } else if (plan_.kernel.lanes == Lanes::kSum) {
      dot_product(tile, panels_, columns, sums, ahead);
    } else {
      for (int64_t i = 0; i < columns.end; i += kLanes) {
        if (i > 0) {
          for (const float*& row : tile.rows) row += inputs_.size() * plane_pitch_;
        }
        ahead = lane_product(tile, panels_.from(i / kLanes).data, i, sums, ahead);
      }
    }
  }

  void write(Sums sums, int64_t split) {
    // The inputs of a tap take the place of the images of a pixel.
    Strides dw = phase_.weights;
    dw.origin = split * plan_.problem.w_elements();
    dw.image_step = channels_.input_step;
    list_offsets(dw, taps_, inputs_, offsets_);
    epilogue_.select(outputs_);
    epilogue_.write_pixels(sums, offsets_, {0, outputs_.size()});
  }

  struct Place {
    int64_t start;
    Ranges reach;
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
  Ranges taps_;
  GroupPacker groups_;

  // The block at hand.
  PixelBlock current_, next_;
  Lines next_lines_;
  float* planes_;
  int64_t plane_pitch_;
  Panels panels_;

  std::vector<Place> places_;
  Steps steps_;
  Offsets offsets_;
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
