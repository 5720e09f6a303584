// One convolution, as every backend sees it.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "core/fusion.h"

namespace jaxconv {

// Output position o reads input position o * stride + tap * dilation - padding_low. Positions
// outside the input are zero, so `output` says all there is to say about the high padding.
struct Axis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding_low = 0;

  int64_t window() const { return (kernel - 1) * dilation + 1; }
  auto operator<=>(const Axis&) const = default;
};

// Names follow the forward convolution, whatever the operation. All tensors are dense:
//   x  [batch, *input, input_channels]
//   w  [*kernel, input_channels / groups, output_channels]
//   y  [batch, *output, output_channels]
// No size is zero.
struct Problem {
  Operation operation = Operation::kForward;
  int rank = 1;
  std::array<Axis, kMaxRank>
      axes;  // Depth, height, width. Below rank 3 the first ones are trivial.
  int64_t batch = 1;
  int64_t input_channels = 1;
  int64_t output_channels = 1;
  int64_t groups = 1;
  Dtype lhs_dtype = Dtype::kFloat32;
  Dtype rhs_dtype = Dtype::kFloat32;
  Dtype result_dtype = Dtype::kFloat32;
  Fusion fusion;
  bool reassociates = false;  // Values may be added before they are multiplied, as Winograd does.

  int64_t taps() const { return volume(&Axis::kernel); }
  int64_t input_pixels() const { return batch * volume(&Axis::input); }
  int64_t output_pixels() const { return batch * volume(&Axis::output); }
  int64_t group_inputs() const { return input_channels / groups; }
  int64_t group_outputs() const { return output_channels / groups; }

  int64_t x_elements() const { return input_pixels() * input_channels; }
  int64_t w_elements() const { return taps() * group_inputs() * output_channels; }
  int64_t y_elements() const { return output_pixels() * output_channels; }
  int64_t lhs_elements() const;
  int64_t rhs_elements() const;
  int64_t result_elements() const;
  int64_t result_channels() const;
  // The type of the residual and of kept_output. It is the result's, unless that is requantised.
  Dtype output_dtype() const;

  int64_t lhs_bytes() const { return lhs_elements() * size_of(lhs_dtype); }
  int64_t rhs_bytes() const { return rhs_elements() * size_of(rhs_dtype); }
  int64_t result_bytes() const { return result_elements() * size_of(result_dtype); }
  int64_t fused_bytes(Fused tensor) const;  // Zero if it is absent.

  // Whether the layer's input is y, so that the layer itself is a backward-data.
  bool is_transposed() const;
  // The caller's first spatial axis, along which a state and segments run.
  const Axis& first_axis() const { return axes[kMaxRank - rank]; }
  // The positions before the input's first, on that axis, that reach the output: a state's length.
  int64_t state_frames() const;

  auto operator<=>(const Problem&) const = default;

 private:
  int64_t volume(int64_t Axis::* size) const {
    return axes[0].*size * axes[1].*size * axes[2].*size;
  }
};

// So many products of int8 cannot overflow int32, whatever the zero point. Only an int32 result
// may have more.
inline constexpr int64_t kMaxExactTerms = 1 << 16;

// The memory of one Problem. `Operation` says which tensors lhs, rhs and result are.
struct Buffers {
  const void* lhs;
  const void* rhs;
  void* result;
  PerFusedTensor<void*> fused;  // Null for a tensor that is absent.
  void* workspace;              // Starts as garbage.
  size_t workspace_bytes;
};

// jaxconv.ConvolutionParams, as the custom call carries it.
struct Params {
  int64_t operation;
  std::span<const int64_t> kernel_size, stride, dilation, padding_low, padding_high;
  int64_t groups;
};

struct Tensor {
  Dtype dtype;
  std::span<const int64_t> shape;
};

struct Tensors {
  Tensor lhs, rhs, result;
  PerFusedTensor<std::optional<Tensor>> fused;
};

// Trusts nothing: throws std::invalid_argument unless the parts describe one convolution.
// The options have a pad mode for each of the caller's axes, first to last.
Problem make_problem(const Params& params, const Tensors& tensors, const StepOptions& options);

// The part of that which says which steps go together.
void check_steps(const Problem& problem);

// The same memory as a problem with fewer, wider pixels. Where the window moves along the width in
// whole multiples of n pixels, those n are one pixel with n times the channels. A problem whose
// steps would notice stays as it is.
void fold_width_into_channels(Problem& problem);

template <class Enum>
struct Named {
  Enum value;
  const char* name;
};

#define JAXCONV_ROW(enumerator, name, bytes) Named<Dtype>{Dtype::enumerator, name},
inline constexpr std::array kDtypes = {JAXCONV_DTYPES(JAXCONV_ROW)};
#undef JAXCONV_ROW

const char* name_of(Operation operation);
const char* name_of(Dtype dtype);

// These throw std::invalid_argument for what the tables in types.h lack.
Dtype dtype_named(std::string_view name);
Activation activation_named(std::string_view name);

}  // namespace jaxconv
