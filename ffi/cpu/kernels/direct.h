// Forward and backward-data as a matrix product whose left operand is never built:
//
//   source --six pixels, in place--> Tile   --+
//                                             +--outer or dot product--> sums --epilogue--> result
//   w ------one chunk--------------> Panels --+
//
// A task is a block of pixels and of output channels, in one phase and one group. With steps on
// load, the source is what the loader makes of it.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/loader.h"
#include "cpu/kernels/tiles.h"
#include "cpu/kernels/weights.h"

namespace jaxconv::cpu::JAXCONV_ISA {

class Direct {
 public:
  Direct(const Plan& plan, const Buffers& buffers, const CallSums& sums)
      : plan_(plan),
        channels_(plan.problem),
        inputs_(channels_.inputs / plan.terms_per_lane()),
        boxes_(plan.boxes()),
        takes_boxes_(plan.takes_boxes()),
        // Each part would pack every chunk of the weights again, unless there is only one.
        peels_(plan.operands.lhs.has_margins() && plan.block.inputs == inputs_ &&
               plan.block.taps[2] >= volume(sizes(largest_phase(plan.problem), &Axis::kernel))),
        by_tile_(plan.operands.lhs.by_tile),
        dot_(plan.kernel.lanes == Lanes::kSum),
        segments_(plan.problem, plan.operands, buffers),
        walker_(plan.problem, plan.operands, buffers),
        loader_(plan, Loader::kLhs, buffers, sums),
        tiles_(plan, listed_, pixels_),
        weights_(plan, buffers.rhs),
        next_weights_(plan, buffers.rhs),
        epilogue_(plan, buffers, sums) {
    if (amx::kIsBuilt && plan.by_amx()) stack_.emplace();
  }

  // The task that will follow the next one.
  void expect(std::optional<int64_t> task) { upcoming_ = task; }

  void run(int64_t task) {
    start(task);
    epilogue_.start(box_);
    if (!takes_boxes_) {
      if (!repeats_box_) {
        forget_pixels();
        pixels_.add(in_lanes(phase_), plan_.problem.batch, box_.pixels[2]);
      }
      multiply(patch_);
    } else if (peels_) {
      for (walker_.start(phase_, box_, inputs_ * plan_.terms_per_lane()); walker_.next();) {
        multiply(walker_.patch(), {&walker_.part(), 1});
      }
    } else if (!empty(box_.pixels)) {
      patch_.locate(loader_.operand(), phase_, box_, plan_.block.inputs * plan_.terms_per_lane());
      segments_.cut(box_, parts_);
      multiply(patch_, parts_);
    }
    epilogue_.finish();
  }

 private:
  void forget_pixels() {
    pixels_.clear();
    staged_.reset();
  }

  void multiply(const Patch& patch, std::span<const Part> parts) {
    forget_pixels();
    for (const Part& part : parts)
      pixels_.add(in_lanes(patch.phase_of(part)), part.box.images.size());
    multiply(patch);
  }

  [[gnu::noinline]] void multiply(const Patch& patch) {
    if (pixels_.size() == 0) return;  // The smaller phases leave some tasks empty.
    // A phase without taps still has its zeros to write.
    const int64_t chunks = std::max<int64_t>(
        ceil_div(taps_, plan_.block.taps[2]) * ceil_div(inputs_, plan_.block.inputs), 1);
    // If no sums wait for a later chunk in the buffer, every tile uses the same rows of it.
    const int64_t pitch =
        stack_ ? spread_pitch(plan_.block.outputs) : round_up(plan_.block.outputs, kLanes);
    const int64_t pixel_pitch = chunks > 1 && !in_place_ ? pitch : 0;
    const int64_t height = stack_ ? kStackRows : kTileRows;
    float* const sums = scratch(Buffer::kSums, height * pitch + pixels_.size() * pixel_pitch);

    for (int64_t i = 0; i < chunks; ++i) {
      // Under a long kernel, a chunk reaches few of the pixels. All start and finish their sums.
      const Range reached =
          i == 0 || i == chunks - 1 ? Range{0, pixels_.size()} : pixels_.tiles_under(chunk(i).taps);
      if (reached.empty()) continue;
      select(patch, chunk(i));
      list_next_weights(i + 1, chunks);
      for (int64_t first = reached.begin; first < reached.end; first += height) {
        const Range some{first, std::min(first + height, pixels_.size())};
        const Sums rows{sums + first * pixel_pitch, pitch, /*add=*/i > 0};
        const bool last = i == chunks - 1;
        amx::kIsBuilt&& stack_ ? convolve_stack(some, rows, last) : convolve(some, rows, last);
      }
      loader_.release();
    }
  }

  struct Task {
    Range outputs;
    int64_t group, phase;
    Box box;
  };

  // Tasks that read the same pixels follow each other.
  Task locate(int64_t task) const {
    BlockIndex index(task);
    return {index.take(channels_.outputs, plan_.block.outputs), index.take(channels_.groups),
            index.take(count_phases(plan_.problem)), boxes_.take(index)};
  }

  // Unpacked weights come from memory while the microkernels multiply the chunk before them.
  void list_next_weights(int64_t number, int64_t chunks) {
    next_weights_.clear();
    if (dot_) return;  // It reads them in long rows, which the hardware follows.
    if (plan_.kernel.packs || (boxes_seen_ > 1 && plan_.stays_cached(plan_.problem.rhs_bytes())))
      return;
    if (number < chunks) {
      next_weights_.select(phase_, chunk(number), group_, outputs_);
    } else if (upcoming_) {
      const Task next = locate(*upcoming_);
      next_weights_.select(phase_, chunk(0), next.group, next.outputs);
    }
  }

  void start(int64_t task) {
    const auto [outputs, group, phase, box] = locate(task);
    if (outputs != outputs_ || group != group_ || phase != phase_index_) {
      outputs_ = outputs, group_ = group, phase_index_ = phase;
      chunk_.reset();
      phase_ = under_live_taps(make_phase(plan_.problem, phase));
      taps_ = volume(sizes(phase_.axes, &Axis::kernel));
      epilogue_.select(outputs + group * channels_.outputs);
      in_place_ = !stack_ && epilogue_.fits_microkernel(dot_ ? 1 : kLanes);
    }
    // Then its pixels are still listed, and still in the cache.
    repeats_box_ = !takes_boxes_ && boxes_seen_ > 0 && box.pixels == box_.pixels &&
                   count_phases(plan_.problem) * channels_.groups == 1;
    boxes_seen_ += !repeats_box_;
    box_ = box;
    box_.place += phase * boxes_.places();
    if (takes_boxes_) box_ = within(phase_, box_);
  }

  // Tiles count a pair as one element. All parts have the same strides and taps, so any serves
  // them.
  const Phase& in_lanes(const Phase& phase) {
    listed_ = phase;
    if (plan_.terms_per_lane() == 2 && !by_tile_) {
      auto& [origin, image_step, step] = listed_.source;
      for (int64_t* distance : {&origin, &image_step, &step[0], &step[1], &step[2]}) *distance /= 2;
    }
    return listed_;
  }

  Chunk chunk(int64_t number) const {
    if (taps_ == 0) return {{}, {0, plan_.block.inputs}};
    BlockIndex index(number);
    // A staged patch serves all the taps of its inputs.
    if (loader_.operand().is_staged()) {
      const Range taps = index.take(taps_, plan_.block.taps[2]);
      return {taps, index.take(inputs_, plan_.block.inputs)};
    }
    const Range inputs = index.take(inputs_, plan_.block.inputs);
    return {index.take(taps_, plan_.block.taps[2]), inputs};
  }

  // Weights that fit in one chunk stay packed from task to task.
  void select(const Patch& patch, const Chunk& chunk) {
    if (chunk_ != chunk) weights_.select(phase_, chunk_.emplace(chunk), group_, outputs_);
    const int terms = plan_.terms_per_lane();
    const Range lanes = chunk.inputs + group_ * inputs_;
    source_channels_ = {lanes.begin * terms, lanes.end * terms};
    if (staged_ != lanes) loaded_ = loader_.load(patch, source_channels_), staged_ = lanes;
    tiles_.select(loaded_.source, chunk, group_ * inputs_ - loaded_.first_channel / terms);
    if (by_tile_ && outputs_.begin == 0) loader_.own(box_, source_channels_);
  }

  [[gnu::always_inline]] Tile make_tile(Range pixels) {
    if (!by_tile_) return tiles_.make(pixels);
    int64_t rows[kTileRows];
    const Source source = loader_.take(pixels_.sources(pixels), source_channels_, rows);
    return tiles_.make(source, {rows, size_t(pixels.size())});
  }

  // Lists what a later tile reads and writes.
  [[gnu::always_inline]] void look_ahead(Range next, bool first_write) {
    if (next.empty()) return;
    if (by_tile_) {
      loader_.list_lines(pixels_.sources(next), source_channels_, lines_);
    } else if (!repeats_box_ || plan_.kernel.packs) {
      tiles_.list_lines(next.begin, lines_);
    }
    const int64_t bytes = outputs_.size() * size_of(plan_.problem.result_dtype);
    const bool is_one_stream =
        !epilogue_.has_many_streams() && outputs_.size() == channels_.outputs;
    if (first_write && !(is_one_stream && hardware_follows(bytes))) {
      epilogue_.list_lines(pixels_.results(next), lines_);
    }
  }

  void convolve(Range pixels, Sums buffer, bool last) {
    Tile tile = make_tile(pixels);
    tile.height = pixels.size();
    const bool write = last && !in_place_;
    if (tile.steps.empty() && buffer.add && !last) return;
    const auto results = pixels_.results(pixels);
    TileSums sums = buffer.tile();
    if (in_place_) epilogue_.aim(sums, results, last);
    lines_.clear();
    next_weights_.add_share(std::max<int64_t>(pixels_.size() / kTileRows, 1), lines_);
    look_ahead(pixels_.tile_after(pixels), /*first_write=*/in_place_ ? !buffer.add : last);
    Queue ahead = lines_.all();

    const int64_t width = write ? epilogue_.strip_width() : outputs_.size();
    for (int64_t first = 0; first < outputs_.size(); first += width) {
      const Range strip{first, std::min(first + width, outputs_.size())};
      if (dot_) {
        dot_product(tile, weights_.panels(), strip, sums, ahead);
      } else {
        outer_product(tile, weights_.panels(), strip, plan_.pairs, sums, ahead);
      }
      if (write) epilogue_.write_pixels(buffer.at(0, first), results, strip);
    }
    if (last && in_place_) epilogue_.observe(results, {0, outputs_.size()});
  }

  void convolve_stack(Range pixels, Sums buffer, bool last) {
    stack_->clear(weights_.depth(*chunk_));
    lines_.clear();
    for (int64_t first = pixels.begin; first < pixels.end; first += kTileRows) {
      stack_->push(make_tile(pixels_.tile_after({0, first})));
      look_ahead(pixels_.tile_after({0, first + kStackRows}), /*first_write=*/last);
    }
    if (!stack_->has_terms() && buffer.add && !last) return;
    Queue ahead = lines_.all();

    for (int64_t first = 0; first < outputs_.size(); first += epilogue_.strip_width()) {
      const Range strip{first, std::min(first + epilogue_.strip_width(), outputs_.size())};
      stack_->multiply(weights_.panels(), strip, buffer, ahead);
      if (last) epilogue_.write_pixels(buffer.at(0, first), pixels_.results(pixels), strip);
    }
  }

  const Plan& plan_;
  const Channels channels_;
  const int64_t inputs_;  // Of a group, in lanes.
  const Boxes boxes_;
  const bool takes_boxes_, peels_, by_tile_, dot_;
  const Segments segments_;

  // The task at hand.
  int64_t phase_index_ = 0, group_ = 0, taps_ = 0;
  bool in_place_ = false;  // The sums go straight to the result.
  bool repeats_box_ = false;
  int64_t boxes_seen_ = 0;
  std::optional<int64_t> upcoming_;
  Range outputs_;
  Box box_;
  Phase phase_, listed_;  // The second is as the list of pixels has it.
  Patch patch_;
  Parts parts_;
  PixelList pixels_;

  // The chunk at hand.
  std::optional<Chunk> chunk_;
  std::optional<Range> staged_;
  Range source_channels_;
  Loaded loaded_{};

  PatchWalker walker_;
  Loader loader_;
  Tiles tiles_;
  std::optional<Stack> stack_;
  WeightPanels weights_;
  NextWeights next_weights_;
  Epilogue epilogue_;
  Lines lines_;
};

}  // namespace jaxconv::cpu::JAXCONV_ISA
