#include "core/problem.h"

#include <algorithm>
#include <numeric>
#include <ostream>
#include <vector>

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

Axis make_axis(const Params& params, int i, const Tensor& x, const Tensor& w, const Tensor& y) {
  const Axis axis{.input = x.shape[1 + i],
                  .output = y.shape[1 + i],
                  .kernel = w.shape[i],
                  .stride = in_range("stride", params.stride[i], 1, kMaxSize),
                  .dilation = in_range("dilation", params.dilation[i], 1, kMaxSize),
                  .padding_low = in_range("padding", params.padding_low[i], -kMaxSize, kMaxSize)};
  require(axis.kernel == params.kernel_size[i], "kernel_size is ", params.kernel_size[i],
          " on axis ", i, ", but w is ", Shown{w});
  const int64_t padded = axis.input + axis.padding_low +
                         in_range("padding", params.padding_high[i], -kMaxSize, kMaxSize);
  const int64_t output = padded < axis.window() ? 0 : (padded - axis.window()) / axis.stride + 1;
  require(axis.output == output, "x ", Shown{x}, " and w ", Shown{w}, " give ", output,
          " outputs on axis ", i, ", but y is ", Shown{y});
  return axis;
}

void check_quantised(const Problem& problem) {
  const Fusion& fusion = problem.fusion;
  const bool is_int8 = problem.rhs_dtype == Dtype::kInt8;
  require(problem.operation != Operation::kBackwardWeight && fusion.input == Place::kLhs,
          "a quantised call cannot be a gradient");
  require(is_int8 || !fusion.has(kInputZeroPoint), "input_zero_point goes with int8");
  if (is_int8 && problem.result_dtype == Dtype::kInt32) {
    const uint32_t before =
        kPadModesStep | kStateStep | kSegmentsStep | kQuantiseStep | kZeroPointStep;
    return require(!(fusion.steps() & ~before) && fusion.epilogue == Fusion::Epilogue{} &&
                       !fusion.has(kBias) && !fusion.has(kResidual),
                   "an int32 result takes no epilogue");
  }
  require(is_float(problem.output_dtype()), "an 8-bit layer's output must be a float, but is ",
          name_of(problem.output_dtype()));
  require(!fusion.has(kResultQuantum) || problem.result_dtype == problem.rhs_dtype,
          "a requantised result must be ", name_of(problem.rhs_dtype), ", like rhs");
  const bool is_forward = problem.operation == Operation::kForward;
  const int64_t terms =
      problem.taps() * (is_forward ? problem.group_inputs() : problem.group_outputs());
  require(!is_int8 || terms <= kMaxExactTerms, "a sum of ", terms,
          " products could overflow int32; the limit is ", kMaxExactTerms);
}

// What no backend has a kernel for.
void check_dtypes(const Problem& problem, const Tensor& lhs, const Tensor& rhs,
                  const Tensor& result) {
  const Fusion& fusion = problem.fusion;
  if (fusion.has(kInputQuantum)) {
    require(is_float(lhs.dtype) && is_quantised(rhs.dtype),
            "input_quantum goes with a float lhs and an 8-bit rhs, not ", Shown{lhs}, " and ",
            Shown{rhs});
  } else {
    require(rhs.dtype == lhs.dtype, "the operands differ in type: ", Shown{lhs}, " and ",
            Shown{rhs});
  }
  require(!fusion.has(kBias) || is_float(*fusion.dtypes[kBias]), "the bias must be a float");
  if (is_quantised(rhs.dtype)) return check_quantised(problem);
  require(is_float(rhs.dtype), "no kernel multiplies ", name_of(rhs.dtype));
  require(!fusion.has(kInputZeroPoint) && !fusion.has(kResultQuantum),
          "only an 8-bit layer has a zero point or a quantum");
  require(result.dtype == lhs.dtype || result.dtype == Dtype::kFloat32, "the result is ",
          Shown{result}, ", but must be float32 or of the operands' type, ", name_of(lhs.dtype));
}

// Whether a fused tensor follows x. If not, it follows y.
bool follows_x(const Problem& problem, const FusedTensor& row) {
  if (row.of == FusedTensor::Of::kResult) return problem.operation == Operation::kBackwardData;
  return (row.of == FusedTensor::Of::kInput) != problem.is_transposed();
}

void check_fused(const Problem& problem, const FusedTensor& row, const Tensor& tensor,
                 const Tensor& like) {
  using enum FusedTensor::Shape;
  std::vector<int64_t> shape(like.shape.begin(), like.shape.end());
  Dtype dtype = Dtype::kFloat32;
  switch (row.shape) {
    case kPerChannel:
      dtype = tensor.dtype;
      [[fallthrough]];
    case kFloatPerChannel:
      shape = {shape.back()};
      break;
    case kFloatPerImage:
      shape.erase(shape.begin() + (tensor.shape.size() == 2), shape.end() - 1);
      break;
    case kFrames:
      shape[1] = problem.state_frames();
      check_sizes(row.name, tensor, shape.size());
      [[fallthrough]];
    case kWhole:
      dtype = row.of == FusedTensor::Of::kResult ? problem.output_dtype() : like.dtype;
      break;
    case kFloatPerPosition:
      shape.resize(2);
  }
  const Tensor wanted{dtype, shape};
  require(tensor.dtype == dtype && std::ranges::equal(tensor.shape, shape), row.name, " is ",
          Shown{tensor}, ", but must be ", Shown{wanted}, " to go with ", Shown{like});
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

Dtype Problem::output_dtype() const {
  if (!fusion.has(kResultQuantum)) return result_dtype;
  return fusion.dtypes[kKeptOutput].value_or(fusion.dtypes[kResidual].value_or(Dtype::kFloat32));
}

int64_t Problem::fused_bytes(Fused tensor) const {
  using enum FusedTensor::Shape;
  if (!fusion.has(tensor)) return 0;
  const bool is_x = follows_x(*this, kFusedTensors[tensor]);
  const int64_t size = size_of(*fusion.dtypes[tensor]), whole = is_x ? x_elements() : y_elements();
  const int64_t frames = is_x ? first_axis().input : first_axis().output;
  switch (kFusedTensors[tensor].shape) {
    case kPerChannel:
    case kFloatPerChannel:
    case kFloatPerImage:
      return (fusion.per_image[tensor] ? batch : 1) * (is_x ? input_channels : output_channels) *
             size;
    case kWhole:
      return whole * size;
    case kFrames:
      return whole / frames * state_frames() * size;
    case kFloatPerPosition:
      return batch * frames * size;
  }
  __builtin_unreachable();
}

bool Problem::is_transposed() const {
  return (operation == Operation::kBackwardData) == (fusion.input == Place::kLhs);
}

int64_t Problem::state_frames() const {
  const Axis& axis = first_axis();
  return std::max<int64_t>(
      0, is_transposed() ? (axis.window() - 1 - axis.padding_low) / axis.stride : axis.padding_low);
}

Problem make_problem(const Params& params, const Tensors& tensors, const StepOptions& options) {
  Problem problem;
  problem.operation = numbered("operation", params.operation, Operation::kBackwardWeight);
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
  problem.groups = in_range("groups", params.groups, 1, kMaxSize);
  require(w.shape[problem.rank] * problem.groups == problem.input_channels &&
              problem.output_channels % problem.groups == 0,
          "w ", Shown{w}, " does not fit x ", Shown{x}, " with ", problem.groups, " groups");
  require(y.shape.front() == problem.batch && y.shape.back() == problem.output_channels, "y ",
          Shown{y}, " needs the batch of x ", Shown{x}, " and the channels of w ", Shown{w});
  for (int i = 0; i < problem.rank; ++i) {
    problem.axes[kMaxRank - problem.rank + i] = make_axis(params, i, x, w, y);
  }

  problem.lhs_dtype = lhs.dtype;
  problem.rhs_dtype = rhs.dtype;
  problem.result_dtype = result.dtype;

  Fusion& fusion = problem.fusion;
  static_cast<StepOptions&>(fusion) = options;
  fusion.pad_modes = {};
  std::copy_n(options.pad_modes.begin(), problem.rank, fusion.pad_modes.end() - problem.rank);
  for (size_t i = 0; i < fused.size(); ++i) {
    if (!fused[i]) continue;
    fusion.dtypes[i] = fused[i]->dtype;
    fusion.per_image[i] =
        kFusedTensors[i].shape == FusedTensor::Shape::kFloatPerImage && fused[i]->shape.size() == 2;
  }
  check_dtypes(problem, lhs, rhs, result);
  check_steps(problem);
  for (size_t i = 0; i < fused.size(); ++i) {
    const FusedTensor& row = kFusedTensors[i];
    if (fused[i]) check_fused(problem, row, *fused[i], follows_x(problem, row) ? x : y);
  }
  return problem;
}

void fold_width_into_channels(Problem& problem) {
  Axis& width = problem.axes.back();
  if (problem.groups != 1 || width.window() != width.kernel) return;
  // The others take a pixel or its channels as they are, at least in x.
  const bool reads_x = problem.operation != Operation::kBackwardData;
  const uint32_t on_y =
      kKeptSumsStep | kNormStep | kStatisticsStep | kImageScaleStep | kRequantiseStep;
  if (problem.fusion.steps() & ~(kScaleStep | kLateResidualStep | on_y * reads_x)) return;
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

}  // namespace jaxconv
