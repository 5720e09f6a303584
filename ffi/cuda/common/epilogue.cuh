// The epilogue of every kernel: the steps of core/fusion.h that follow the multiplication.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/epilogue.h"

namespace jaxconv::cuda {

// The order and the arithmetic of the steps. A kernel says only where things are:
//
//   Channels{data, dtype, where...}   a thread's share of a per-channel operand; data may be null
//   Channels{channels, data, dtype}   the same share of another operand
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

  // For a fragment that can also store(data), to a tensor that is laid out like the result.
  __device__ void finish_keeping_sums(auto&& fragment) const {
    finish(fragment, [&](auto&& batch) {
      if (epilogue_.kept_sums) batch.store(epilogue_.kept_sums);
    });
  }

  // For a kernel with steps of its own. They come between the linear ones and the activation.
  __device__ void finish(auto&& fragment, auto own_steps) const {
    scale_and_shift(fragment);
    fragment.in_batches([&](auto&& batch) {
      add_residual_and_activate(batch, own_steps);
      batch.store();
    });
  }

 private:
  __device__ void scale_and_shift(auto& fragment) const {
    if (epilogue_.scale) {  // It loads only now, so it takes no registers from the main loop.
      const Dtype dtype = Dtype::kFloat32;
      fragment.for_each_channel(Channels{bias_, epilogue_.scale, dtype},
                                [](float& sum, float value) { sum *= value; });
    }
    if (epilogue_.bias)
      fragment.for_each_channel(bias_, [](float& sum, float value) { sum += value; });
  }

  // A late residual takes a second turn, so that one copy of the residual's code serves both.
  __device__ void add_residual_and_activate(auto& batch, auto own_steps) const {
#pragma unroll 1
    for (int is_late = false;; is_late = unhoisted(true)) {
      if (epilogue_.residual && is_late == epilogue_.residual_is_late) {
        batch.for_each_element(epilogue_.residual, [](float& sum, float value) { sum += value; });
      }
      if (is_late) break;
      own_steps(batch);
      activate(epilogue_.activation, batch.sums);
      if (!epilogue_.residual_is_late) break;
    }
  }

  const Epilogue& epilogue_;
  const Channels bias_;
};

struct ChannelsFrom {
  int first;

  __device__ int operator()(int i) const { return first + i; }
};

// The values of kRun channels, in registers. The first `count` exist.
template <int kRun, class ChannelOf = ChannelsFrom>
struct ChannelRun {
  float values[kRun] = {};
  int count;
  ChannelOf channel_of;

  __device__ ChannelRun(const ChannelRun& like, const void* data, Dtype dtype)
      : ChannelRun(data, dtype, like.count, like.channel_of) {}

  __device__ ChannelRun(const auto& data, const Dtype& dtype, int count, ChannelOf channel_of)
      : count(count), channel_of(channel_of) {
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

  __device__ void for_each_channel(const auto& channels, auto step) const {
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

  __device__ void store() const { store(epilogue.result); }

  __device__ void store(void* const& data) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) store_rounded(data, dtype, first + i, sums[i]);
    }
  }
};

}  // namespace jaxconv::cuda
