// One of CUTLASS's Hopper convolutions, chosen by the types in variant.h.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include <cudaTypedefs.h>

// CUTLASS encodes its tensor maps with the simulator's driver.
static PFN_cuTensorMapEncodeTiled_v12000 encode_tiled;
static PFN_cuTensorMapEncodeIm2col_v12000 encode_im2col;
#define cuTensorMapEncodeTiled cuTensorMapEncodeTiled_simulated
#define cuTensorMapEncodeIm2col cuTensorMapEncodeIm2col_simulated
template <class... Arguments>
CUresult cuTensorMapEncodeTiled(Arguments... arguments) {
  return encode_tiled(arguments...);
}
template <class... Arguments>
CUresult cuTensorMapEncodeIm2col(Arguments... arguments) {
  return encode_im2col(arguments...);
}

// The order of these matters.
// clang-format off
#include <cutlass/kernel_hardware_info.hpp>
#include <cute/tensor.hpp>
#include <cutlass/conv/collective/collective_builder.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/conv/kernel/conv_universal.hpp>
#include <cutlass/device_kernel.h>
#include <cutlass/util/packed_stride.hpp>
// clang-format on

#include "host.h"

using namespace cute;
using namespace cutlass;

#include "variant.h"

constexpr int kAlignment = 16 / sizeof(Element), kResultAlignment = 16 / sizeof(Result);

using Epilogue = epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, Cluster,
    epilogue::collective::EpilogueTileAuto, Sum, Sum, void, ResultLayout, kResultAlignment, Result,
    ResultLayout, kResultAlignment, Schedule>::CollectiveOp;
using Mainloop = conv::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, kOperator, Element, OperandLayout,
    kAlignment, Element, OperandLayout, kAlignment, Sum, TileShape, Cluster,
    conv::collective::StageCount<4>, conv::collective::KernelScheduleAuto>::CollectiveOp;
constexpr int kRank = Mainloop::DispatchPolicy::NumSpatialDimensions;
using Problem = conv::ConvProblemShape<kOperator, kRank>;
using Convolution = conv::kernel::ConvUniversal<Problem, Mainloop, Epilogue>;

void* instantiated = reinterpret_cast<void*>(device_kernel<Convolution>);

static Problem make_problem(const Geometry& g) {
  Problem::TensorExtent input{g.batch}, filter{g.filters};
  Problem::SpatialExtent low, high, stride, dilation;
  for (int i = 0; i < kRank; ++i) {
    input[i + 1] = g.size[i], filter[i + 1] = g.taps[i];
    low[i] = g.low[i], high[i] = g.high[i], stride[i] = g.stride[i], dilation[i] = g.dilation[i];
  }
  input[kRank + 1] = filter[kRank + 1] = g.channels;
  return Problem(conv::Mode::kCrossCorrelation, input, filter, low, high, stride, dilation, 1);
}

template <class Strides>
static Strides result_strides(const Problem& problem) {
  Strides strides;
  if constexpr (kOperator == conv::Operator::kWgrad) {
    strides = make_cute_packed_stride(strides, problem.shape_C, problem.stride_C, kOperator);
  } else {
    for_each(make_seq<kRank + 1>{},
             [&](auto i) { get<0, i>(strides) = problem.stride_C[kRank - i]; });
  }
  return strides;
}

bool prepare(const Geometry* geometry, void* a, void* b, void* result, void* get_proc_address,
             Launch* launch) {
  const auto find = reinterpret_cast<PFN_cuGetProcAddress_v12000>(get_proc_address);
  find("cuTensorMapEncodeTiled", reinterpret_cast<void**>(&encode_tiled), 12000, 0, nullptr);
  find("cuTensorMapEncodeIm2col", reinterpret_cast<void**>(&encode_im2col), 12000, 0, nullptr);

  const Problem problem = make_problem(*geometry);
  const auto strides = result_strides<Convolution::StrideD>(problem);
  const Convolution::Arguments arguments(
      problem, {static_cast<Element*>(a), static_cast<Element*>(b)},
      {{}, nullptr, strides, static_cast<Result*>(result), strides});
  if (!Convolution::can_implement(arguments)) return false;
  const auto params = Convolution::to_underlying_arguments(arguments, nullptr);
  launch->set(Convolution::get_grid_shape(params), Convolution::MaxThreadsPerBlock,
              Convolution::SharedStorageSize, params);
  return true;
}
