#include "core/problem.h"

#include <algorithm>
#include <numeric>
#include <ostream>

#include "core/error.h"

namespace jaxconv {
namespace {

// With these, no product that the backends form can overflow 64 bits.
constexpr int64_t kMaxSize = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxElements = int64_t{1} << 48;

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  out << name_of(tensor.dtype) << '[';
  for (size_t i = 0; i < tensor.shape.size(); ++i) out << (i ? "," : "") << tensor.shape[i];
  return out << ']';
}

// Lets `require` print a tensor, and only when it fails.
struct Shown {
  const Tensor& tensor;
  friend std::ostream& operator<<(std::ostream& out, Shown shown) { return out << shown.tensor; }
};

void check_sizes(const char* name, const Tensor& tensor, size_t axes) {
  require(tensor.shape.size() == axes, name, " must have ", axes, " axes, but is ", Shown{tensor});
  int64_t elements = 1;
  for (int64_t size : tensor.shape) {
    require(size >= 1 && size <= kMaxSize && size <= kMaxElements / elements, name, " is ",
            Shown{tensor}, ", but sizes must be 1 to 2^31 - 1, with at most 2^48 elements");
    elements *= size;
  }
}

int64_t in_range(const char* name, int64_t value, int64_t least, int64_t most = kMaxSize) {
  require(least <= value && value <= most, name, " must be ", least, " to ", most, ", but is ",
          value);
  return value;
}

Axis make_axis(const Params& params, int i, const Tensor& x, const Tensor& w, const Tensor& y) {
  const Axis axis{.input = x.shape[1 + i],
                  .output = y.shape[1 + i],
                  .kernel = w.shape[i],
                  .stride = in_range("stride", params.stride[i], 1),
                  .dilation = in_range("dilation", params.dilation[i], 1),
                  .padding_low = in_range("padding", params.padding_low[i], -kMaxSize)};
  require(axis.kernel == params.kernel_size[i], "kernel_size is ", params.kernel_size[i],
          " on axis ", i, ", but w is ", Shown{w});
  const int64_t padded =
      axis.input + axis.padding_low + in_range("padding", params.padding_high[i], -kMaxSize);
  const int64_t output = padded < axis.window() ? 0 : (padded - axis.window()) / axis.stride + 1;
  require(axis.output == output, "x ", Shown{x}, " and w ", Shown{w}, " give ", output,
          " outputs on axis ", i, ", but y is ", Shown{y});
  return axis;
}

// What no backend has a kernel for.
void check_dtypes(const Tensor& lhs, const Tensor& rhs, const Tensor& result) {
  require(rhs.dtype == lhs.dtype, "the operands differ in type: ", Shown{lhs}, " and ", Shown{rhs});
  require(result.dtype == lhs.dtype || result.dtype == Dtype::kFloat32, "the result is ",
          Shown{result}, ", but must be float32 or of the operands' type, ", name_of(lhs.dtype));
}

void check_fused(const FusedTensor& row, const Tensor& tensor, const Tensor& result) {
  switch (row.shape) {
    case FusedTensor::Shape::kPerChannel:
      return require(std::ranges::equal(tensor.shape, result.shape.last(1)), row.name, " is ",
                     Shown{tensor}, ", but needs one value for each channel of ", Shown{result});
    case FusedTensor::Shape::kLikeResult:
      return require(tensor.dtype == result.dtype && std::ranges::equal(tensor.shape, result.shape),
                     row.name, " is ", Shown{tensor}, ", but must match the result, ",
                     Shown{result});
  }
}

#define ROW(enumerator, name, ...) Named<Activation>{Activation::enumerator, name},
constexpr std::array kActivations = {JAXCONV_ACTIVATIONS(ROW)};
#undef ROW

auto find_row(const auto& table, auto matches, const auto&... complaint) {
  const auto row = std::ranges::find_if(table, matches);
  require(row != table.end(), complaint...);
  return row->value;
}

}  // namespace

int64_t Problem::lhs_elements() const {
  return operation == Operation::kBackwardData ? y_elements() : x_elements();
}

int64_t Problem::rhs_elements() const {
  return operation == Operation::kBackwardWeight ? y_elements() : w_elements();
}

int64_t Problem::result_elements() const {
  if (operation == Operation::kForward) return y_elements();
  return operation == Operation::kBackwardData ? x_elements() : w_elements();
}

int64_t Problem::result_channels() const {
  return operation == Operation::kBackwardData ? input_channels : output_channels;
}

int64_t Problem::fused_bytes(Fused tensor) const {
  if (!fusion.has(tensor)) return 0;
  switch (kFusedTensors[tensor].shape) {
    case FusedTensor::Shape::kPerChannel:
      return result_channels() * size_of(*fusion.dtypes[tensor]);
    case FusedTensor::Shape::kLikeResult:
      return result_bytes();
  }
  __builtin_unreachable();
}

Problem make_problem(const Params& params, const Tensors& tensors,
                     const Fusion::Epilogue& epilogue) {
  Problem problem;
  problem.operation =
      Operation(in_range("operation", params.operation, 0, int(Operation::kBackwardWeight)));
  problem.rank = in_range("the length of kernel_size", params.kernel_size.size(), 1, kMaxRank);
  for (auto values : {params.stride, params.dilation, params.padding_low, params.padding_high}) {
    require(values.size() == params.kernel_size.size(),
            "stride, dilation and padding need one value for each of the ", problem.rank, " axes");
  }

  const auto& [lhs, rhs, result, fused] = tensors;
  const bool to_x = problem.operation == Operation::kBackwardData;
  const bool to_w = problem.operation == Operation::kBackwardWeight;
  const Tensor& x = to_x ? result : lhs;
  const Tensor& w = to_w ? result : rhs;
  const Tensor& y = to_x ? lhs : to_w ? rhs : result;
  check_sizes("x", x, problem.rank + 2);
  check_sizes("w", w, problem.rank + 2);
  check_sizes("y", y, problem.rank + 2);

  problem.batch = x.shape.front();
  problem.input_channels = x.shape.back();
  problem.output_channels = w.shape.back();
  problem.groups = in_range("groups", params.groups, 1);
  require(w.shape[problem.rank] * problem.groups == problem.input_channels &&
              problem.output_channels % problem.groups == 0,
          "w ", Shown{w}, " does not fit x ", Shown{x}, " with ", problem.groups, " groups");
  require(y.shape.front() == problem.batch && y.shape.back() == problem.output_channels, "y ",
          Shown{y}, " needs the batch of x ", Shown{x}, " and the channels of w ", Shown{w});
  for (int i = 0; i < problem.rank; ++i) {
    problem.axes[kMaxRank - problem.rank + i] = make_axis(params, i, x, w, y);
  }

  check_dtypes(lhs, rhs, result);
  problem.lhs_dtype = lhs.dtype;
  problem.rhs_dtype = rhs.dtype;
  problem.result_dtype = result.dtype;

  problem.fusion.epilogue = epilogue;
  for (size_t i = 0; i < fused.size(); ++i) {
    if (fused[i]) problem.fusion.dtypes[i] = fused[i]->dtype;
  }
  require(!to_w || problem.fusion == Fusion{},
          "backward-weight takes no bias, residual or activation");
  for (size_t i = 0; i < fused.size(); ++i) {
    if (fused[i]) check_fused(kFusedTensors[i], *fused[i], result);
  }
  return problem;
}

void fold_width_into_channels(Problem& problem) {
  Axis& width = problem.axes.back();
  if (problem.groups != 1 || width.window() != width.kernel) return;
  const int64_t n =
      std::gcd(std::gcd(width.stride, width.kernel), std::gcd(width.input, width.padding_low));
  for (int64_t* size : {&width.stride, &width.kernel, &width.input, &width.padding_low}) *size /= n;
  width.dilation = 1;
  problem.input_channels *= n;
}

const char* name_of(Operation operation) {
  return std::array{"forward", "backward_data", "backward_weight"}[int(operation)];
}

const char* name_of(Dtype dtype) { return kDtypes[int(dtype)].name; }

Dtype dtype_named(std::string_view name) {
  return find_row(kDtypes, [&](auto row) { return row.name == name; }, "no kernel takes ", name);
}

Activation activation_named(std::string_view name) {
  return find_row(
      kActivations, [&](auto row) { return row.name == name; }, "no kernel has the activation ",
      name);
}

Activation activation_numbered(int64_t number) {
  return find_row(
      kActivations, [&](auto row) { return int64_t(row.value) == number; },
      "activation must be 0 to ", kActivations.size() - 1, ", but is ", number);
}

}  // namespace jaxconv
