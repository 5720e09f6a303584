// Turns float32 sums into the result, for every kernel. The steps are those of core/fusion.h:
//
//   sums --scale, bias, residual--+-------------------+--activation--> result --> statistics
//                                 +--kept_sums, norm--+
//
// An input's gradient may go through its gate instead.
#pragma once

#include "cpu/kernels/gate.h"
#include "cpu/kernels/microkernels.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/statistics.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// For a kernel that waits for memory: a long activation then asks for what lies so many elements
// after those that it writes, in the result and in a source that is laid out like it.
struct LookAhead {
  int64_t elements = 0;
  const void* source = nullptr;  // Need not exist.
};

class Epilogue {
 public:
  [[gnu::noinline]] Epilogue(const Plan& plan, const Buffers& buffers, const CallSums& sums)
      : fusion_(plan.problem.fusion),
        buffers_(buffers),
        dtype_(plan.problem.result_dtype),
        period_(plan.bias_channels),
        residual_{buffers.fused[kResidual], dtype_, plan.problem.result_elements()},
        steps_(fusion_.steps()),
        settles_(steps_ & (kKeptSumsStep | kNormStep)),
        images_(plan.problem.result_elements() / plan.problem.batch),
        totals_(sums.of_result) {
    const int64_t pitch = round_up(plan.block.outputs, kLanes) + kLanes;
    float* const rows = scratch(Buffer::kAffines, 4 * pitch);
    first_ = {rows, rows + pitch};
    last_ = settles_ ? Affine{rows + 2 * pitch, rows + 3 * pitch} : first_;

    if (steps_ & kGateStep) gate_.emplace(plan.problem, buffers);
    for (Fused tensor : {kResidual, kKeptSums, kInput, kInputResidual, kResidualGradient}) {
      const bool is_mine = gate_ || kFusedTensors[tensor].of == FusedTensor::Of::kResult;
      if (is_mine && buffers.fused[tensor]) touched_.push_back(buffers.fused[tensor]);
    }
    touched_.push_back(buffers.result);

    // Microkernels store only floats, and touch nothing but the result.
    if (dtype_ == Dtype::kFloat32 && touched_.size() == 1 && !settles_) {
      finish_ = finish_for(fusion_.epilogue.activation, last_, plan.kernel.lanes == Lanes::kSum);
      if (finish_) finish_->is_scaled = fusion_.has(kScale);
    }
    changes_sums_ = fusion_.has(kScale) || fusion_.has(kBias) ||
                    fusion_.epilogue.activation.kind != Activation::kNone;
    adds_late_ = fusion_.epilogue.residual_is_late;
    adds_early_ = residual_.data && !settles_ && !adds_late_;
    has_many_streams_ = std::ssize(touched_) > 1 + fusion_.has(kResidual);

    with_type(dtype_, [&]<class T>() {
      with_activation(fusion_.epilogue.activation, [&]<class Activate>(Activate activate) {
        std::get<Activate>(activations_) = activate;
        write_ = &Epilogue::write<T, Activate>;
        is_long_ = kIsLong<Activate>;
      });
      if (!changes_sums_ && !settles_ && !residual_.data) write_ = &Epilogue::write<T, NoSteps>;
    });
  }

  // The channels of the result that the next sums belong to.
  [[gnu::noinline]] void select(Range channels) {
    if (channels == channels_) return;
    channels_ = channels;
    read(kScale, 1, first_.scale), read(kBias, 0, first_.bias);
    if (settles_) read(kNormScale, 1, last_.scale), read(kNormBias, 0, last_.bias);
  }

  // These two enclose a task, even an empty one, once its channels are selected.
  void start(const Box& box) { totals_.start(box, channels_); }
  void finish() const { totals_.finish(); }

  // How many columns write_pixels should get at a time.
  int64_t strip_width() const { return steps_ & kNormStep ? channels_.size() : kStripWidth; }

  // Each row of sums holds some of the selected channels of one pixel. They may be overwritten.
  [[gnu::always_inline]] void write_pixels(Sums sums, std::span<const int64_t> pixels,
                                           Range columns, const LookAhead& ahead = {}) {
    if (gate_) return write_through_gate(sums, pixels, columns);
    if (settles_) settle(sums, pixels, columns);
    (this->*write_)({sums.data, sums.pitch, pixels, channels_.begin + columns.begin, columns.size(),
                     1, last_.scale + columns.begin, last_.bias + columns.begin},
                    ahead);
    observe(pixels, columns);
  }

  // The sums are one channel of `count` pixels, which lie `stride` elements apart.
  [[gnu::noinline]] void write_channel(float* sums, int64_t channel, int64_t first_pixel,
                                       int64_t count, int64_t stride) {
    const int64_t column = channel - channels_.begin;
    if (gate_ || settles_ || totals_) {
      listed_.resize(count);
      for (int64_t i = 0; i < count; ++i) listed_[i] = first_pixel + i * stride;
      return write_pixels({sums, 1, false}, listed_, {column, column + 1});
    }
    float scale[kLanes], bias[kLanes];
    store(scale, splat(last_.scale[column])), store(bias, splat(last_.bias[column]));
    (this->*write_)(
        {sums, 0, {&first_pixel, 1}, channel, count, stride, scale, bias, /*varies=*/false}, {});
  }

  // Whether a microkernel that stores `width` columns at a time can write the result by itself.
  bool fits_microkernel(int width) const { return finish_ && channels_.size() % width == 0; }

  // Then this points the first rows of a tile at the result,
  void aim(TileSums& sums, std::span<const int64_t> pixels, bool last_terms) const {
    if (last_terms && changes_sums_) sums.finish = &*finish_;
    float* const first = static_cast<float*>(buffers_.result) + channels_.begin;
    JAXCONV_UNROLL
    for (size_t r = 0; r < kTileRows; ++r) {
      if (r < pixels.size()) sums.rows[r] = first + pixels[r];
    }
  }

  // and this follows its last terms, for the statistics.
  [[gnu::always_inline]] void observe(std::span<const int64_t> pixels, Range columns) {
    if (totals_) add_statistics(pixels, columns);
  }

  // Whether write_pixels touches more than the result and a residual.
  bool has_many_streams() const { return has_many_streams_; }

  // Whether it makes use of a LookAhead.
  bool is_long() const { return is_long_; }

  // What write_pixels will touch.
  void list_lines(std::span<const int64_t> pixels, Lines& lines) const {
    for (const void* tensor : touched_) lines.add(tensor, dtype_, pixels, channels_);
  }

  // Starts to fetch what write_pixels will touch.
  void prefetch(std::span<const int64_t> pixels, Range columns) const {
    for (const void* tensor : touched_) {
      JAXCONV_ISA::prefetch(tensor, dtype_, pixels, columns + channels_.begin);
    }
  }

 private:
  // Of the selected channels.
  struct Affine {
    float *scale, *bias;
  };

  // Rows of sums, each for `count` elements of the result from `first` after its pixel on.
  struct Strip {
    const float* sums;
    int64_t pitch;
    std::span<const int64_t> pixels;
    int64_t first, count, stride;
    const float *scale, *bias;
    bool varies = true;  // If not, one vector of the scale and of the bias serves a whole row.
  };

  // In place of an activation, where `write` has nothing to do but to round.
  struct NoSteps {};

  static std::optional<Finish> finish_for(Nonlinearity activation, Affine affine, bool is_dot) {
    using enum Finish::Shape;
    std::optional<Finish> found;
    with_activation(activation, [&]<class Activate>(Activate activate) {
      Finish finish{affine.scale, affine.bias};
      if constexpr (std::is_same_v<Activate, Clamp>) {
        finish.shape = activation.kind == Activation::kNone   ? kLine
                       : activation.kind == Activation::kRelu ? kRelu
                                                              : kClamp;
        finish.floor = activate.floor, finish.ceiling = activate.ceiling;
        found = finish;
      } else if constexpr (std::is_same_v<Activate, Ramp>) {
        finish.shape = activate.leaky ? kLeaky : kHardSwish, finish.slope = activate.slope;
        if (!is_dot) found = finish;
      }
    });
    return found;
  }

  [[gnu::noinline]] void read(Fused tensor, float otherwise, float* to) const {
    if (!fusion_.has(tensor)) {
      std::fill_n(to, channels_.size(), otherwise);
      return;
    }
    read_repeating({buffers_.fused[tensor], *fusion_.dtypes[tensor], period_}, channels_, to);
  }

  // The steps up to the norm, in place. `write` then starts from the norm's scale and bias.
  [[gnu::noinline]] void settle(Sums sums, std::span<const int64_t> pixels, Range columns) const {
    with_type(dtype_, [&]<class T>() {
      const auto* const residual =
          static_cast<const T*>(fusion_.epilogue.residual_is_late ? nullptr : residual_.data);
      T* const kept = static_cast<T*>(buffers_.fused[kKeptSums]);
      const float *scale = first_.scale + columns.begin, *bias = first_.bias + columns.begin;
      float* row = sums.data;
      for (int64_t pixel : pixels) {
        const int64_t first = pixel + channels_.begin + columns.begin;
        for (int64_t i = 0; i < columns.size(); i += kLanes) {
          const SomeLanes lanes(columns.size() - i);
          Vector z = multiply_add(load(row + i), load(scale + i), load(bias + i));
          if (residual) z += lanes.load(residual + first + i);
          if (kept) lanes.store(kept + first + i, z);
          lanes.store(row + i, z);
        }
        row += sums.pitch;
      }
    });
    if (steps_ & kNormStep) {
      normalise(sums, pixels.size(), columns.size(), fusion_.epilogue.norm,
                fusion_.epilogue.epsilon);
    }
  }

  [[gnu::noinline]] void write_through_gate(Sums sums, std::span<const int64_t> pixels,
                                            Range columns) {
    while (!pixels.empty()) {
      const auto [image, count] = images_.first_run(pixels, kSummedPixels);
      gate_->write(sums, image, pixels.first(count), channels_.begin, columns, totals_);
      sums = sums.at(count, 0), pixels = pixels.subspan(count);
    }
  }

  template <class T, class Activate>
  void write(const Strip& strip, const LookAhead& ahead) const {
    T* const result = static_cast<T*>(buffers_.result);
    const T* const residual = static_cast<const T*>(residual_.data);
    const bool early = adds_early_, late = adds_late_, looks_ahead = ahead.elements > 0;
    const Activate activate = std::get<Activate>(activations_);
    const float *sums = strip.sums, *const scale = strip.scale, *const bias = strip.bias;
    const int64_t count = strip.count, stride = strip.stride, mask = -int64_t{strip.varies};
    const int64_t whole = stride == 1 ? count & -kLanes : 0;
    const auto address = [&](const void* tensor) {
      return reinterpret_cast<uintptr_t>(tensor ? tensor : result) + ahead.elements * sizeof(T);
    };
    const uintptr_t streams[] = {address(result), address(buffers_.fused[kKeptSums]),
                                 address(ahead.source)};

    for (int64_t pixel : strip.pixels) {
      const int64_t offset = pixel + strip.first;
      const auto scaled = [=](int64_t i) JAXCONV_INLINED {
        return multiply_add(load(sums + i), load(scale + (i & mask)), load(bias + (i & mask)));
      };
      const auto write_vector = [=](int64_t i, SomeLanes lanes) JAXCONV_INLINED {
        if constexpr (std::is_same_v<Activate, NoSteps>) {
          lanes.store(result + offset + i, load(sums + i));
        } else {
          const Vector value =
              activate(early ? scaled(i) + lanes.load(residual + offset + i) : scaled(i));
          lanes.store(result + offset + i,
                      late ? value + lanes.load(residual + offset + i) : value);
        }
      };
      int64_t i = 0;
      for (; i < whole; i += kLanes) {
        if (kIsLong<Activate> && looks_ahead) {
          for (uintptr_t stream : streams) JAXCONV_ISA::prefetch(stream + (offset + i) * sizeof(T));
        }
        write_vector(i, SomeLanes(kLanes));
      }
      if (i < count && stride == 1) {
        write_vector(i, SomeLanes(count % kLanes));
      } else {
        for (; i < count; i += kLanes) {
          write_strided<T>(scaled(i), offset + i * stride, std::min<int64_t>(count - i, kLanes),
                           stride);
        }
      }
      sums += strip.pitch;
    }
  }

  template <class T>
  [[gnu::noinline]] void write_strided(Vector value, int64_t offset, int count,
                                       int64_t stride) const {
    if (adds_early_) value += residual_.read_some<T>(offset, count, stride);
    if (changes_sums_) {
      with_activation(fusion_.epilogue.activation, [&](auto activate) { value = activate(value); });
    }
    if (adds_late_) value += residual_.read_some<T>(offset, count, stride);
    store_some(static_cast<T*>(buffers_.result) + offset, value, count, stride);
  }

  [[gnu::noinline]] void add_statistics(std::span<const int64_t> pixels, Range columns) {
    while (!pixels.empty()) {
      const Images::Run run = images_.first_run(pixels, kSummedPixels);
      with_type(dtype_, [&]<class T>() {
        add_moments(static_cast<const T*>(buffers_.result) + channels_.begin,
                    pixels.first(run.count), columns, totals_, run.image);
      });
      pixels = pixels.subspan(run.count);
    }
  }

  const Fusion& fusion_;
  const Buffers& buffers_;
  const Dtype dtype_;
  const int64_t period_;  // After so many channels, the per-channel tensors repeat.
  const Source residual_;
  const uint32_t steps_;
  const bool settles_;
  bool changes_sums_, has_many_streams_, is_long_;
  bool adds_early_,
      adds_late_;  // Whether `write` adds the residual before the activation, or after.
  void (Epilogue::*write_)(const Strip&, const LookAhead&) const;
  std::tuple<NoSteps, Clamp, Ramp, SigmoidGate, Curve> activations_;  // Only that of write_ is set.
  std::optional<Finish> finish_;  // If a microkernel can do it all.
  std::optional<Gate> gate_;
  std::vector<const void*> touched_;  // Tensors like the result.

  Range channels_;
  Affine first_, last_;
  Images images_;
  ChannelSums totals_;
  Offsets listed_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
