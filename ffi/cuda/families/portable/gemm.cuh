// The portable kernel: any convolution, in any of the three operations, on sm_80 and later.
//
//   tensors --cp.async--> ring of stages --ldmatrix--> registers --mma--> sums
//   sums --> shared memory --epilogue, row by row--> result
#pragma once

#include "cuda/common/writer.cuh"
#include "cuda/families/portable/scalar.cuh"

namespace jaxconv::cuda {

template <Scheme kScheme, Operation kOperation, Dtype kDtype,
          template <Dtype, int, int> class AccumulatorOf = Accumulator>
struct PortableGemm {
  using Arguments = GemmArguments;
  static constexpr GemmLayout kLayout{kScheme};
  static constexpr int kThreads = kLayout.threads();
  static constexpr int kBlocksPerMultiprocessor = kLayout.blocks_per_multiprocessor();

  __device__ static void run(const Arguments& a) {
    if constexpr (kLayout.has_scalar_body()) {
      if (a.scalar.is_wanted) return ScalarProduct<kOperation, kDtype, kThreads>::run(a);
    }
    run(a, [&](int part, int channel, int count) {
      constexpr bool kHasSteps = kOperation != Operation::kBackwardWeight;
      return Writer<kDtype, kGemmWriteWidth, kHasSteps>(a.destination, part, channel, count);
    });
  }

  // `writer_at(part, channel, count)` gives what finishes a thread's run of channels.
  __device__ static void run(const Arguments& a, auto writer_at) {
    const GemmBlock block(a, kScheme.stage);
    const Im2col<kOperation> im2col(a, block.phase);
    Sums sums;
    if (a.boundary.is_present) {
      multiply<false>(GemmLoader<kScheme, kOperation, kDtype, true>(a, block, im2col), sums);
    } else {
      multiply<kScheme.double_buffered>(Loader(a, block, im2col), sums);
    }
    __syncthreads();
    spread(sums);
    tabulate_result_rows(a, block, im2col);
    __syncthreads();
    finish(a, block, writer_at);
  }

 private:
  static constexpr int kM = kScheme.stage.m, kN = kScheme.stage.n, kStages = kScheme.stages;
  static constexpr int kRowBlocks = kScheme.partition.m / 16;
  static constexpr int kColumnBlocks = kScheme.partition.n / 16;
  static constexpr int kKBlocks = kLayout.k_bytes() / 32;

  using Loader = GemmLoader<kScheme, kOperation, kDtype, false>;
  using AReader = FragmentReader<typename Loader::ATile, kDtype, Side::kLeft, Loader::kAAlongK>;
  using BReader = FragmentReader<typename Loader::BTile, kDtype, Side::kRight, Loader::kBAlongK>;
  using Operands = Fragments<kRowBlocks, kColumnBlocks>;
  using Sums = AccumulatorOf<kDtype, kRowBlocks, kColumnBlocks>;

  __device__ static int warp_m() {
    return threadIdx.x / 32 / (kN / kScheme.partition.n) * kScheme.partition.m;
  }
  __device__ static int warp_n() { return threadIdx.x / 32 * kScheme.partition.n % kN; }

  struct Slot {
    int offset = 0;

    __device__ char* stage() const { return ptx::shared_memory() + offset; }
    __device__ void advance() {
      offset += kLayout.stage_bytes();
      if (offset == kLayout.ring_bytes()) offset = 0;
    }
  };

  template <bool kDoubleBuffered>
  __device__ static void multiply(auto loader, Sums& sums) {
    const AReader a_reader(warp_m());
    const BReader b_reader(warp_n());
    Slot filling, reading;
    auto fill = [&](int step) {
      if (step < loader.steps()) loader.load(filling.stage());
      ptx::cp_async_commit();
      filling.advance();
    };
    // The barrier also tells each warp that all have read the previous stage, which is filled next.
    auto await_stage = [] {
      ptx::cp_async_wait<kStages - 2>();
      __syncthreads();
    };
    auto read = [&](Operands& operands, int k) {
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) a_reader.read(operands.a[m], reading.stage(), m, k);
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n) {
        b_reader.read(operands.b[n], reading.stage() + Loader::kBOffset, n, k);
      }
    };

#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) {
      __syncthreads();
      fill(step);
    }
    if constexpr (kDoubleBuffered) {
      Operands operands[2];
      await_stage();
      if (loader.steps() > 0) read(operands[0], 0);
#pragma unroll 1
      for (int step = 0; step < loader.steps(); ++step) {
#pragma unroll
        for (int k = 0; k + 1 < kKBlocks; ++k) {
          read(operands[(k + 1) % 2], k + 1);
          sums.add(operands[k % 2]);
          if (k == 0) fill(step + kStages - 1);
        }
        await_stage();
        if (step + 1 < loader.steps()) reading.advance();
        read(operands[0], 0);
        sums.add(operands[1]);
      }
    } else {
#pragma unroll 1
      for (int step = 0; step < loader.steps(); ++step) {
        await_stage();
        fill(step + kStages - 1);
#pragma unroll
        for (int k = 0; k < kKBlocks; ++k) {
          Operands operands;
          read(operands, k);
          sums.add(operands);
        }
        reading.advance();
      }
    }
  }

  // The sums take the ring's place. The padding keeps the rows of one store in different banks.
  static constexpr int kSumPitch = kN + (BReader::kInterleaved ? 16 : 8);
  static_assert(kM * (kSumPitch + 1) * sizeof(float) <= kLayout.ring_bytes());

  __device__ static float* sum_at(int row, int column) {
    return reinterpret_cast<float*>(ptx::shared_memory()) + row * kSumPitch + column;
  }
  __device__ static int* result_rows() { return reinterpret_cast<int*>(sum_at(kM, 0)); }

  __device__ static void spread(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n) {
        float* row = sum_at(warp_m() + 8 * i + ptx::mma_row(), warp_n() + 16 * n);
        const float* left = sums.sums[i / 2][n][0] + i % 2 * 2;
        const float* right = sums.sums[i / 2][n][1] + i % 2 * 2;
        if constexpr (BReader::kInterleaved) {
          reinterpret_cast<float4*>(row)[ptx::mma_slot()] = {left[0], right[0], left[1], right[1]};
        } else {
          reinterpret_cast<float2*>(row)[ptx::mma_slot()] = {left[0], left[1]};
          reinterpret_cast<float2*>(row + 8)[ptx::mma_slot()] = {right[0], right[1]};
        }
      }
    }
  }

  __device__ static void tabulate_result_rows(const Arguments& a, const GemmBlock& block,
                                              const Im2col<kOperation>& im2col) {
    for (int i = threadIdx.x; i < kM; i += kThreads) {
      const int m = block.m + (AReader::kInterleaved ? i / 16 * 16 + i % 8 * 2 + i / 8 % 2 : i);
      if constexpr (kOperation == Operation::kBackwardWeight) {
        result_rows()[i] = m < im2col.columns() ? m : kNoRow;
      } else {
        result_rows()[i] = im2col.result_pixel(m, block.phase);
      }
    }
  }

  __device__ static void finish(const Arguments& a, const GemmBlock& block, auto writer_at) {
    constexpr int kRun = kGemmWriteWidth, kRowStep = kThreads * kRun / kN, kBatch = 4;
    const int column = threadIdx.x * kRun % kN, n = block.n + column;
    const auto writer = writer_at(block.part, block.group * a.n + n, a.n - n);
#pragma unroll 1
    for (int first = threadIdx.x * kRun / kN; first < kM; first += kBatch * kRowStep) {
      float sums[kBatch][kRun];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float* row = sum_at(first + i * kRowStep, column);
        load_vector<Dtype::kFloat32>(sums[i], reinterpret_cast<const char*>(row));
      }
      writer.write(sums, [&](int i) {
        const int row = result_rows()[first + i * kRowStep];
        return Row{row, row != kNoRow};
      });
    }
  }
};

}  // namespace jaxconv::cuda
