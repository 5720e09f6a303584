// What is fused into a convolution, apart from any kernel:
//
//   result = round(activation(convolve(lhs, rhs) + bias + residual))
//
// A backend reads these lists with structured bindings, as in `auto [bias, residual] = fused`, so
// that a new entry fails to compile until the backend knows it.
#pragma once

#include <array>
#include <compare>
#include <optional>

#include "core/types.h"

namespace jaxconv {

// An operand or a result that a call has only if it fuses the step that needs it.
struct FusedTensor {
  enum class Role { kOperand, kResult };
  enum class Shape {
    kPerChannel,  // One value, of any dtype, for each channel of the result.
    kLikeResult,  // The result's shape and dtype, but never its memory.
  };

  const char* name;
  Role role;
  Shape shape;

  bool is_result() const { return role == Role::kResult; }
};

// Checking a call and finding its buffers both follow from these rows. A call has its arrays in
// this order, so a new row goes at the end.
enum Fused { kBias, kResidual };
inline constexpr std::array kFusedTensors = {
    FusedTensor{"bias", FusedTensor::Role::kOperand, FusedTensor::Shape::kPerChannel},
    FusedTensor{"residual", FusedTensor::Role::kOperand, FusedTensor::Shape::kLikeResult},
};

// Indexed by Fused.
template <class T>
using PerFusedTensor = std::array<T, kFusedTensors.size()>;

struct Fusion {
  // The steps on lhs before the multiplication. There are none yet.
  struct Prologue {
    auto operator<=>(const Prologue&) const = default;
  };

  // The steps on the float32 sums, beyond those that a tensor's presence implies.
  struct Epilogue {
    Activation activation = Activation::kNone;

    auto operator<=>(const Epilogue&) const = default;
  };

  Prologue prologue;
  Epilogue epilogue;
  PerFusedTensor<std::optional<Dtype>> dtypes;  // Empty for a tensor that is absent.

  bool has(Fused tensor) const { return dtypes[tensor].has_value(); }
  auto operator<=>(const Fusion&) const = default;
};

}  // namespace jaxconv
