// Where a thread's strip lies in a tensor, and how its rows are copied and read.
#pragma once

#include "cuda/common/ptx/ldmatrix.cuh"
#include "cuda/common/ptx/predicated.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/families/depthwise/rolling/arguments.h"

namespace jaxconv::cuda::rolling {

__device__ inline uint32_t lane() { return threadIdx.x % 32; }

// Calls `body.operator()<dtype>()`. Only loads and stores differ by type, so one kernel serves all
// types, and its long runs of multiply-adds are compiled once.
__device__ inline void with_dtype(Dtype dtype, auto body) {
  using enum Dtype;
  static_assert(kEveryFloat<kBfloat16, kFloat16, kFloat32>);
  if (dtype == kBfloat16) return body.template operator()<kBfloat16>();
  if (dtype == kFloat32) return body.template operator()<kFloat32>();
  body.template operator()<kFloat16>();
}

// Tensors of one shape share their strips, each at its distance from the first.
__device__ inline int64_t bytes_between(const void* first, const void* other) {
  return reinterpret_cast<intptr_t>(other) - reinterpret_cast<intptr_t>(first);
}

// A thread's part of one tensor. A thread without work has an image past the last.
struct Place {
  int image, channel;
  Span rows, columns;
};

struct Places {
  Place source, result;
  int band, strip;

  __device__ Places(const Layout& layout, const Geometry& g, int image, int band, int strip,
                    int channel)
      : band(band), strip(strip) {
    const Cut::Piece rows = g.bands.piece(layout, layout.filter_height(), band);
    const Cut::Piece columns = g.strips.piece(layout, layout.filter_width(), strip);
    source = {image, channel, rows.source, columns.source};
    result = {image, channel, rows.result, columns.result};
  }
};

// The rows of a place, of up to kPixels each, less the first `skipped`. Rows count from the band's
// first.
template <Layout kLayout, int kPixels, class Byte>
class Strip {
 public:
  __device__ Strip(Byte* tensor, const Images& images, const Place& place, int skipped = 0)
      : images_(images),
        first_row_(place.rows.first),
        end_row_(max(0, min(place.rows.first + place.rows.count, images.height))),
        column_(place.image < images.count ? place.columns.first + skipped : images.width),
        first_(kept(tensor + place.image * images.image_bytes +
                    int64_t(first_row_) * images.row_bytes + int64_t(column_) * images.pixel_bytes +
                    place.channel * int64_t(float_size(images.dtype)))),
        pixels_(unhoisted(kLayout.is_series()
                              ? first_bits(kPixels - skipped)
                              : first_bits(place.columns.count - skipped) & inside(column_))) {}

  // Bit i says whether pixel i lies within both the place and the tensor.
  __device__ uint32_t pixels_in(int row) const {
    const uint32_t pixels =
        kLayout.is_series() ? pixels_ & inside(column_ + row * kLayout.positions()) : pixels_;
    return uint32_t(first_row_ + row) < end_row_ ? pixels : 0;
  }

  // Calls body(pixel, address, exists) for every kStep-th pixel. `exists` is zero or not.
  template <int kStep>
  __device__ void for_each_pixel(int row, int64_t distance, auto body) const {
    const uint32_t pixels = pixels_in(row);
    Byte* address = row_address(first_ + distance, row, images_.row_bytes);
#pragma unroll
    for (int i = 0; i < kPixels; i += kStep) {
      body(i, address, pixels & 1 << i);
      address = row_address(address, kStep, images_.pixel_bytes);
    }
  }

  // Rounds and writes the pixels of a row that exist and are `wanted`.
  __device__ void store(const Dtype& dtype, const float (&values)[kPixels * kLayout.run()], int row,
                        uint32_t wanted = ~0u, int64_t distance = 0) const {
    using Run = float[kLayout.run()];
    with_dtype(dtype, [&]<Dtype kDtype>() {
      for_each_pixel<1>(row, distance, [&](int i, char* address, uint32_t exists) {
        if (exists & wanted) store_vector<kDtype>(address, reinterpret_cast<const Run*>(values)[i]);
      });
    });
  }

 private:
  // Or the compiler would work it out again for every row.
  __device__ static Byte* kept(Byte* pointer) {
    asm volatile("" : "+l"(pointer));
    return pointer;
  }

  __device__ static uint32_t first_bits(int count) {
    return (1u << min(max(count, 0), kPixels)) - 1;
  }
  __device__ uint32_t inside(int column) const {
    return first_bits(images_.width - column) & ~first_bits(-column);
  }

  const Images& images_;
  const int first_row_, end_row_, column_;
  Byte* const first_;
  const uint32_t pixels_;
};

// A lane's share of the copies that bring its warp's rows. A copy holds the runs of several
// neighbouring threads, so a lane copies for other threads: `place_of(thread)` says where they are.
template <Layout kLayout, int kPixels>
class RowCopies {
 public:
  __device__ RowCopies(const void* tensor, const Images& images, auto place_of)
      : RowCopies(static_cast<const char*>(tensor), images, place_of,
                  lane() * (is_narrow(images.dtype) ? runs_in_copy(2) : runs_in_copy(4))) {}

  // What lies outside the tensor or the place becomes zero.
  __device__ void start(uint32_t to, int row, int64_t distance = 0) const {
    is_narrow(dtype_) ? start<2>(to, row, distance) : start<4>(to, row, distance);
  }

 private:
  __device__ RowCopies(const char* tensor, const Images& images, auto place_of, uint32_t first_run)
      : dtype_(images.dtype),
        strip_(tensor, images, place_of(threadIdx.x / 32 * 32 + first_run % 32), first_run / 32) {}

  __device__ static bool is_narrow(Dtype dtype) { return float_size(dtype) == 2; }
  __device__ static constexpr int runs_in_copy(int size) {
    return kCopyBytes / (kLayout.run() * size);
  }

  template <int kSize>
  __device__ void start(uint32_t to, int row, int64_t distance) const {
    strip_.template for_each_pixel<runs_in_copy(kSize)>(
        row, distance, [&](int i, const char* from, uint32_t exists) {
          ptx::cp_async_if_any(to + lane() * kCopyBytes + i * kLayout.pixel_bytes(kSize), from,
                               exists);
        });
  }

  const Dtype& dtype_;
  const Strip<kLayout, kPixels, const char> strip_;
};

// A thread's run of channels in each pixel of a row that has been copied.
template <Layout kLayout, Dtype kDtype, int kPixels>
__device__ inline void read_row(float (&pixels)[kPixels][kLayout.run()], uint32_t row) {
  constexpr int kRunBytes = kLayout.run() * size_of(kDtype), kPixelBytes = 32 * kRunBytes;
  const auto at = [&](int byte) {
    return static_cast<const char*>(__cvta_shared_to_generic(row + byte));
  };
  if constexpr (kRunBytes == 4) {  // Then a pixel is one of ldmatrix's four matrices.
    uint32_t runs[4];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      if (i % 4 == 0) ptx::ldmatrix<false>(runs, at(lane() * kCopyBytes) + i * kPixelBytes);
      load_vector<kDtype>(pixels[i], reinterpret_cast<const char*>(&runs[i % 4]));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPixels; ++i)
      load_vector<kDtype>(pixels[i], at(lane() * kRunBytes) + i * kPixelBytes);
  }
}

}  // namespace jaxconv::cuda::rolling
