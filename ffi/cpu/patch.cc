#include "cpu/patch.h"

namespace jaxconv::cpu {
namespace {

// With all the slots that the outputs read, padding or not.
PatchAxis without_gaps(const Axis& axis, Range outputs) {
  const int64_t span = (outputs.size() - 1) * axis.stride + 1;
  PatchAxis patch{.first = outputs.begin * axis.stride - axis.padding_low,
                  .stride = axis.stride,
                  .dilation = axis.dilation};
  if (axis.kernel == 0) {
    patch.run = patch.jump = 1;
    return patch;
  }
  if (axis.kernel > 1 && axis.dilation > span) {
    patch.run = patch.dilation = span, patch.jump = axis.dilation;
    patch.slots.end = axis.kernel * span;
  } else if (axis.stride > axis.window()) {
    patch.run = patch.stride = axis.window(), patch.jump = axis.stride;
    patch.slots.end = outputs.size() * axis.window();
  } else {
    patch.run = patch.jump = patch.slots.end = span + axis.window() - 1;
  }
  return patch;
}

}  // namespace

PatchAxis PatchAxis::staged(const Axis& axis, Range outputs) {
  PatchAxis patch = without_gaps(axis, outputs);
  patch.slots = patch.slots_of({0, axis.input});
  return patch;
}

PatchAxis PatchAxis::in_place(const Axis& axis, Range outputs, Range positions) {
  return {.first = positions.begin,
          .run = positions.size(),
          .jump = positions.size(),
          .stride = axis.stride,
          .dilation = axis.dilation,
          .lead = outputs.begin * axis.stride - axis.padding_low - positions.begin,
          .slots = {0, positions.size()}};
}

Range PatchAxis::slots_of(Range positions) const {
  const auto slots_before = [&](int64_t position) {
    const int64_t way = std::max<int64_t>(position - first, 0);
    const int64_t count = run == jump ? way : way / jump * run + std::min(way % jump, run);
    return std::clamp(count, slots.begin, slots.end);
  };
  return {slots_before(positions.begin), slots_before(positions.end)};
}

double staged_pixels(const Axes& axes, const Point& outputs) {
  double pixels = 1;
  for (int i = 0; i < kMaxRank; ++i) {
    pixels *= std::min(without_gaps(axes[i], {0, outputs[i]}).slots.size(), axes[i].input);
  }
  return pixels;
}

Patch::Patch() = default;
Patch::~Patch() = default;

void Patch::read_in_place(const Operand& operand, const Phase& phase, const Box& box) {
  phase_ = phase, box_ = box, pitch_ = 0;
  for (int i = 0; i < kMaxRank; ++i) {
    axes_[i] = PatchAxis::in_place(phase.axes[i], box.pixels[i],
                                   Range{0, operand.size[i]} + operand.low[i]);
  }
  phase_.source = Strides::dense(operand.size, operand.channels);
  phase_.source.origin = phase_.source.at({}, box.images.begin);
}

void Patch::stage(const Operand& operand, const Phase& phase, const Box& box, int64_t pitch,
                  int64_t origin) {
  phase_ = phase, box_ = box, pitch_ = pitch;
  for (int i = 0; i < kMaxRank; ++i) {
    axes_[i] = PatchAxis::staged(phase.axes[i], box.pixels[i]);
    list_stretches(operand, i);
  }
  phase_.source = Strides::dense(sizes({axes_[0].slots, axes_[1].slots, axes_[2].slots}), pitch);
  phase_.source.origin = origin;
  list_copies(operand);
}

void Patch::locate(const Operand& operand, const Phase& phase, const Box& box, int64_t pitch,
                   int64_t origin) {
  if (operand.is_staged()) return stage(operand, phase, box, pitch, origin);
  read_in_place(operand, phase, box);
}

Phase Patch::phase_of(const Part& part) const {
  Phase phase = phase_;
  Point first_slot;
  for (int i = 0; i < kMaxRank; ++i) {
    const PatchAxis& patch = axes_[i];
    const Range slots = patch.slots_of(part.sources[i]), outputs = part.box.pixels[i];
    const int64_t skipped = (outputs.begin - box_.pixels[i].begin) * patch.stride;
    phase.axes[i] = {.input = slots.size(),
                     .output = outputs.size(),
                     .kernel = phase_.axes[i].kernel,
                     .stride = patch.stride,
                     .dilation = patch.dilation,
                     .padding_low = slots.begin - patch.lead - skipped};
    first_slot[i] = slots.begin - patch.slots.begin;
  }
  phase.source.origin = phase_.source.at(first_slot, part.box.images.begin - box_.images.begin);
  phase.result.origin = phase_.result.at(corner(part.box.pixels), part.box.images.begin);
  return phase;
}

void Patch::list_stretches(const Operand& operand, int axis) {
  const PatchAxis& patch = axes_[axis];
  const int64_t size = operand.size[axis], low = operand.low[axis];
  const PadMode mode = operand.modes[axis];
  stretches_[axis].clear();
  for (int64_t slot = patch.slots.begin; slot < patch.slots.end;) {
    const int64_t position = patch.position(slot) - low;
    Stretch stretch{.slot = slot - patch.slots.begin, .position = position, .count = 1};
    if (position < 0 && mode == PadMode::kConstant) {
      stretch.position += low, stretch.count = -position, stretch.in_state = true;
    } else {
      stretch.position = repeated(position, size, mode);
      const bool ascends = stretch.position == position || mode == PadMode::kWrap;
      if (ascends) stretch.count = size - stretch.position;
    }
    stretch.count = std::min({stretch.count, patch.run - slot % patch.run, patch.slots.end - slot});
    // Only along the width are neighbours next to each other in memory.
    if (axis < kMaxRank - 1) stretch.count = 1;
    stretches_[axis].push_back(stretch);
    slot += stretch.count;
  }
}

void Patch::list_copies(const Operand& operand) {
  Point state_size = operand.size;
  for (int i = 0; i < kMaxRank; ++i) {
    if (operand.modes[i] == PadMode::kConstant && operand.low[i] > 0)
      state_size[i] = operand.low[i];
  }
  const Strides own = Strides::dense(operand.size, operand.channels);
  const Strides state = Strides::dense(state_size, operand.channels);

  const auto add = [&](const Copy& copy) {
    if (!copies_.empty()) {
      Copy& last = copies_.back();
      if (last.image == copy.image && last.from_state == copy.from_state &&
          last.from + last.pixels * operand.channels == copy.from) {
        last.pixels += copy.pixels;
        return;
      }
    }
    copies_.push_back(copy);
  };
  copies_.clear();
  for (int64_t image = box_.images.begin; image < box_.images.end; ++image) {
    for (const Stretch& d : stretches_[0]) {
      for (const Stretch& h : stretches_[1]) {
        for (const Stretch& w : stretches_[2]) {
          const bool in_state = d.in_state || h.in_state || w.in_state;
          add({.image = image,
               .from = (in_state ? state : own).at({d.position, h.position, w.position}, image),
               .to = phase_.source.at({d.slot, h.slot, w.slot}, image - box_.images.begin),
               .pixels = w.count,
               .from_state = in_state});
        }
      }
    }
  }
}

PatchWalker::PatchWalker(const Problem& problem, const Operands& operands, const Buffers& buffers)
    : source_(operands.lhs), segments_(problem, operands, buffers) {}

PatchWalker::~PatchWalker() = default;

void PatchWalker::start(const Phase& phase, const Box& box, int64_t channels) {
  phase_ = phase, channels_ = channels;
  in_place_ = next_ = 0;
  parts_.clear();
  if (!empty(box.pixels)) segments_.cut(box, parts_);
  if (source_.changes_in_patches()) return;
  edges_.clear();
  for (Part& part : parts_) part = peel(part, source_, phase.axes, edges_);
  std::erase_if(parts_, [](const Part& part) { return empty(part.box.pixels); });
  in_place_ = parts_.size();
  parts_.insert(parts_.end(), edges_.begin(), edges_.end());
}

bool PatchWalker::next() {
  if (next_ == parts_.size()) return false;
  if (next_++ < in_place_) {
    patch_.read_in_place(source_, phase_, part().box);
  } else {
    patch_.stage(source_, phase_, part().box, channels_);
  }
  return true;
}

}  // namespace jaxconv::cpu
