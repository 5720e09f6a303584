// How the kernels that work from plain pointers hand their sums to the epilogue.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/ptx/warp.cuh"
#include "cuda/common/vector.cuh"

namespace jaxconv::cuda {

// Finishes kRun neighbouring channels, of which the first `count` exist, in any number of rows.
// The result is float32 or of the operands' kDtype: destination_for refuses any other. A weight
// gradient has no steps, and its kernel is the shorter for saying so.
template <Dtype kDtype, int kRun, bool kHasSteps = true>
class Writer {
 public:
  __device__ Writer(const Destination& destination, int part, int channel, int count)
      : to_(destination),
        first_(part * destination.part_stride + channel),
        count_(count),
        steps_(to_.epilogue, count, ChannelsFrom{channel}) {}

  // sums[i] goes to the result's row `row_of(i)`.
  template <int kRows, class RowOf>
  __device__ void write(float (&sums)[kRows][kRun], RowOf row_of) const {
    if (count_ <= 0) return;
    const VectorFragment<kRows, RowOf> fragment{reinterpret_cast<float (&)[kRows * kRun]>(sums),
                                                *this, row_of};
    if constexpr (!kHasSteps) {
      fragment.in_batches([](auto&& batch) { batch.store(); });
    } else if (to_.aligned && !to_.epilogue.has_steps && to_.epilogue.result_dtype == kDtype) {
      fragment.store_narrow();
    } else {
      steps_.finish_keeping_sums(fragment);
    }
  }

 private:
  template <int kRows, class RowOf>
  struct VectorFragment {
    float (&sums)[kRows * kRun];
    const Writer& writer;
    const RowOf& row_of;

    __device__ void for_each_channel(const ChannelRun<kRun>& channels, auto step) const {
#pragma unroll
      for (int i = 0; i < kRows * kRun; ++i) {
        step(sums[i], channels.values[i % kRun]);
        ptx::pin(sums[i]);  // Or the compiler keeps a copy of the sums from before the step.
      }
    }

    __device__ void for_each_element(const auto& data, auto step) const {
      for_each_row(static_cast<const char*>(data), [&]<Dtype kResult>(auto& row, auto* address) {
        float values[kRun];
        load_vector<kResult>(values, address);
#pragma unroll
        for (int i = 0; i < kRun; ++i) step(row[i], values[i]);
      });
    }

    // Unaligned rows are rare, so their path is kept short: they move up to meet one copy of it.
    __device__ void in_batches(auto body) const {
      const Destination& to = writer.to_;
      if (to.aligned) return body(*this);
#pragma unroll 1
      for (int i = 0; i < kRows; ++i) {
        if (const Row row = row_of(i); row.exists) {
          const Dtype dtype =
              to.epilogue.result_dtype == Dtype::kFloat32 ? Dtype::kFloat32 : kDtype;
          body(ElementFragment<kRun>{run(0), to.epilogue, dtype,
                                     writer.first_ + int64_t(row.index) * to.channels,
                                     writer.count_});
        }
#pragma unroll
        for (int j = 0; j < (kRows - 1) * kRun; ++j) sums[j] = sums[j + kRun];
      }
    }

    __device__ void store() const { store(writer.to_.epilogue.result); }

    __device__ void store(void* const& data) const {
      for_each_row(static_cast<char*>(data), [&]<Dtype kResult>(auto& row, char* address) {
        store_vector<kResult>(address, row);
      });
    }

    // For a result of the operands' type.
    __device__ void store_narrow() const {
      for_each_row_of<kDtype>(
          static_cast<char*>(writer.to_.epilogue.result),
          [&]<Dtype kResult>(auto& row, char* address) { store_vector<kResult>(address, row); });
    }

    __device__ auto& run(int row) const {
      return reinterpret_cast<float (&)[kRun]>(sums[row * kRun]);
    }

    // Gives `body` the result's type, and each row with its address in `tensor`.
    __device__ void for_each_row(auto* tensor, auto body) const {
      if (kDtype == Dtype::kFloat32 || writer.to_.epilogue.result_dtype == kDtype) {
        for_each_row_of<kDtype>(tensor, body);
      } else {
        for_each_row_of<Dtype::kFloat32>(tensor, body);
      }
    }

    template <Dtype kResult>
    __device__ void for_each_row_of(auto* tensor, auto body) const {
      const uint32_t row_bytes = writer.to_.channels * size_of(kResult);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const Row row = row_of(i);
        auto* address =
            row_address(tensor + writer.first_ * size_of(kResult), row.index, row_bytes);
        if (row.exists) body.template operator()<kResult>(run(i), address);
      }
    }
  };

  const Destination& to_;
  int64_t first_;
  int count_;
  EpilogueSteps<ChannelRun<kRun>> steps_;
};

}  // namespace jaxconv::cuda
