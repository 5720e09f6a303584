// Copies pieces of tensors into a thread's buffers, as floats and in the order that a microkernel
// reads them. Only these functions and the epilogue see element types.
#pragma once

#include "cpu/kernels/elements.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// A matrix whose rows lie anywhere in a tensor.
struct Rows {
  Source source;
  std::span<const int64_t> offsets;
  int64_t first_column = 0;
  bool pairs = false;  // Each two rows of bfloat16 make one row of pairs.

  int64_t size() const { return pairs ? offsets.size() / 2 : offsets.size(); }
};

template <class T>
struct Reader {
  Rows rows;

  [[gnu::always_inline]] Vector operator()(int64_t row, int64_t column) const {
    const int64_t offset = rows.offsets[row];
    return offset < 0 ? Vector{} : rows.source.read<T>(offset + rows.first_column + column);
  }
};

struct PairReader {
  Reader<Bfloat16> single;

  [[gnu::always_inline]] Vector operator()(int64_t row, int64_t column) const {
    return Vector(Bits(single(2 * row, column)) >> 16 | Bits(single(2 * row + 1, column)));
  }
};

JAXCONV_INLINE void with_reader(const Rows& rows, auto&& body) {
  if constexpr (kLanes == 16) {
    if (rows.pairs) return body(PairReader{{rows}});
  }
  with_type(rows.source.dtype, [&]<class T>() { body(Reader<T>{rows}); });
}

// Asks for a row some time before it is copied: the hardware cannot guess where the next one is.
JAXCONV_INLINE void prefetch_row(const Rows& rows, size_t row, int64_t columns) {
  if (row >= rows.offsets.size() || rows.offsets[row] < 0) return;
  const int size = size_of(rows.source.dtype);
  const char* first =
      static_cast<const char*>(rows.source.data) + (rows.offsets[row] + rows.first_column) * size;
  for (int64_t byte = 0; byte < columns * size; byte += 64) __builtin_prefetch(first + byte);
}

// Columns side by side, cut into panels: to[panel * pitch + row * width + column in the panel].
inline void pack_panels(const Rows& rows, int64_t columns, int width, float* to, int64_t pitch) {
  with_reader(rows, [=](const auto read) {
    for (int64_t row = 0; row < rows.size(); ++row) {
      prefetch_row(rows, row + 8, columns);
      float* panel = to + row * width;
      int lane = 0;
      for (int64_t column = 0; column < columns; column += kLanes) {
        store(panel + lane, read(row, column));
        lane += kLanes;
        if (lane == width) lane = 0, panel += pitch;
      }
    }
  });
}

// Rows side by side: to[column * pitch + row], with zeros up to a whole vector of rows.
inline void pack_transposed(const Rows& rows, int64_t columns, float* to, int64_t pitch) {
  with_reader(rows, [=](const auto read) {
    for (int64_t row = 0; row < rows.size(); row += kLanes) {
      const int64_t height = rows.size() - row;
      for (int i = 0; i < kLanes; ++i) prefetch_row(rows, row + kLanes + i, columns);
      for (int64_t column = 0; column < columns; column += kLanes) {
        Vector square[kLanes];
        JAXCONV_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = i < height ? read(row + i, column) : Vector{};
        transpose(square);
        JAXCONV_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (column + i < columns) store(to + (column + i) * pitch + row, square[i]);
        }
      }
    }
  });
}

// One vector for each row, whose lane i holds column_of(i).
inline void pack_lanes(const Rows& rows, auto column_of, float* to) {
  int64_t columns[kLanes];
  for (int i = 0; i < kLanes; ++i) columns[i] = column_of(i);
  const int64_t least = std::ranges::min(columns), most = std::ranges::max(columns);

  with_type(rows.source.dtype, [&]<class T>() {
    if (most - least < kLanes) {
      const Reader<T> read{rows};
      Ints lanes{};
      for (int i = 0; i < kLanes; ++i) lanes[i] = columns[i] - least;
      for (int64_t row = 0; row < rows.size(); ++row) {
        store(to + row * kLanes, permute(read(row, least), lanes));
      }
      return;
    }
    const T* data = static_cast<const T*>(rows.source.data) + rows.first_column;
    for (int64_t offset : rows.offsets) {
      T elements[kLanes] = {};
      for (int i = 0; i < kLanes && offset >= 0; ++i) elements[i] = data[offset + columns[i]];
      store(to, load(elements));
      to += kLanes;
    }
  });
}

// For each vector of `outputs` and each of `inputs`, one plane that holds, for each row and lane,
// that input of the lane's group. No lane then needs anything from another.
inline void pack_groups(Rows rows, const Channels& channels, Range inputs, Range outputs, float* to,
                        int64_t pitch) {
  if (channels.inputs == 1 && channels.outputs == 1) {
    rows.first_column = outputs.begin;
    return pack_panels(rows, outputs.size(), kLanes, to, pitch);
  }
  for (int64_t first = outputs.begin; first < outputs.end; first += kLanes) {
    int64_t groups[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      groups[i] = std::min(first + i, outputs.end - 1) / channels.outputs;
    }
    for (int64_t input = inputs.begin; input < inputs.end; ++input, to += pitch) {
      pack_lanes(rows, [&](int lane) { return groups[lane] * channels.inputs + input; }, to);
    }
  }
}

// Copies each step from `offset + step.row` to `step.packed`, and zeroes the rest of its last
// vector.
inline void pack_steps(const Source& from, int64_t offset, std::span<const Step> steps, float* to) {
  with_type(from.dtype, [=, source = from]<class T>() {
    for (const Step step : steps) {
      const int64_t first = offset + step.row;
      int i = 0;
      for (; i + kLanes <= step.length; i += kLanes) {
        store(to + step.packed + i, load(static_cast<const T*>(source.data) + first + i));
      }
      if (i < step.length) {
        store(to + step.packed + i, keep_first(source.read<T>(first + i), step.length - i));
      }
    }
  });
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
