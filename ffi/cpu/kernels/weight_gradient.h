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
#include "cpu/kernels/loader.h"
#include "cpu/kernels/microkernels.h"
#include "cpu/kernels/planes.h"
#include "cpu/kernels/stack.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class WeightGradient {
 public:
  // The result holds one dw for each split.
  WeightGradient(const Plan& plan, const Buffers& buffers, const CallSums& sums)
      : plan_(plan),
        channels_(plan.problem),
        phase_(make_phase(plan.problem, 0)),
        slot_(plan.by_group() ? 1 : kLanes),
        blocks_(plan, buffers),
        x_(plan, Loader::kLhs, buffers, sums),
        dy_(plan, Loader::kRhs, buffers, sums),
        epilogue_(plan, buffers, sums) {
    if (amx::kIsBuilt && plan.by_amx()) stack_.emplace();
  }

  void run(int64_t task) {
    const int64_t split = start(task);
    const int64_t pitch =
        stack_ ? spread_pitch(outputs_.size()) : round_up(outputs_.size(), kLanes);
    Sums sums{scratch(Buffer::kSums, (count_rows() + height()) * pitch), pitch, false};
    if (const Ranges live = intersect(taps_, live_taps(phase_.axes)); live != taps_) {
      std::fill_n(sums.data, pitch, 0.0f);
      write({sums.data, /*pitch=*/0, false}, split);
      if (empty(live)) return;
      taps_ = live;
    }

    blocks_.start(split, taps_, x_channels().size(), outputs_.size());
    for (const PixelBlock* next = blocks_.next(); next;) {
      block_ = std::exchange(next, blocks_.next());
      pack_x();
      pack_dy();
      next_lines_.clear();
      if (next) look_ahead(*next);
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
  int64_t count_pixels() const {
    return block_->images * volume(sizes(block_->axes, &Axis::output));
  }
  int64_t height() const { return stack_ ? kStackRows : kTileRows; }
  int64_t count_vectors() const { return ceil_div(outputs_.size(), kLanes); }

  Range x_channels() const {
    return plan_.by_group() ? inputs_ + group_ * channels_.inputs : groups_.columns();
  }

  // The microkernels fetch the next block while they multiply this one.
  void look_ahead(const PixelBlock& next) {
    for (int i = 0; i < plan_.terms_per_lane(); ++i) {
      x_.list_lines(next.x[i].patch, next.x[i].rows, x_channels(), next_lines_);
    }
    for (int i = 0; i < plan_.terms_per_lane(); ++i) {
      dy_.list_lines(next.dy[i].patch, next.dy[i].rows, outputs_, next_lines_);
    }
  }

  Loaded load(Loader& loader, std::span<const PixelBlock::Located, 2> pair, Range channels) const {
    return loader.load(pair[0].patch, channels, plan_.pairs ? &pair[1].patch : nullptr);
  }

  static void transpose(const Loaded& loaded, std::span<const PixelBlock::Located, 2> pair,
                        Range channels, float* to, int64_t pitch) {
    const Range columns = channels + -loaded.first_channel;
    if (pair[0].rows.empty())
      return pack_planes(loaded.source, pair[0].streaks, columns, to, pitch);
    pack_transposed({loaded.source, pair[0].rows, columns.begin, pair[1].rows}, columns.size(), to,
                    pitch);
  }

  void pack_x() {
    const Loaded x = load(x_, block_->x, x_channels());
    plane_pitch_ = spread_pitch(block_->halo.size() * slot_ + (plan_.by_group() ? kLanes : 0));
    if (plan_.by_group()) {
      planes_ = scratch(Buffer::kSource, inputs_.size() * plane_pitch_);
      transpose(x, block_->x, x_channels(), planes_, plane_pitch_);
    } else {
      planes_ = scratch(Buffer::kSource, count_vectors() * inputs_.size() * plane_pitch_);
      groups_.pack(x, block_->x[0].rows, planes_, plane_pitch_);
    }
  }

  void pack_dy() {
    const Loaded dy = load(dy_, block_->dy, outputs_);
    const Rows rows{dy.source, block_->dy[0].rows, outputs_.begin - dy.first_channel,
                    block_->dy[1].rows};
    const int width = plan_.kernel.lanes == Lanes::kOutputs ? kPanelWidth : slot_;
    const int64_t pixels = round_up(count_pixels(), stack_ ? kStackTerms : 1);
    const int64_t pitch = spread_pitch(pixels * width + (width == 1 ? kLanes : 0));
    float* panels = scratch(Buffer::kPacked, ceil_div(outputs_.size(), width) * pitch);
    if (plan_.kernel.lanes == Lanes::kSum) {
      transpose(dy, block_->dy, outputs_, panels, pitch);
    } else if (plan_.kernel.lanes == Lanes::kOutputs) {
      pack_panels<kPanelWidth>(rows, outputs_.size(), panels, pitch);
    } else {
      pack_panels<kLanes>(rows, outputs_.size(), panels, pitch);
    }
    if (stack_) zero_spare_terms(panels, pitch, count_pixels(), outputs_.size());
    panels_ = {panels, pitch};
  }

  // For each tap: where it starts in a plane, and the pixels for which it reads x, not padding.
  void locate_taps() {
    places_.clear();
    const auto reach = [&](int axis, int64_t tap) {
      const Axis& along = block_->axes[axis];
      return plan_.partner.pixels[axis] > 0 ? Range{0, along.output} : outputs_inside(along, tap);
    };
    for (int64_t d = 0; d < taps_[0].size(); ++d) {
      for (int64_t h = 0; h < taps_[1].size(); ++h) {
        for (int64_t w = 0; w < taps_[2].size(); ++w) {
          places_.push_back(
              {block_->halo.tap_slot({d, h, w}) * slot_, {reach(0, d), reach(1, h), reach(2, w)}});
        }
      }
    }
  }

  // One step for each row of the pixels.
  void list_steps(const Ranges& pixels) {
    steps_.clear();
    if (empty(pixels)) return;
    const Strides packed = Strides::dense(sizes(block_->axes, &Axis::output), block_->images);
    for (int64_t d = pixels[0].begin; d < pixels[0].end; ++d) {
      for (int64_t h = pixels[1].begin; h < pixels[1].end; ++h) {
        const Point first{d, h, pixels[2].begin};
        steps_.add(block_->halo.pixel_slot(first) * slot_, packed.at(first) * slot_,
                   pixels[2].size() * block_->images * slot_);
      }
    }
  }

  void multiply(Sums sums) {
    locate_taps();
    std::optional<Ranges> listed;
    const int64_t rounds = ceil_div(count_rows(), height());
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
      if (amx::kIsBuilt && stack_) {
        push(tile, first, sums, rounds);
      } else {
        multiply(tile, sums.at(first, 0).tile(), next_lines_.take_share(rounds));
      }
    }
  }

  // The stack is multiplied when it is full, and after the last tile.
  void push(const Tile& tile, int64_t row, Sums sums, int64_t rounds) {
    const int64_t place = row % kStackRows;
    if (place == 0) stack_->clear(count_pixels());
    stack_->push(tile);
    if (place + kTileRows < kStackRows && row + kTileRows < count_rows()) return;
    Queue ahead = next_lines_.take_share(rounds);
    stack_->multiply(panels_, {0, outputs_.size()}, sums.at(row - place, 0), ahead);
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
  PixelBlocks blocks_;
  Loader x_, dy_;
  Epilogue epilogue_;
  std::optional<Stack> stack_;

  // The task at hand.
  int64_t group_ = 0;
  Range inputs_, outputs_;
  Ranges taps_;
  GroupPacker groups_;

  // The block at hand.
  const PixelBlock* block_;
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
