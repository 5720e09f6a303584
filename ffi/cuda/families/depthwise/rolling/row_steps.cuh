// The bodies of convolve.cuh differ in what they do around the multiplication. Each class
// has:
//
//   kLoadsSaved                  whether the saved tensor may load beside each row of the source
//   second_operand(a)            what loads beside each row of the result, if anything
//   on_load(pixels, row, stage)  changes a row of the source
//   terms()                      says which terms of that row count
//   finish(fragment)             takes a row of sums to the result
//   leave(piece)                 writes the thread's sums over its pixels
#pragma once

#include "cuda/families/depthwise/rolling/on_load.cuh"

namespace jaxconv::cuda::rolling {

// For EpilogueSteps: a thread's sums in one row of the result.
template <Layout kLayout, int kPixels = kLayout.row_results(), int kRun = kLayout.run()>
struct RowFragment {
  float (&sums)[kPixels * kRun];
  const Dtype& dtype;
  const Strip<kLayout, kPixels, char>& result;
  void* const& result_data;
  int row;
  uint32_t second;  // This row of the second operand, in shared memory.

  __device__ void for_each_channel(const ChannelRun<kRun>& channels, auto step) const {
#pragma unroll
    for (int i = 0; i < kPixels * kRun; ++i) step(sums[i], channels.values[i % kRun]);
  }

  __device__ void for_each_element(const auto&, auto step) const {
    with_dtype(dtype, [&]<Dtype kDtype>() {
      float values[kPixels][kRun];
      read_row<kLayout, kDtype>(values, second);
#pragma unroll
      for (int i = 0; i < kPixels * kRun; ++i) step(sums[i], values[i / kRun][i % kRun]);
    });
  }

  __device__ void in_batches(auto body) const { body(*this); }

  __device__ void store() const { result.store(dtype, sums, row); }
  __device__ void store(void* const& data) const {
    result.store(dtype, sums, row, ~0u, bytes_between(result_data, data));
  }

  __device__ auto& pixels() const { return reinterpret_cast<float (&)[kPixels][kRun]>(sums); }
};

// The part of a sum over pixels that one thread has: a band of a strip.
struct Piece {
  int image, channel;
  int index, count;  // Within the image.

  template <int kRun>
  __device__ void write(const Partials& partials, int value, const float (&run)[kRun]) const {
    float* part = partials.images > 1 ? partials.at(image, index, value)
                                      : partials.at(0, image * count + index, value);
    store_vector<Dtype::kFloat32>(reinterpret_cast<char*>(part + channel), run);
  }
};

// A row has few sums, so a test for each step weighs on it. This copy tells the compiler that only
// bias, residual, ReLU, SiLU and GELU occur.
__device__ inline Epilogue as_basic(Epilogue epilogue) {
  static_assert(int(Activation::kGelu) == 3);
  epilogue.scale = nullptr, epilogue.residual_is_late = false;
  epilogue.activation.kind = Activation(int(epilogue.activation.kind) & 3);
  return epilogue;
}

template <Layout kLayout>
class CommonSteps {
 public:
  static constexpr bool kLoadsSaved = false;
  __device__ static auto& second_operand(const ConvolveArguments& a) {
    return a.destination.epilogue.residual;
  }

  __device__ CommonSteps(const ConvolveArguments&, const Epilogue& epilogue, const Places& places)
      : common_(epilogue, kLayout.run(), ChannelsFrom{places.result.channel}) {}

  __device__ void on_load(auto&, int, uint32_t) {}
  __device__ Terms terms() { return {}; }
  __device__ void finish(const RowFragment<kLayout>& row) { common_.finish(row); }
  __device__ void leave(const Piece&) const {}

 protected:
  const EpilogueSteps<ChannelRun<kLayout.run()>> common_;
};

// Prologue, state, segments, kept sums and statistics.
template <Layout kLayout, int kPixels = kLayout.row_results(), int kRun = kLayout.run()>
class ValueSteps : public CommonSteps<kLayout> {
 public:
  __device__ ValueSteps(const ConvolveArguments& a, const Epilogue& epilogue, const Places& places)
      : CommonSteps<kLayout>(a, epilogue, places),
        steps_(a.steps),
        input_(a.steps, a.geometry.source, places.source),
        segments_(a.steps, a.geometry, places) {}

  __device__ void on_load(auto& pixels, int row, uint32_t) { input_.apply(pixels, row); }
  __device__ Terms terms() { return segments_.next_row(); }

  __device__ void finish(const RowFragment<kLayout>& row) {
    this->common_.finish_keeping_sums(row);
    if (!steps_.statistics.data) return;
    round_or_clear(row.pixels(), row.dtype, ~0u);
    if (const uint32_t present = row.result.pixels_in(row.row)) observe(row.pixels(), present);
  }

  __device__ void leave(const Piece& piece) const {
    if (!steps_.statistics.data) return;
    float counts[kRun];
#pragma unroll
    for (float& count : counts) count = count_;
    piece.write(steps_.statistics, 0, counts);
    piece.write(steps_.statistics, 1, means_);
    piece.write(steps_.statistics, 2, squares_);
  }

 private:
  // Sums the distances from the mean so far, which keeps them small, and then moves that mean.
  // A row that has any pixel has its first.
  __device__ void observe(const float (&pixels)[kPixels][kRun], uint32_t present) {
    const bool is_first = count_ == 0;
    count_ += __popc(present);
    const float share = reciprocal_approximate(count_);
#pragma unroll
    for (int c = 0; c < kRun; ++c) {
      const float centre = is_first ? pixels[0][c] : means_[c];
      float sum = 0, squares = 0;
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const float distance = present & 1 << i ? pixels[i][c] - centre : 0;
        sum += distance, squares = fmaf(distance, distance, squares);
      }
      means_[c] = fmaf(sum, share, centre);
      squares_[c] += fmaf(-sum * share, sum, squares);
    }
  }

  const Steps& steps_;
  const InputRows<kLayout> input_;
  Segments<kLayout> segments_;
  float count_ = 0, means_[kRun] = {}, squares_[kRun] = {};  // As in Moments.
};

// Cotangent, segments, and then either the residual or a gate.
template <Layout kLayout, int kPixels = kLayout.row_results(), int kRun = kLayout.run()>
class GradientSteps {
 public:
  static constexpr bool kLoadsSaved = true;
  __device__ static const void* second_operand(const ConvolveArguments& a) {
    if (!kLayout.has_gate()) return nullptr;
    return a.steps.gated_input ? a.steps.gated_input : a.destination.epilogue.residual;
  }

  __device__ GradientSteps(const ConvolveArguments& a, const Epilogue&, const Places& places)
      : a_(a),
        cotangent_(a.steps, a.geometry.source, places.source),
        segments_(a.steps, a.geometry, places),
        first_factor_(
            AffineRun<kRun>::first_of(a.steps.prologue, a.geometry.result, places.result)),
        own_rows_(
            owned(places.result.rows, a.geometry.bands, kLayout.filter_height(), places.band)),
        own_columns_(
            owned(places.result.columns, a.geometry.strips, kLayout.filter_width(), places.strip)) {
    if (kLayout.is_series()) own_rows_ -= places.strip + 1 == a.geometry.strips.pieces.value;
  }

  __device__ void on_load(auto& pixels, int row, uint32_t stage) {
    // The last row of a series owns its halo too.
    const int columns = kLayout.is_series() ? (row < own_rows_ ? kPixels : kLayout.row_sources())
                                            : (row < own_rows_ ? own_columns_ : 0);
    cotangent_.apply(pixels, row, stage + a_.geometry.saved_row, (1u << columns) - 1, bias_sums_);
  }

  __device__ Terms terms() { return segments_.next_row(); }

  __device__ void finish(const RowFragment<kLayout>& row) {
    if (kLayout.has_gate() && a_.steps.gated_input) {
      gate(row);
    } else if (second_operand(a_)) {
      row.for_each_element(nullptr, [](float& sum, float value) { sum += value; });
    }
    row.store();
  }

  __device__ void leave(const Piece& piece) const {
    const Steps& steps = a_.steps;
    if (steps.bias_gradient.data) piece.write(steps.bias_gradient, 0, bias_sums_);
    if (!kLayout.has_gate() || !steps.gate_sums.data) return;
    piece.write(steps.gate_sums, 0, scale_sums_);
    piece.write(steps.gate_sums, 1, shift_sums_);
  }

 private:
  // A piece owns its sources up to where the next piece's begin. The last one owns them all.
  __device__ static int owned(Span results, const Cut& cut, int taps, int piece) {
    return piece + 1 == cut.pieces.value
               ? kLayout.sources(results.count, taps)
               : results.count * kLayout.result_step() / kLayout.source_step();
  }

  __device__ void gate(const RowFragment<kLayout>& row) {
    const Affine& prologue = a_.steps.prologue;
    float inputs[kPixels][kRun];
    const auto read_inputs = [&] {
      with_dtype(row.dtype, [&]<Dtype kDtype>() { read_row<kLayout, kDtype>(inputs, row.second); });
    };
    read_inputs();
    if (prologue.scale) AffineRun<kRun>(prologue, unhoisted(first_factor_)).apply(flat(inputs));
    times_slope(prologue.activation, row.sums, flat(inputs));
    if (!prologue.scale) return;

    // Both load again, so that they take no registers meanwhile.
    read_inputs();
    const AffineRun<kRun> affine(prologue, unhoisted(first_factor_));
    const uint32_t present = row.result.pixels_in(row.row);
#pragma unroll
    for (int i = 0; i < kPixels * kRun; ++i) {
      const int c = i % kRun;
      if (present & 1 << i / kRun) {
        scale_sums_[c] = fmaf(row.sums[i], flat(inputs)[i], scale_sums_[c]);
        shift_sums_[c] += row.sums[i];
      }
      row.sums[i] *= affine.scale.values[c];
    }
  }

  const ConvolveArguments& a_;
  const CotangentRows<kLayout, kLayout.row_sources()> cotangent_;
  Segments<kLayout> segments_;
  const int first_factor_;  // Of the gate.
  int own_rows_, own_columns_;
  float bias_sums_[kRun] = {}, scale_sums_[kRun] = {}, shift_sums_[kRun] = {};
};

}  // namespace jaxconv::cuda::rolling
