#include "cpu/plan.h"

#include <cmath>

#include "core/error.h"
#include "cpu/blocking.h"
#include "cpu/quads.h"
#include "cpu/search.h"

namespace jaxconv::cpu {
namespace {

// A stencil holds all the inputs of a group at once.
constexpr int64_t kMaxStencilInputs = 32;

// The lanewise macrokernels hold all the taps at once.
constexpr int64_t kMaxLanewiseTaps = 256;

// Whether whole groups, with as many inputs as outputs, fill a vector.
bool has_diagonals(const Problem& problem, int lanes) {
  return problem.groups > 1 && problem.group_outputs() == problem.group_inputs() &&
         lanes % problem.group_inputs() == 0 && problem.taps() <= kMaxLanewiseTaps;
}

// A norm needs all the channels of a pixel in one task, so that its thread's buffers grow with
// them, and with the weights of all the groups.
constexpr int64_t kMaxNormChannels = 4096, kMaxNormInputs = 16384, kMaxNormDiagonals = 1 << 18;

// Depends only on the steps and the channels, since an exported program is planned again elsewhere.
void require_fusable(const Problem& problem) {
  const Fusion& fusion = problem.fusion;
  if (is_quantised(problem.rhs_dtype)) {
    require(problem.rhs_dtype == Dtype::kInt8, "no CPU kernel takes ", name_of(problem.rhs_dtype));
    return require_steps(fusion, kPadModesStep | kQuantiseStep | kZeroPointStep | kScaleStep |
                                     kImageScaleStep | kLateResidualStep | kRequantiseStep |
                                     kPeakStep);
  }
  require_steps(fusion, kPrologueStep | kKeptInputStep | kStateStep | kSegmentsStep | kScaleStep |
                            kLateResidualStep | kKeptSumsStep | kNormStep | kStatisticsStep |
                            kCotangentStep | kGateStep |
                            (fusion.input == Place::kResult ? 0 : uint32_t{kPadModesStep}));
  if (!fusion.has(kNormStep)) return;
  const Channels channels(problem);
  require(channels.all_outputs() <= kMaxNormChannels, "cannot fuse a norm over more than ",
          kMaxNormChannels, " channels");
  require(channels.groups == 1 || (channels.inputs <= kMaxStencilInputs &&
                                   channels.inputs * channels.all_outputs() <= kMaxNormInputs),
          "cannot fuse a norm over such wide groups");
}

// Packing pays for itself over more pixels than this.
constexpr int64_t kMaxUnpackedPixels = 256, kMaxUnpackedDotPixels = 12;

// Whether w's rows are whole vectors of floats, along what the lanes hold. They run along forward's
// outputs, which are the terms of backward-data's sum.
bool needs_no_packing(const Kernel& kernel, const Problem& problem, int lanes) {
  const Operation suited =
      kernel.lanes == Lanes::kSum ? Operation::kBackwardData : Operation::kForward;
  return problem.operation == suited && problem.lhs_dtype == Dtype::kFloat32 &&
         problem.rhs_dtype == Dtype::kFloat32 && problem.group_outputs() % lanes == 0;
}

bool holds_whole_pixels(const Kernel& kernel, const Problem& problem) {
  if (problem.groups == 1)
    return kernel.macrokernel == Macrokernel::kDirect || kernel.reassociates();
  if (kernel.macrokernel == Macrokernel::kLanewise)
    return problem.w_elements() <= kMaxNormDiagonals;
  return kernel.lanes == Lanes::kChannels;
}

bool can_run(const Kernel& kernel, const Problem& problem, int lanes) {
  if (kernel.takes_int8() != (problem.rhs_dtype == Dtype::kInt8)) return false;
  if (problem.fusion.has(kNormStep) && !holds_whole_pixels(kernel, problem)) return false;
  const Channels channels(problem);
  const bool gradient = problem.operation == Operation::kBackwardWeight;
  switch (kernel.macrokernel) {
    case Macrokernel::kDirect:
      return kernel.packs ? !gradient : needs_no_packing(kernel, problem, lanes);
    case Macrokernel::kLanewise:
      return !gradient && has_diagonals(problem, lanes);
    case Macrokernel::kLanewiseGradient:
      // It reads x and dy through one type of cursor.
      return gradient && problem.lhs_dtype == problem.rhs_dtype && has_diagonals(problem, lanes);
    case Macrokernel::kStencil:
      return !gradient && channels.inputs <= kMaxStencilInputs;
    case Macrokernel::kWinograd:
      return !gradient && problem.reassociates && winograd_taps(problem) > 0;
    case Macrokernel::kWinogradGradient:
      return gradient && problem.reassociates && winograd_taps(problem) == 3;
    case Macrokernel::kInt8:
      return kernel.lanes == Lanes::kOutputs || (channels.inputs == 1 && channels.outputs == 1);
    case Macrokernel::kWeightGradient:
      break;
  }
  return gradient;
}

// Whether it stands a chance against the outer product.
bool worth_trying(const Kernel& kernel, const Problem& problem, int lanes) {
  const Channels channels(problem);
  const bool narrow = channels.outputs < lanes;
  if (!kernel.packs) {
    const bool dot = kernel.lanes == Lanes::kSum;
    return most_pixels(problem) <= (dot ? kMaxUnpackedDotPixels : kMaxUnpackedPixels);
  }
  if (problem.fusion.has(kNormStep) && channels.groups > 1) return true;
  if (kernel.lanes == Lanes::kChannels)
    return channels.groups > 1 && (narrow || channels.inputs <= std::max(lanes, 8));
  return kernel.lanes == Lanes::kOutputs || narrow;
}

// Pairs need an even number of terms, or a zero in both operands: one alone lets a NaN through.
bool make_pairs(Plan& plan) {
  const Problem& problem = plan.problem;
  if (problem.lhs_dtype != Dtype::kBfloat16 || problem.rhs_dtype != Dtype::kBfloat16 ||
      plan.kernel.lanes != Lanes::kOutputs || plan.kernel.reassociates() ||
      !plan.isa.may_use_pairs())
    return false;
  if (plan.kernel.macrokernel == Macrokernel::kDirect) {
    if (Channels(problem).inputs % 2 == 0) return true;
    return plan.pairs_in_copy =
               problem.operation == Operation::kForward && !plan.operands.lhs.by_tile;
  }

  // A pixel's segment may end where its partner's does not.
  if (problem.fusion.has(kSegments)) return false;
  if (problem.batch % 2 == 0) {
    plan.partner.images = problem.batch / 2;
    return true;
  }
  for (int i = 0; i < kMaxRank; ++i) {
    if (problem.axes[i].output % 2 != 0) continue;
    plan.partner.pixels[i] = problem.axes[i].output / 2;
    return true;
  }
  return false;
}

bool loads_by_tile(const Plan& plan) {
  const Operand& source = plan.operands.lhs;
  const bool is_one_row = source.size[0] == 1 && source.size[1] == 1 && !source.has_margins();
  return plan.kernel.macrokernel == Macrokernel::kDirect && source.has_steps() && is_one_row &&
         !plan.problem.fusion.has(kSegments) &&
         std::ranges::all_of(plan.problem.axes, is_pointwise);
}

// A halo has the images innermost, and wider pixels need their offsets for prefetching.
bool has_streaks(const Plan& plan, const Block& block, int64_t channels) {
  constexpr int64_t kMostChannels = 8;
  return !plan.pairs && block.images == 1 && block.pixels[2] >= plan.isa.variant->lanes &&
         channels <= kMostChannels;
}

double choose_blocks(Plan& plan, const Request& request) {
  switch (plan.kernel.macrokernel) {
    case Macrokernel::kDirect:
      if (plan.kernel.packs) return block_direct(plan, request.machine, request.threads);
      if (plan.kernel.lanes == Lanes::kSum) return block_unpacked_dot(plan, request.machine);
      return block_unpacked(plan, request.machine);
    case Macrokernel::kLanewise:
      return block_lanewise(plan, request.machine);
    case Macrokernel::kLanewiseGradient:
      return block_lanewise_gradient(plan, request.machine);
    case Macrokernel::kStencil:
      return block_stencil(plan, request.machine);
    case Macrokernel::kWinograd:
      return block_winograd(plan, request.machine, request.threads);
    case Macrokernel::kWinogradGradient:
      return block_winograd_gradient(plan, request.machine);
    case Macrokernel::kInt8:
      return block_int8(plan, request.machine, request.threads);
    case Macrokernel::kWeightGradient:
      break;
  }
  return block_weight_gradient(plan, request.machine);
}

std::string describe(const Point& sizes) {
  std::string text;
  for (int i = 0; i < kMaxRank - 1; ++i) {
    if (sizes[i] > 1 || !text.empty()) text += concat(sizes[i], 'x');
  }
  return concat(text, sizes.back());
}

const char* describe(Products products) {
  return std::array{"widened", "in bytes", "in matrices"}[int(products)];
}

}  // namespace

Plan make_plan(const Request& request) {
  require_fusable(request.problem);
  Problem problem = simplify(request.problem);
  const Operands operands = add_margins(problem);
  const InstructionSet isa = request.machine.isa;
  const int lanes = isa.variant->lanes;
  const bool forced = std::ranges::any_of(kKernels, [&](const Kernel& kernel) {
    return kernel.name == request.kernel && can_run(kernel, problem, lanes);
  });

  Plan best;
  double best_cycles = INFINITY;
  for (const Kernel& kernel : kKernels) {
    const bool wanted =
        forced ? kernel.name == request.kernel : worth_trying(kernel, problem, lanes);
    if (!wanted || !can_run(kernel, problem, lanes)) continue;
    Plan plan{problem, operands, request.problem.result_channels(),
              isa,     kernel,   request.machine.l2_bytes};
    plan.operands.lhs.by_tile = loads_by_tile(plan);
    plan.operands.lhs.is_mapped = kernel.macrokernel == Macrokernel::kStencil &&
                                  !operands.lhs.changes_in_patches() && !problem.fusion.has(kState);
    plan.pairs = make_pairs(plan);
    const double cycles = choose_blocks(plan, request);
    if (cycles < best_cycles) best = plan, best_cycles = cycles;
  }
  best.cycles = best_cycles;
  best.threads = request.machine.threads_worth_waking(best_cycles, request.threads);
  return best;
}

Sweep::Sweep(const Operand& operand, int64_t batch) : pixels{batch, {1, 1, volume(operand.size)}} {
  // Enough to outweigh the start of a task, and few enough for a float32 sum.
  constexpr int64_t kElements = 1 << 16, kLeastPixels = 32, kMostPixels = 4096;
  block.inputs = std::min(operand.channels, kMostChannels);
  const int64_t most = std::clamp(kElements / block.inputs, kLeastPixels, kMostPixels);
  block.pixels[2] = even_block(pixels.pixels[2], most);
  block.images = even_block(batch, most / block.pixels[2]);
}

bool Plan::takes_boxes() const {
  const Fusion& fusion = problem.fusion;
  return kernel.reassociates() || kernel.takes_int8() || operands.lhs.is_staged() ||
         operands.rhs.is_staged() || operands.lhs.by_tile || fusion.has(kSegments) ||
         fusion.has(kMean) || fusion.has(kScaleGradient);
}

PixelCount Plan::pixels() const {
  const bool has_halo = kernel.macrokernel == Macrokernel::kStencil ||
                        kernel.macrokernel == Macrokernel::kWeightGradient;
  if (!has_halo && !takes_boxes()) return {1, {1, 1, most_pixels(problem)}};
  PixelCount count{problem.batch - partner.images, sizes(largest_phase(problem), &Axis::output)};
  for (int i = 0; i < kMaxRank; ++i) count.pixels[i] -= partner.pixels[i];
  return count;
}

bool Plan::x_in_streaks(const Block& block) const {
  return by_group() && has_streaks(*this, block, block.inputs);
}

bool Plan::dy_in_streaks(const Block& block) const {
  return kernel.lanes == Lanes::kSum && has_streaks(*this, block, block.outputs);
}

int64_t Plan::phases_apart() const {
  return kernel.macrokernel == Macrokernel::kLanewise ? 1 : count_phases(problem);
}

SumsLayout Plan::result_sums() const {
  const Fusion& fusion = problem.fusion;
  if (!fusion.has(kMean) && !fusion.has(kScaleGradient)) return {};
  const bool per_image = fusion.per_image[kMean] || fusion.per_image[kScaleGradient];
  const int64_t images = per_image ? 1 : block.images;
  return {.rows = (fusion.has(kMean) ? kCount : kSecondSum) + 1,
          .channels = problem.result_channels(),
          .places = boxes().places() * phases_apart(),
          .images = images,
          .image_blocks = ceil_div(problem.batch, images),
          .per_image = per_image};
}

SumsLayout Plan::cotangent_sums() const {
  const Operand& cotangent = operands.lhs.is_summed ? operands.lhs : operands.rhs;
  if (!cotangent.is_summed) return {};
  const Sweep sweep(cotangent, problem.batch);
  const int64_t images = (cotangent.by_tile ? block : sweep.block).images;
  return {.rows = 1,
          .channels = cotangent.channels,
          .places = (cotangent.by_tile ? boxes() : sweep.boxes()).places(),
          .images = images,
          .image_blocks = ceil_div(problem.batch, images)};
}

int64_t Plan::count_tasks() const {
  const Channels channels(problem);
  const int64_t output_blocks = by_group() ? ceil_div(channels.outputs * bundle, block.outputs) *
                                                 ceil_div(channels.groups, bundle)
                                           : ceil_div(channels.all_outputs(), block.outputs);
  if (problem.operation == Operation::kBackwardWeight) {
    return output_blocks * ceil_div(channels.inputs, block.inputs) *
           count_blocks(sizes(problem.axes, &Axis::kernel), block.taps) * splits;
  }
  return output_blocks * boxes().count() * phases_apart();
}

double Plan::evenness() const {
  const Channels channels(problem);
  const PixelCount all = pixels();
  // The longest task, as a share of all the work.
  double longest = double(block.images) / all.images * block.outputs / channels.all_outputs();
  for (int i = 0; i < kMaxRank; ++i)
    longest *= std::min(1.0, 1.0 * block.pixels[i] / all.pixels[i]);
  if (problem.operation == Operation::kBackwardWeight) {
    longest = std::min(longest * ceil_div(boxes().count(), splits),
                       double(block.outputs) / channels.all_outputs());
    longest *= double(block.inputs) / channels.inputs * volume(block.taps) / problem.taps();
  } else if (phases_apart() > 1) {
    longest /= phases_apart() * mean_phase(problem);
  }
  // A thread that finds no task left waits for one task at most.
  const double rounds =
      std::min<double>(ceil_div(count_tasks(), threads), (1 - longest) / threads / longest + 1);
  return 1 / (threads * rounds * longest);
}

int64_t Plan::workspace_bytes() const {
  const int64_t split_floats = splits > 1 ? splits * problem.w_elements() : 0;
  return (cotangent_sums().floats() + result_sums().floats() + split_floats) * sizeof(float);
}

std::string Plan::describe_blocking() const {
  const int64_t inputs =
      block.inputs * (kernel.macrokernel == Macrokernel::kDirect ? terms_per_lane() : 1);
  return concat(block.images > 1 ? concat(block.images, " images, ") : "", describe(block.pixels),
                " pixels, ", describe(block.taps), " taps, ", inputs, " to ", block.outputs,
                " channels", pairs ? ", in pairs" : "",
                bundle > 1 ? concat(", ", bundle, " groups as one") : "",
                kernel.takes_int8() ? concat(", ", describe(products)) : "",
                splits > 1 ? concat(", ", splits, " splits") : "");
}

}  // namespace jaxconv::cpu
