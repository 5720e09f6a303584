// Forward and backward-data for layers whose groups are too narrow to fill a vector:
//
//   source --halo, one plane for each input---+
//                                             +--stencil--> sums --epilogue--> result
//   w ------one vector for each tap-----------+
//
// A unit is what one pass of the stencil computes: a vector of channels, with one pixel to a
// vector, or one channel, with a pixel in each lane. A task is a block of pixels and a block of
// units, in one phase and one image.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/groups.h"
#include "cpu/kernels/loader.h"
#include "cpu/kernels/microkernels.h"
#include "cpu/kernels/planes.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Stencil {
 public:
  Stencil(const Plan& plan, const Buffers& buffers, const CallSums& sums)
      : plan_(plan),
        channels_(plan.problem),
        by_pixel_(plan.kernel.lanes == Lanes::kPixels),
        unit_(by_pixel_ ? 1 : kLanes),
        boxes_(plan.boxes()),
        segments_(plan.problem, plan.operands, buffers),
        w_{buffers.rhs, plan.problem.rhs_dtype, plan.problem.rhs_elements()},
        loader_(plan, Loader::kLhs, buffers, sums),
        epilogue_(plan, buffers, sums),
        sums_size_(volume(plan.block.pixels) * round_up(plan.block.outputs, unit_)),
        sums_(scratch(Buffer::kSums, sums_size_)) {}

  void run(int64_t task) {
    const Box box = start(task);
    epilogue_.start(box);
    if (!empty(box.pixels)) {  // The smaller phases leave some tasks empty.
      segments_.cut(box, parts_);
      for (const Part& part : parts_) convolve(part);
    }
    epilogue_.finish();
  }

 private:
  void convolve(const Part& part) {
    pixels_ = part.box.pixels, image_ = part.box.images.begin;
    if (!by_pixel_) list_offsets(phase_.result, pixels_, part.box.images, results_);
    const Point kernel = sizes(phase_.axes, &Axis::kernel);
    bool started = false;
    for (int64_t i = 0; i < count_blocks(kernel, plan_.block.taps); ++i) {
      const Ranges taps = BlockIndex(i).take(kernel, plan_.block.taps);
      if (only_padding(taps)) continue;
      const Phase local = locate(part, taps);
      select(local.axes, taps);
      pack_halo(local);
      multiply(/*add=*/std::exchange(started, true));
    }
    if (!started) std::fill_n(sums_, sums_size_, 0.0f);
    write();
  }

  Box start(int64_t task) {
    BlockIndex index(task);
    Box box = boxes_.take(index);
    const Range outputs = index.take(channels_.all_outputs(), plan_.block.outputs);
    const int64_t phase = index.take(count_phases(plan_.problem));
    if (outputs != outputs_ || phase != phase_index_) {
      outputs_ = outputs, phase_index_ = phase;
      taps_.reset();
      phase_ = under_live_taps(make_phase(plan_.problem, phase));
      epilogue_.select(outputs);
      if (!by_pixel_) groups_.select(channels_, {0, channels_.inputs}, outputs);
    }
    box.place += phase * boxes_.places();
    return within(phase_, box);
  }

  // The channels of the source that the task reads.
  Range source_channels() const {
    return {outputs_.begin / channels_.outputs * channels_.inputs,
            ceil_div(outputs_.end, channels_.outputs) * channels_.inputs};
  }

  // A halo always spans a whole block, so that its shape, and with it the weights' order, stays.
  Phase locate(const Part& part, const Ranges& taps) {
    Box block = part.box;
    for (int i = 0; i < kMaxRank; ++i)
      block.pixels[i].end = block.pixels[i].begin + plan_.block.pixels[i];
    patch_.locate(loader_.operand(), under_taps(phase_, taps), block, source_channels().size());
    return patch_.phase_of(part);
  }

  int64_t count_units() const { return ceil_div(outputs_.size(), unit_); }

  bool only_padding(const Ranges& taps) const {
    for (int i = 0; i < kMaxRank; ++i) {
      const Axis& axis = phase_.axes[i];
      const int64_t first = pixels_[i].begin * axis.stride + taps[i].begin * axis.dilation;
      const int64_t last = (pixels_[i].end - 1) * axis.stride + (taps[i].end - 1) * axis.dilation;
      if (last < axis.padding_low || first >= axis.padding_low + axis.input) return true;
    }
    return false;
  }

  // Weights that fit in one block stay packed from task to task.
  void select(const Axes& axes, const Ranges& taps) {
    if (taps_ == taps) return;
    if (!taps_ || sizes(*taps_) != sizes(taps)) {
      halo_.shape(axes, plan_.block.pixels, sizes(taps));
      plane_pitch_ = spread_pitch(halo_.size() * unit_ + (by_pixel_ ? kLanes : 0));
      link_chains(sizes(taps));
    }
    taps_ = taps;

    weights_pitch_ = terms_.size() * kLanes;
    weights_ = scratch(Buffer::kPacked, count_units() * weights_pitch_);
    for (int64_t unit = 0; unit < count_units(); ++unit) {
      const auto column_of = [&](int lane) {
        const int64_t output =
            std::min(outputs_.begin + unit * unit_ + lane % unit_, outputs_.end - 1);
        return phase_.weights.at(corner(taps)) + least_term_ +
               channels_.weight(output / channels_.outputs, 0, output % channels_.outputs);
      };
      LanePicker(column_of).pack(w_, terms_, weights_ + unit * weights_pitch_);
    }
  }

  // Fills chains_, and lists in terms_ where their weights lie in w, for any block of these sizes.
  void link_chains(const Point& taps) {
    for (auto& starts : chains_) starts.clear();
    terms_.clear();
    for (const Chain& chain : halo_.row().chains(taps[2], kLanes / unit_)) {
      for (int64_t input = 0; input < channels_.inputs; ++input) {
        for (int64_t d = 0; d < taps[0]; ++d) {
          for (int64_t h = 0; h < taps[1]; ++h) {
            chains_[chain.length - 1].push_back(input * plane_pitch_ +
                                                halo_.tap_slot({d, h, chain.taps[0]}) * unit_);
            for (int64_t w : std::span(chain.taps).first(chain.length)) {
              terms_.push_back(phase_.weights.across({d, h, w}) + channels_.weight(0, input, 0));
            }
          }
        }
      }
    }
    // Backward-data's taps run in reverse, and a negative offset would stand for zeros.
    least_term_ = std::ranges::min(terms_);
    for (int64_t& term : terms_) term -= least_term_;
  }

  // Channels of one group share their planes if each is a unit; vectors of channels never do.
  int64_t first_plane(int64_t unit) const {
    const int64_t first_group = outputs_.begin / channels_.outputs;
    const int64_t set =
        by_pixel_ ? (outputs_.begin + unit) / channels_.outputs - first_group : unit;
    return set * channels_.inputs;
  }

  void pack_halo(const Phase& local) {
    const Loaded loaded = loader_.load(patch_, source_channels());
    const PadModes modes = patch_.is_staged() ? PadModes{} : loader_.operand().modes;
    const int64_t planes = first_plane(count_units() - 1) + channels_.inputs;
    planes_ = scratch(Buffer::kSource, planes * plane_pitch_);
    if (by_pixel_) {
      halo_.list(local, streaks_, modes);
      pack_planes(loaded.source, streaks_, source_channels() + -loaded.first_channel, planes_,
                  plane_pitch_);
    } else {
      halo_.list(local, offsets_, modes);
      groups_.pack(loaded, offsets_, planes_, plane_pitch_);
    }
  }

  // The sums of one unit along one row of the block. Laid out like the result.
  Sums sums_of(int64_t unit, int64_t d, int64_t h, bool add = false) const {
    const Point& block = plan_.block.pixels;
    const int64_t pixel = (d * block[1] + h) * block[2];
    if (by_pixel_) return {sums_ + unit * volume(block) + pixel, kLanes, add};
    return Sums{sums_, count_units() * kLanes, add}.at(pixel, unit * kLanes);
  }

  void multiply(bool add) const {
    const int64_t vectors = ceil_div(pixels_[2].size() * unit_, kLanes);
    with_constant<kMaxStencilWidth>(plan_.stencil_width, [&]<int kWidth>() {
      for (int64_t unit = 0; unit < count_units(); ++unit) {
        const float* planes = planes_ + first_plane(unit) * plane_pitch_;
        for (int64_t d = 0; d < pixels_[0].size(); ++d) {
          for (int64_t h = 0; h < pixels_[1].size(); ++h) {
            if (!by_pixel_ && unit * kLanes % 16 == 0)
              epilogue_.prefetch(results_of(d, h), {unit * kLanes, unit * kLanes + 1});
            stencil<kWidth>(planes + halo_.pixel_slot({d, h, 0}) * unit_, chains_,
                            weights_ + unit * weights_pitch_, vectors, sums_of(unit, d, h, add));
          }
        }
      }
    });
  }

  std::span<const int64_t> results_of(int64_t d, int64_t h) const {
    return std::span(results_).subspan((d * pixels_[1].size() + h) * pixels_[2].size(),
                                       pixels_[2].size());
  }

  void write() {
    const auto& [depth, height, width] = pixels_;
    for (int64_t d = 0; d < depth.size(); ++d) {
      for (int64_t h = 0; h < height.size(); ++h) {
        if (!by_pixel_) {
          epilogue_.write_pixels(sums_of(0, d, h), results_of(d, h), {0, outputs_.size()});
          continue;
        }
        const int64_t first =
            phase_.result.at({depth.begin + d, height.begin + h, width.begin}, image_);
        for (int64_t unit = 0; unit < count_units(); ++unit) {
          epilogue_.write_channel(sums_of(unit, d, h).data, outputs_.begin + unit, first,
                                  width.size(), phase_.result.step[2]);
        }
      }
    }
  }

  const Plan& plan_;
  const Channels channels_;
  const bool by_pixel_;
  const int unit_;  // Channels in a unit, and floats in a slot of the halo.
  const Boxes boxes_;
  const Segments segments_;
  const Source w_;
  Loader loader_;
  Epilogue epilogue_;
  const int64_t sums_size_;
  float* const sums_;

  // The task at hand.
  int64_t phase_index_ = 0, image_ = 0;
  Range outputs_;
  Ranges pixels_;
  Phase phase_;
  Parts parts_;
  Patch patch_;

  // The packed weights, and the halo that they are applied to.
  std::optional<Ranges> taps_;
  Chains chains_;
  Halo halo_;
  GroupPacker groups_;
  float *weights_, *planes_;
  int64_t weights_pitch_, plane_pitch_, least_term_;
  Offsets terms_, offsets_, results_;
  Streaks streaks_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
