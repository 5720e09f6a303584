#include "cpu/channel_sums.h"

#include "cpu/threads.h"
#include "cpu/tile.h"

namespace jaxconv::cpu {

void ChannelSums::start(const Box& box, Range channels) {
  if (!*this) return;
  place_ = box.place, channels_ = channels;
  image_blocks_ = {box.images.begin / layout_.images, ceil_div(box.images.end, layout_.images)};
  pitch_ = spread_pitch(channels.size() + kMostLanes - 1);
  const int64_t floats = image_blocks_.size() * layout_.rows * pitch_;
  // Only the bias gradient has one row, and a call may have it beside the others.
  sums_ = scratch(layout_.rows == 1 ? Buffer::kCotangentSums : Buffer::kResultSums, floats);
  std::fill_n(sums_, floats, 0.0f);
}

void ChannelSums::finish() const {
  const float* from = sums_;
  for (int64_t block = image_blocks_.begin; block < image_blocks_.end; ++block) {
    float* to = slots_.slot(block, place_) + channels_.begin;
    for (int64_t row = 0; row < layout_.rows; ++row, from += pitch_, to += layout_.channels) {
      std::copy_n(from, channels_.size(), to);
    }
  }
}

}  // namespace jaxconv::cpu
