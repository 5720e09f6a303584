// Cuts streaks of pixels into planes, one for each channel, a vector of pixels at a time:
//
//   r g b r g b r g b r g b  -->  r r r r    g g g g    b b b b
#pragma once

#include "cpu/kernels/pack.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// Adds to a what b, which is vector kNext of the pixels, has of one column. At first a is vector 0.
template <int kStep, int kColumn, int kNext>
struct Unzip {
  static constexpr int lane(int i) {
    const int element = i * kStep + kColumn;
    if (element / kLanes == kNext) return kLanes + element % kLanes;
    return kNext == 1 && element < kLanes ? element : i;
  }
};

template <int kColumn, int kNext = 1, int kStep>
JAXCONV_INLINE Vector unzip(const Vector (&pixels)[kStep], Vector found) {
  if constexpr (kNext < kStep) {
    found = shuffle<Unzip<kStep, kColumn, kNext>>(found, pixels[kNext]);
    return unzip<kColumn, kNext + 1>(pixels, found);
  }
  return found;
}

template <class T>
struct PlanePacker {
  Source source;
  int64_t step, columns, pitch;

  void pack(Streak streak, float* to) const {
    if (step <= kMostUnzipped) {
      with_constant<kMostUnzipped>(step, [&]<int kStep>() { by_shuffles<kStep>(streak, to); });
    } else if (columns < kLeastTransposed) {
      one_by_one(streak, to);
    } else {
      by_transposing(streak, to);
    }
  }

  template <int kStep>
  void by_shuffles(Streak streak, float* to) const {
    const PlanePacker own = *this;  // No store can change a copy.
    for (int64_t i = 0; i < streak.count; i += kLanes) {
      Vector pixels[kStep];
      JAXCONV_UNROLL
      for (int v = 0; v < kStep; ++v) {
        pixels[v] = own.source.template read<T>(streak.offset + i * kStep + v * kLanes);
      }
      JAXCONV_UNROLL
      for (int c = 0; c < kStep; ++c) {
        if (c == own.columns) break;
        with_constant<kStep>(c + 1, [&]<int kCount>() JAXCONV_INLINED {
          store(to + c * own.pitch + i, unzip<kCount - 1>(pixels, pixels[0]));
        });
      }
    }
  }

  void one_by_one(Streak streak, float* to) const {
    const T* const first = static_cast<const T*>(source.data) + streak.offset;
    for (int64_t c = 0; c < columns; ++c) {
      pack_column<T>(streak.count, to + c * pitch,
                     [=, step = step](int64_t i) { return load_as<T>(first + i * step + c); });
    }
  }

  void by_transposing(Streak streak, float* to) const {
    const PlanePacker own = *this;
    for (int64_t i = 0; i < streak.count; i += kLanes) {
      for (int64_t c = 0; c < own.columns; c += kLanes) {
        Vector square[kLanes];
        JAXCONV_UNROLL
        for (int r = 0; r < kLanes; ++r) {
          const int64_t first = streak.offset + std::min(i + r, streak.count - 1) * own.step + c;
          square[r] = own.source.template read<T>(first);
          prefetch(reinterpret_cast<uintptr_t>(own.source.data) +
                   (first + kLanes * own.step) * sizeof(T));
        }
        store_transposed(square, own.columns - c, to + c * own.pitch + i, own.pitch);
      }
    }
  }
};

// to[column * pitch + row], for some columns of the source. It stores whole vectors, so each plane
// needs one to spare.
[[gnu::noinline]] inline void pack_planes(const Source& source, const Streaks& streaks,
                                          Range columns, float* to, int64_t pitch) {
  with_type(source.dtype, [&]<class T>() {
    const PlanePacker<T> packer{source, streaks.step, columns.size(), pitch};
    for (const auto [offset, count] : streaks.list) {
      if (offset >= 0) packer.pack({offset + columns.begin, count}, to);
      for (int64_t c = 0; offset < 0 && c < columns.size(); ++c) {
        for (int64_t i = 0; i < count; i += kLanes) store(to + c * pitch + i, Vector{});
      }
      to += count;
    }
  });
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
