// CUTLASS's Ampere forward convolution: cp.async, ldmatrix and mma.sync.
#include <cutlass/conv/kernel/default_conv2d_fprop.h>
#include <cutlass/device_kernel.h>

#include "host.h"

using namespace cutlass;

#include "variant.h"

using Layout = layout::TensorNHWC;
using Swizzle = gemm::threadblock::GemmIdentityThreadblockSwizzle<>;
using Tile = gemm::GemmShape<64, 64, 64 / sizeof(Element)>;
using Operator =
    std::conditional_t<sizeof(Element) == 1, arch::OpMultiplyAddSaturate, arch::OpMultiplyAdd>;
using Convolution = conv::kernel::DefaultConv2dFprop<
    Element, Layout, Element, Layout, Sum, Layout, Sum, arch::OpClassTensorOp, arch::Sm80, Tile,
    gemm::GemmShape<32, 32, Tile::kK>, gemm::GemmShape<16, 8, 32 / sizeof(Element)>,
    epilogue::thread::LinearCombination<Sum, 4, Sum, Sum>, Swizzle, 3, Operator>::Kernel;

void* instantiated = reinterpret_cast<void*>(Kernel<Convolution>);

template <class T>
TensorRef<T, Layout> packed(void* data, Tensor4DCoord extent) {
  return {static_cast<T*>(data), Layout::packed(extent)};
}

bool prepare(const Geometry* g, void* a, void* b, void* result, void*, Launch* launch) {
  // Left to itself, CUTLASS makes the output of a dilated convolution too small.
  auto outputs = [&](int i) {
    const int reach = (g->taps[i] - 1) * g->dilation[i] + 1;
    return (g->size[i] + g->low[i] + g->high[i] - reach) / g->stride[i] + 1;
  };
  const conv::Conv2dProblemSize problem(
      {g->batch, g->size[0], g->size[1], g->channels},
      {g->filters, g->taps[0], g->taps[1], g->channels},
      {g->low[0], g->high[0], g->low[1], g->high[1]}, {g->stride[0], g->stride[1]},
      {g->dilation[0], g->dilation[1]},
      Tensor4DCoord{g->batch, outputs(0), outputs(1), g->filters});
  const auto output = packed<Sum>(result, problem.output_extent());
  const Convolution::Params params({problem,
                                    packed<Element>(a, problem.activation_extent()),
                                    packed<Element>(b, problem.filter_extent()),
                                    output,
                                    output,
                                    {Sum(1), Sum(0)}});
  launch->set(Swizzle::get_grid_shape(params.grid_tiled_shape), Convolution::kThreadCount,
              sizeof(Convolution::SharedStorage), params);
  return true;
}
