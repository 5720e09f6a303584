// The mean and the variance of the result, read back while it is still in the first cache.
//
// Squares of the values would cancel where the mean is much larger than the deviation. So the sums
// are of distances from a centre, which moves to the mean each time that the count has doubled.
#pragma once

#include "cpu/kernels/elements.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Of one vector of channels.
struct Moments {
  Vector sum, squares, centre, count;

  // An infinite centre would turn an infinite mean into NaN.
  [[gnu::always_inline]] void move_centre(Vector wanted) {
    const Vector next = wanted - wanted == 0.0f ? wanted : centre, move = next - centre;
    const Vector moved = count * move;
    squares -= move * (2.0f * sum - moved);
    sum -= moved;
    centre = next;
  }
};

// Adds some columns of some pixels of one image. `result` is at the first of the task's channels.
template <class T>
[[gnu::noinline]] void add_moments(const T* result, std::span<const int64_t> pixels, Range columns,
                                   ChannelSums& sums, int64_t image) {
  float *const sum = sums.row(image, kFirstSum), *const squares = sums.row(image, kSecondSum);
  float *const centre = sums.row(image, kCentre), *const count = sums.row(image, kCount);
  const auto before = uint64_t(count[columns.begin]);
  // Whether the count passes a power of two, as it does the first time.
  const bool doubles = (before ^ (before + pixels.size())) > before;

  for (int64_t i = columns.begin; i < columns.end; i += kLanes) {
    const SomeLanes lanes(columns.end - i);
    Moments all{load(sum + i), load(squares + i), load(centre + i), load(count + i)};
    if (before == 0) all.move_centre(lanes.load(result + pixels[0] + i));
    Vector new_sum{}, new_squares{};
    for (int64_t pixel : pixels) {
      const Vector distance = lanes.load(result + pixel + i) - all.centre;
      new_sum += distance;
      new_squares = multiply_add(distance, distance, new_squares);
    }
    all.sum += new_sum, all.squares += new_squares, all.count += float(pixels.size());
    if (doubles) {
      all.move_centre(all.centre + all.sum / all.count);
      lanes.store(centre + i, all.centre);
    }
    lanes.store(sum + i, all.sum);
    lanes.store(squares + i, all.squares);
    lanes.store(count + i, all.count);
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
