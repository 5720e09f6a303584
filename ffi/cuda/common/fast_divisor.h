#pragma once

#include "core/types.h"

namespace jaxconv::cuda {

// Division by a run-time constant as one multiplication and a shift, for dividends below 2^31.
struct FastDivisor {
  struct Result {
    int quotient, remainder;
  };

  FastDivisor() = default;
  constexpr explicit FastDivisor(int divisor) : value(divisor) {
    while ((int64_t{1} << shift_) < divisor) ++shift_;
    // The multiplier is ceil(2^(31 + shift) / divisor), which fits 32 bits.
    multiplier_ = uint32_t(ceil_div(uint64_t{1} << (31 + shift_), uint64_t(divisor)));
  }

  JAXCONV_HOST_DEVICE constexpr int divide(int dividend) const {
    return uint32_t(uint64_t(2 * uint32_t(dividend)) * multiplier_ >> 32) >> shift_;
  }

  JAXCONV_HOST_DEVICE constexpr Result divmod(int dividend) const {
    const int quotient = divide(dividend);
    return {quotient, dividend - quotient * value};
  }

  int value = 1;

 private:
  uint32_t multiplier_ = uint32_t{1} << 31;
  int shift_ = 0;
};

// Removes the lowest digit of a mixed-radix `number`, and returns it.
JAXCONV_HOST_DEVICE constexpr int take_digit(int& number, const FastDivisor& radix) {
  const auto [rest, digit] = radix.divmod(number);
  number = rest;
  return digit;
}

}  // namespace jaxconv::cuda
