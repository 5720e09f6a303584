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
    }
    changes_sums_ = fusion_.has(kScale) || fusion_.has(kBias) ||
                    fusion_.epilogue.activation.kind != Activation::kNone;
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
  [[gnu::noinline]] void write_pixels(Sums sums, std::span<const int64_t> pixels, Range columns,
                                      LookAhead ahead = {}) {
    if (gate_) {
      while (!pixels.empty()) {
        const auto [image, count] = images_.first_run(pixels, kSummedPixels);
        gate_->write(sums, image, pixels.first(count), channels_.begin, columns, totals_);
        sums = sums.at(count, 0), pixels = pixels.subspan(count);
      }
      return;
    }
    if (settles_) settle(sums, pixels, columns);
    write(sums, pixels, {channels_.begin + columns.begin, columns.size(), 1},
          {last_.scale + columns.begin, last_.bias + columns.begin}, ahead);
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
    write({sums}, {&first_pixel, 1}, {channel, count, stride}, {scale, bias, /*varies=*/false}, {});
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
  bool has_many_streams() const { return std::ssize(touched_) > 1 + fusion_.has(kResidual); }

  // What write_pixels will touch.
  [[gnu::noinline]] void list_lines(std::span<const int64_t> pixels, Lines& lines) const {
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
    bool varies = true;  // If not, one vector of each serves a whole row.
  };

  // The elements of the result that a row of sums goes to, counted from its pixel.
  struct Elements {
    int64_t first, count, stride;
  };

  static std::optional<Finish> finish_for(Nonlinearity activation, Affine affine, bool is_dot) {
    using enum Finish::Shape;
    std::optional<Finish> found;
    with_activation(activation, [&]<class Activate>(Activate activate) {
      Finish finish{affine.scale, affine.bias};
      if constexpr (std::is_same_v<Activate, Clamp>) {
        finish.shape = activation.kind == Activation::kNone ? kLine : kClamp;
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
    const Source values{buffers_.fused[tensor], *fusion_.dtypes[tensor], period_};
    with_type(values.dtype, [&]<class T>() {
      for (int64_t i = 0; i < channels_.size();) {
        const int64_t first = (channels_.begin + i) % period_;
        store(to + i, values.read<T>(first));
        i += std::min<int64_t>(kLanes, period_ - first);
      }
    });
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

  // A residual that `write` adds before the activation, and one that it adds after it.
  bool adds_early() const { return residual_.data && !settles_ && !adds_late(); }
  bool adds_late() const { return fusion_.epilogue.residual_is_late; }

  [[gnu::noinline]] void write(Sums sums, std::span<const int64_t> pixels, Elements elements,
                               Affine affine, LookAhead ahead) const {
    with_type(dtype_, [&]<class T>() {
      with_activation(fusion_.epilogue.activation, [&](auto activate) {
        write<T>(sums, pixels, elements, affine, ahead, activate);
      });
    });
  }

  template <class T>
  [[gnu::always_inline]] void write(Sums sums, std::span<const int64_t> pixels, Elements elements,
                                    Affine affine, LookAhead ahead, auto activate) const {
    T* const result = static_cast<T*>(buffers_.result);
    const T* const residual = static_cast<const T*>(residual_.data);
    const bool early = adds_early(), late = adds_late();
    const auto [first, count, stride] = elements;
    const int64_t whole = stride == 1 ? count - count % kLanes : 0, mask = -int64_t{affine.varies};
    const auto address = [&](const void* tensor) {
      return reinterpret_cast<uintptr_t>(tensor ? tensor : result) + ahead.elements * sizeof(T);
    };
    const uintptr_t streams[] = {address(result), address(buffers_.fused[kKeptSums]),
                                 address(ahead.source)};

    for (int64_t pixel : pixels) {
      const auto scaled = [=](int64_t i) JAXCONV_INLINED {
        return multiply_add(load(sums.data + i), load(affine.scale + (i & mask)),
                            load(affine.bias + (i & mask)));
      };
      const int64_t offset = pixel + first;
      for (int64_t i = 0; i < whole; i += kLanes) {
        if constexpr (kIsLong<decltype(activate)>) {
          for (uintptr_t stream : streams) JAXCONV_ISA::prefetch(stream + (offset + i) * sizeof(T));
        }
        Vector value = scaled(i);
        if (early) value += load(residual + offset + i);
        value = activate(value);
        store(result + offset + i, late ? value + load(residual + offset + i) : value);
      }
      for (int64_t i = whole; i < count; i += kLanes) {
        write_some<T>(scaled(i), offset + i * stride, std::min<int64_t>(count - i, kLanes), stride);
      }
      sums.data += sums.pitch;
    }
  }

  template <class T>
  [[gnu::noinline]] void write_some(Vector value, int64_t offset, int count, int64_t stride) const {
    const auto residual = [&] {
      if (stride > 1) return residual_.read_some<T>(offset, count, stride);
      return SomeLanes(count).load(static_cast<const T*>(residual_.data) + offset);
    };
    if (adds_early()) value += residual();
    value = activate_one(fusion_.epilogue.activation, value);
    if (adds_late()) value += residual();
    T* const to = static_cast<T*>(buffers_.result) + offset;
    if (stride == 1) return SomeLanes(count).store(to, value);
    store_some(to, value, count, stride);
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
  bool changes_sums_;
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
