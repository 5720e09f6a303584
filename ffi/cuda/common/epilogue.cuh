// The epilogue of every kernel: the steps of core/fusion.h that follow the multiplication.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/epilogue.h"

namespace jaxconv::cuda {

// The order and the arithmetic of the steps. A kernel says only where things are:
//
//   Channels{data, dtype, where...}   a thread's share of a per-channel operand; data may be null
//
// and for each fragment, which is the sums that one thread finishes together:
//
//   sums                              a flat array
//   for_each_channel(channels, step)  calls step(sum, value) with the value of each sum's channel
//   for_each_element(data, step)      the same, from an operand that is laid out like the result
//   in_batches(body)                  calls body with fragments that cover this one, or with itself
//   store()                           rounds the sums and writes them to the result
//
// `data` goes by reference, so that it is read from the kernel's parameters where it is used.
template <class Channels>
class EpilogueSteps {
 public:
  // One object serves all the fragments that have the same channels.
  __device__ explicit EpilogueSteps(const Epilogue& epilogue, auto... where)
      : epilogue_(epilogue), bias_{epilogue.bias, epilogue.bias_dtype, where...} {}

  __device__ void finish(auto&& fragment) const {
    finish(fragment, [](auto&&) {});
  }

  // For a kernel with steps of its own. They come between the linear ones and the activation.
  __device__ void finish(auto&& fragment, auto own_steps) const {
    const auto add = [](float& sum, float value) { sum += value; };
    if (epilogue_.bias) fragment.for_each_channel(bias_, add);
    fragment.in_batches([&](auto&& batch) {
      if (epilogue_.residual) batch.for_each_element(epilogue_.residual, add);
      own_steps(batch);
      activate(epilogue_.activation, batch.sums);
      batch.store();
    });
  }

 private:
  const Epilogue& epilogue_;
  const Channels bias_;
};

// The values of kRun channels, in registers. The first `count` exist.
template <int kRun>
struct ChannelRun {
  float values[kRun] = {};

  __device__ ChannelRun(const auto& data, const Dtype& dtype, int count, auto channel_of) {
    if (!data) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) values[i] = load_as_float(data, dtype, channel_of(i));
    }
  }
};

// The simplest fragment: kRun neighbours in the result, from element `first`, moved one by one.
// The first `count` exist.
template <int kRun>
struct ElementFragment {
  float (&sums)[kRun];
  const Epilogue& epilogue;
  Dtype dtype;  // The result's, which a caller may know better than the epilogue does.
  int64_t first;
  int count;

  __device__ void for_each_channel(const ChannelRun<kRun>& channels, auto step) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) step(sums[i], channels.values[i]);
  }

  __device__ void for_each_element(const auto& data, auto step) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) step(sums[i], load_as_float(data, dtype, first + i));
    }
  }

  __device__ void in_batches(auto body) const { body(*this); }

  __device__ void store() const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) store_rounded(epilogue.result, dtype, first + i, sums[i]);
    }
  }
};

}  // namespace jaxconv::cuda
