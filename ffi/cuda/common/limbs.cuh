// Full float32 on tensor cores, which read only tf32 and truncate their sums.
//
// A float32 is two *limbs* of tf32, and a product is three of theirs:
//
//   a * b  =  low(a) * high(b)  +  high(a) * low(b)  +  high(a) * high(b)
//
// That leaves out less than 2^-20 of it. Kernels add the small products first, while the sum is
// too small to cut them short, and then soon `promote` it.
#pragma once

#include <cmath>
#include <cstdint>

namespace jaxconv::cuda {

struct Limbs {
  float high, low;
};

// The high limb is finite, and is zero only if the value is. An infinity or a NaN goes into the low
// limb, which meets only high ones, so it gives what it would give in float32. The high limb is cut
// and not rounded: all three products then have one sign, and overflow in the same direction.
__device__ inline Limbs limbs_of(float value) {
  constexpr float kLeast = 0x1p-136f, kLargest = 0x1.ffcp127f;  // Of tf32.
  constexpr uint32_t kTf32Bits = 0xffffe000;
  float size = fminf(fabsf(value), kLargest);
  if (value != 0) size = fmaxf(size, kLeast);
  const float high = __uint_as_float(__float_as_uint(copysignf(size, value)) & kTf32Bits);
  float low = value - high;
  // Tensor cores will cut the low limb too. This makes that a rounding, unless it could overflow.
  if (size < kLargest) low *= 1 + 0x1p-11f;
  return {high, low};
}

// Moves what the tensor cores have summed into `total`, rounding to nearest. What that rounding
// loses stays in `recent` for them to add to, so the error does not grow with the length of the
// sum. This is Kahan's summation, with no register of its own.
__device__ inline void promote(float& total, float& recent) {
  const float sum = total + recent, moved = sum - total;
  if (fabsf(sum) < INFINITY) recent -= moved;
  total = sum;
}

}  // namespace jaxconv::cuda
