// The epilogue of the kernels that work from plain pointers.
#pragma once

#include "cuda/common/vector.cuh"

namespace jaxconv::cuda {

// Finishes kRun neighbouring channels, of which the first `count` exist, in any number of rows.
// kDtype is the operands' type.
template <Dtype kDtype, int kRun>
class Writer {
 public:
  __device__ Writer(const Destination& destination, int part, int channel, int count)
      : to_(destination), first_(part * destination.part_stride + channel), count_(count) {
    const Epilogue& e = to_.epilogue;
    if (!e.bias) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) bias_[i] = load_as_float(e.bias, e.bias_dtype, channel + i);
    }
  }

  // sums[i] goes to the result's row `row_of(i)`.
  template <int kRows>
  __device__ void write(float (&sums)[kRows][kRun], auto row_of) const {
    if (count_ <= 0) return;
    if (to_.epilogue.bias) {
#pragma unroll
      for (auto& row : sums) add(row, bias_);
    }
    if (!to_.aligned) return write_elements(sums, row_of);

    if (to_.epilogue.residual) {
      for_each_row(static_cast<const char*>(to_.epilogue.residual), sums, row_of,
                   [&]<Dtype kResult>(auto& row, const char* address) {
                     float residual[kRun];
                     load_vector<kResult>(residual, address);
                     add(row, residual);
                   });
    }
    activate(to_.epilogue.activation, reinterpret_cast<float (&)[kRows * kRun]>(sums));
    for_each_row(
        static_cast<char*>(to_.epilogue.result), sums, row_of,
        [&]<Dtype kResult>(auto& row, char* address) { store_vector<kResult>(address, row); });
  }

 private:
  __device__ static void add(float (&sums)[kRun], const float (&terms)[kRun]) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] += terms[i];
  }

  // Gives `body` the result's type, and each row with its address in `tensor`.
  template <int kRows>
  __device__ void for_each_row(auto* tensor, float (&sums)[kRows][kRun], auto row_of,
                               auto body) const {
    auto visit = [&]<Dtype kResult>() {
      const uint32_t row_bytes = to_.channels * size_of(kResult);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const Row row = row_of(i);
        auto* address = row_address(tensor + first_ * size_of(kResult), row.index, row_bytes);
        if (row.exists) body.template operator()<kResult>(sums[i], address);
      }
    };
    if (kDtype == Dtype::kFloat32 || to_.epilogue.result_dtype == kDtype) {
      visit.template operator()<kDtype>();
    } else {
      visit.template operator()<Dtype::kFloat32>();
    }
  }

  // This path is rare, so it is kept short: the rows move up to meet one copy of the code.
  template <int kRows>
  __device__ void write_elements(float (&sums)[kRows][kRun], auto row_of) const {
#pragma unroll 1
    for (int i = 0; i < kRows; ++i) {
      if (const Row row = row_of(i); row.exists) write_elements(sums[0], row.index);
#pragma unroll
      for (int j = 0; j < (kRows - 1) * kRun; ++j) {
        sums[j / kRun][j % kRun] = sums[j / kRun + 1][j % kRun];
      }
    }
  }

  __device__ void write_elements(float (&sums)[kRun], int row) const {
    const Epilogue& e = to_.epilogue;
    const Dtype dtype = e.result_dtype == Dtype::kFloat32 ? Dtype::kFloat32 : kDtype;
    const int64_t first = first_ + int64_t(row) * to_.channels;
    if (e.residual) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < count_) sums[i] += load_as_float(e.residual, dtype, first + i);
      }
    }
    activate(e.activation, sums);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count_) store_rounded(e.result, dtype, first + i, sums[i]);
    }
  }

  const Destination& to_;
  int64_t first_;
  int count_;
  float bias_[kRun] = {};
};

}  // namespace jaxconv::cuda
