// Forward and backward-data in int8. Compiled once for each instruction set.
//
//   input --quantise, pad--> patch ----+
//                                      +--dot products--> int32 sums --epilogue--> result
//   w ------one chunk------> columns --+
//
// A task is a box of pixels and a block of outputs, in one phase and one bundle of groups.
#include "cpu/int8_layout.h"
// The kernels come second, since they widen the instruction set.
#include "cpu/kernels/int8/epilogue.h"
#include "cpu/kernels/int8/multiply.h"
#include "cpu/kernels/int8/stage.h"

namespace jaxconv::cpu::JAXCONV_ISA::int8 {
namespace {

template <class Format>
class Worker {
 public:
  Worker(const Plan& plan, const Buffers& buffers, PeakLock& peak_lock)
      : plan_(plan),
        channels_(plan.problem),
        boxes_(plan.boxes()),
        phases_(count_phases(plan.problem)),
        stager_(plan, buffers),
        weights_(plan, buffers.rhs),
        epilogue_(plan, buffers, peak_lock) {}

  void work(Tasks& tasks) {
    while (const auto number = tasks.next()) {
      const auto upcoming = tasks.upcoming();
      run(locate(*number), upcoming ? std::optional(locate(*upcoming)) : std::nullopt);
    }
    epilogue_.finish();
  }

 private:
  // The channels count across all groups.
  struct Task {
    Range inputs, outputs;
    int64_t phase, box;
  };

  Task locate(int64_t number) const {
    BlockIndex index(number);
    Task task;
    if (plan_.weights_stay) task.box = index.take(boxes_.count());
    if (plan_.by_group()) {
      const Range outputs = index.take(channels_.outputs * plan_.bundle, plan_.block.outputs);
      const auto [first, end] = index.take(channels_.groups, plan_.bundle);
      task.inputs = {first * channels_.inputs, end * channels_.inputs};
      task.outputs = intersect(outputs + first * channels_.outputs, {0, end * channels_.outputs});
    } else {
      task.inputs = task.outputs = index.take(channels_.groups, plan_.block.outputs);
    }
    task.phase = index.take(phases_);
    if (!plan_.weights_stay) task.box = index.take(boxes_.count());
    return task;
  }

  void run(const Task& task, const std::optional<Task>& next) {
    if (!layout_ || task.phase != phase_number_) start_phase(task.phase);
    const Window whole = window_of(task);
    const Box& box = whole.box;
    // The smaller phases and the last bundle leave some tasks empty.
    if (empty(box.pixels) || task.outputs.empty()) return;
    list_pixels(box);
    epilogue_.select(box.images, task.outputs,
                     phase_.result.at(corner(box.pixels), box.images.begin));

    const int64_t chunks = count_chunks(whole);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const Window window = chunk_of(whole, chunk);
      stager_.select(*layout_, window.channels);
      // With one chunk, the weights or the patch may be left from the last task.
      const std::tuple weights(task.outputs, window.chunk.weights.origin, taps_of(window));
      if (chunks > 1 || packed_ != weights) pack(window, task.outputs, chunk == 0);
      if (chunks > 1 || staged_ != std::pair(task.box, task.inputs)) stage(window);
      packed_ = weights, staged_ = {task.box, task.inputs};
      // The padding's sums are then those of all the chunks.
      if (chunks > 1) packed_ = {};

      later_lines_.clear();
      const int64_t spare = spare_lines(task.outputs.size(), chunk == chunks - 1);
      if (spare > 0 && chunk + 1 < chunks) {
        stager_.list_lines(chunk_of(whole, chunk + 1), spare, later_lines_);
      } else if (spare > 0 && next && next->phase == task.phase && next->box != task.box) {
        stager_.list_lines(chunk_of(window_of(*next), 0), spare, later_lines_);
      }
      multiply(task.outputs.size(), chunk == 0, chunk == chunks - 1);
    }
  }

  void start_phase(int64_t number) {
    phase_number_ = number;
    phase_ = under_live_taps(make_phase(plan_.problem, number));
    layout_.emplace(plan_, phase_.axes, plan_.block);
    patch_ = scratch_bytes(Buffer::kLhsPatch, layout_->patch_bytes(plan_.block.images));
    if (amx::kIsBuilt && layout_->by_matrices) {
      matrices_.select(layout_->step_words, layout_->pixel_bytes);
    }
    packed_ = {}, staged_ = {}, listed_ = {};
  }

  void list_pixels(const Box& box) {
    const std::pair shape(box.images.size(), sizes(box.pixels));
    if (std::exchange(listed_, shape) == shape) return;
    pixels_.list(*layout_, phase_.result, shape.first, shape.second);
  }

  static Point taps_of(const Window& window) { return sizes(window.chunk.axes, &Axis::kernel); }
  int64_t chunk_inputs() const {
    return plan_.by_group() ? plan_.block.inputs : plan_.block.outputs;
  }

  // All of a task's sum, but for the taps that read only padding.
  Window window_of(const Task& task) const {
    const Box box = within(phase_, boxes_[task.box]);
    Ranges taps;
    for (int i = 0; i < kMaxRank; ++i) taps[i] = live_taps(phase_.axes[i], box.pixels[i]);
    return {under_taps(phase_, taps), box, task.inputs};
  }

  // A box without taps still has its zeros to write.
  int64_t count_chunks(const Window& whole) const {
    return std::max<int64_t>(count_blocks(taps_of(whole), layout_->taps) *
                                 ceil_div(whole.channels.size(), chunk_inputs()),
                             1);
  }

  Window chunk_of(const Window& whole, int64_t number) const {
    BlockIndex index(number);
    const Range inputs = index.take(whole.channels.size(), chunk_inputs()) + whole.channels.begin;
    const Point taps = taps_of(whole);
    return {
        volume(taps) > 0 ? under_taps(whole.chunk, index.take(taps, layout_->taps)) : whole.chunk,
        whole.box, inputs};
  }

  void pack(const Window& window, Range outputs, bool is_first) {
    if (is_first) weights_.clear_padding_sums();
    weights_.pack(*layout_, window.chunk, window.channels, outputs, stager_.padding());
    layout_->list_runs(taps_of(window), runs_);
  }

  void stage(const Window& window) {
    if (!runs_.empty()) stager_.stage(window, patch_);
  }

  // Whether so many bytes outgrow the threads' caches. If not, prefetching only costs time.
  bool is_far(int64_t bytes) const { return bytes > 2 * plan_.l2_bytes * plan_.threads; }

  // How many cache lines of input can come while this chunk is multiplied, beside the result's.
  int64_t spare_lines(int64_t outputs, bool writes) const {
    constexpr int kLineCycles = 14;
    if (!is_far(plan_.problem.lhs_bytes())) return 0;
    const int64_t vectors = ceil_div(outputs, kLanes);
    const double words =
        pixels_.tiles.size() * layout_->tile_rows * runs_.size() * weights_.run_words();
    const int64_t written = writes * std::ssize(pixels_.places) * outputs * epilogue_.bytes();
    return int64_t(words * vectors * layout_->product_cycles(vectors)) / kLineCycles -
           written / kCacheLine;
  }

  Strip strip_of(const Int8Pixels::Tile& tile, int64_t first, int64_t outputs) const {
    return {std::span(pixels_.places).subspan(tile.pixels.begin, tile.pixels.size()),
            std::span(pixels_.results).subspan(tile.pixels.begin, tile.pixels.size()),
            {first, std::min(first + layout_->strip, outputs)}};
  }

  [[gnu::noinline]] void multiply(int64_t outputs, bool is_first, bool is_last) {
    const std::span tiles = pixels_.tiles;
    const int64_t width = layout_->strip, pitch = spread_pitch(width) * kWordBytes;
    const int64_t strips = std::ssize(tiles) * ceil_div(outputs, width);
    // If no sums wait for a later chunk, all strips use the same memory.
    const int64_t strip_bytes = layout_->tile_rows * pitch;
    const int64_t sums_step = is_first && is_last ? 0 : strip_bytes;
    char* sums = scratch_bytes(Buffer::kSums, strip_bytes + strips * sums_step);

    // The hardware follows a stream of whole pixels nearly as well.
    const bool is_one_stream = outputs <= width && outputs == phase_.result.step[2];
    const int64_t written = plan_.problem.result_elements() * epilogue_.bytes();
    const bool fetches = is_last && is_far(is_one_stream ? written / 2 : written);

    for (size_t t = 0; t < tiles.size(); ++t) {
      for (int64_t first = 0; first < outputs; first += width, sums += sums_step) {
        const Strip strip = strip_of(tiles[t], first, outputs);
        lines_.clear();
        if (fetches && first + width < outputs) {
          epilogue_.list_lines(strip_of(tiles[t], first + width, outputs), lines_);
        } else if (fetches && t + 1 < tiles.size()) {
          epilogue_.list_lines(strip_of(tiles[t + 1], 0, outputs), lines_);
        }
        if (later_lines_.size() > 0) lines_.add(later_lines_.take_share(strips), 0);
        Queue ahead = lines_.all();

        multiply(tiles[t], strip,
                 {runs_, weights_.run_words(), weights_.columns().from(first), strip.columns.size(),
                  sums, pitch, !is_first},
                 ahead);
        if (is_last)
          epilogue_.write(strip, {sums, pitch, weights_.padding_sums() + first * kWordBytes},
                          ahead);
      }
    }
  }

  [[gnu::always_inline]] void multiply(const Int8Pixels::Tile& tile, const Strip& strip,
                                       const Product& product, Queue& ahead) {
    if (amx::kIsBuilt && Format::kTerms == 4 && layout_->by_matrices) {
      const char* const bottom = patch_ + pixels_.places[tile.second_half].source;
      matrices_.multiply(patch_ + strip.places[0].source, tile.second_half ? bottom : nullptr,
                         product, ahead);
    } else if (layout_->is_depthwise) {
      multiply_in_vectors<Format, true>(patch_ + strip.columns.begin * kWordBytes, strip.places,
                                        product, ahead);
    } else {
      multiply_in_vectors<Format, false>(patch_, strip.places, product, ahead);
    }
  }

  const Plan& plan_;
  const Channels channels_;
  const Boxes boxes_;
  const int64_t phases_;

  // The phase at hand, and what the buffers hold of it.
  int64_t phase_number_ = 0;
  Phase phase_;
  std::optional<Int8Layout> layout_;
  std::tuple<Range, int64_t, Point> packed_;  // The outputs, the first tap, and how many taps.
  std::pair<int64_t, Range> staged_;          // The box and the inputs.
  std::pair<int64_t, Point> listed_;          // The images and the sizes of a box.

  char* patch_ = nullptr;
  Int8Pixels pixels_;
  std::vector<int32_t> runs_;
  Stager<Format> stager_;
  Weights<Format> weights_;
  Matrices matrices_;
  Epilogue epilogue_;
  Lines lines_, later_lines_;  // To fetch during this strip, and during this chunk.
};

// No processor of the baseline has an instruction for bytes, unless it is Arm's.
#if defined(__aarch64__) || JAXCONV_LANES > 4
using InBytesIfBuilt = InBytes;
#else
using InBytesIfBuilt = Widened;
#endif

template <class Format>
double spin(int64_t rounds) {
  constexpr int kChains = kTileRows * kPanelVectors;
  // Volatile, or the compiler would work the answer out.
  volatile uint32_t opaque = 1;
  const Words ones = Words{} + opaque;
  Words chains[kChains];
  JAXCONV_UNROLL
  for (Words& chain : chains) chain = Words{} + opaque;
  for (int64_t round = 0; round < rounds; ++round) {
    JAXCONV_UNROLL
    for (Words& chain : chains) Format::accumulate(chain, chain, ones);
  }
  JAXCONV_UNROLL
  for (const Words& chain : chains) opaque = chain[0];
  return 2.0 * rounds * kChains * kLanes * Format::kTerms;
}

}  // namespace

void multiply(const Plan& plan, const Buffers& buffers, const Pool& pool) {
  if (buffers.fused[kPeak]) std::memset(buffers.fused[kPeak], 0, plan.problem.fused_bytes(kPeak));
  PeakLock peak_lock;
  pool.share(plan.count_tasks(), [&](Tasks& tasks) {
    if (plan.products == Products::kWidened) {
      Worker<Widened>(plan, buffers, peak_lock).work(tasks);
    } else {
      Worker<InBytesIfBuilt>(plan, buffers, peak_lock).work(tasks);
    }
  });
}

double spin(int64_t rounds, Products products) {
  if (amx::kIsBuilt && products == Products::kMatrices) {
    Matrices matrices;
    matrices.select(kMatrixSide, 0);
    for (int64_t round = 0; round < rounds / 4; ++round) Matrices::multiply_add<2, 2>();
    return 2.0 * rounds * kMatrixSide * kMatrixSide * kMatrixSide * InBytes::kTerms;
  }
  return products == Products::kWidened ? spin<Widened>(rounds) : spin<InBytesIfBuilt>(rounds);
}

}  // namespace jaxconv::cpu::JAXCONV_ISA::int8

JAXCONV_END_TARGET
