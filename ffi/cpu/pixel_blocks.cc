#include "cpu/pixel_blocks.h"

namespace jaxconv::cpu {

PixelBlocks::PixelBlocks(const Plan& plan, const Buffers& buffers)
    : plan_(plan),
      whole_(make_phase(plan.problem, 0)),
      boxes_(plan.boxes()),
      segments_(plan.problem, plan.operands, buffers) {}

PixelBlocks::~PixelBlocks() = default;

void PixelBlocks::start(int64_t split, const Ranges& taps, int64_t x_channels,
                        int64_t dy_channels) {
  phase_ = under_taps(whole_, taps);
  x_channels_ = x_channels, dy_channels_ = dy_channels;
  boxes_left_ = share_of(boxes_.count(), split, plan_.splits);
}

const PixelBlock* PixelBlocks::next() {
  if (next_part_ == parts_.size()) {
    if (boxes_left_.empty()) return nullptr;
    segments_.cut(boxes_[boxes_left_.begin++], parts_);
    next_part_ = 0;
  }
  Part part = parts_[next_part_++];
  PixelBlock& block = blocks_[newest_ ^= 1];
  locate(part, 0, block);
  if (plan_.pairs) {
    Box& box = part.box;
    box.images = box.images + plan_.partner.images;
    for (int i = 0; i < kMaxRank; ++i) box.pixels[i] = box.pixels[i] + plan_.partner.pixels[i];
    locate(part, 1, block);
  }
  return &block;
}

// In a thread's buffer, the partners' patch follows the other.
void PixelBlocks::locate(const Part& part, int member, PixelBlock& block) const {
  const Point pixels = sizes(part.box.pixels);
  auto &x = block.x[member], &dy = block.dy[member];
  x.patch.locate(plan_.operands.lhs, phase_, part.box, x_channels_,
                 member ? block.x[0].patch.end() : 0);
  const Phase local = x.patch.phase_of(part);
  if (member == 0) {
    block.images = part.box.images.size();
    block.axes = local.axes;
    block.halo.shape(local.axes, pixels, sizes(local.axes, &Axis::kernel), block.images);
  }
  if (plan_.x_in_streaks(plan_.block)) {
    block.halo.list(local, x.streaks);
  } else {
    block.halo.list(local, x.rows);
  }

  dy.patch.locate(plan_.operands.rhs, pointwise(phase_), part.box, dy_channels_,
                  member ? block.dy[0].patch.end() : 0);
  if (plan_.dy_in_streaks(plan_.block)) {
    list_streaks(dy.patch.strides_from_corner(), pixels, dy.streaks);
  } else {
    list_offsets(dy.patch.strides_from_corner(), all_of(pixels), {0, block.images}, dy.rows);
  }
}

}  // namespace jaxconv::cpu
