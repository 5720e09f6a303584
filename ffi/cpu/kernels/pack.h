// Copies parts of tensors into a thread's buffers, as floats and in the order that a microkernel
// reads them.
#pragma once

#include "cpu/kernels/elements.h"
#include "cpu/kernels/prefetch.h"

namespace jaxconv::cpu::JAXCONV_ISA {

// A matrix whose rows lie anywhere in a tensor.
struct Rows {
  Source source;
  std::span<const int64_t> offsets;
  int64_t first_column = 0;
  // If there are any, each bfloat16 of a row is paired with the same column of its partner.
  std::span<const int64_t> partners = {};

  int64_t size() const { return offsets.size(); }
};

// Reads rows as vectors. Most lie well inside the tensor; only the others need checks.
template <class T>
struct Reader {
  Rows rows;

  using Row = const T*;
  // Null unless the vectors that cover `columns` can be loaded as they are.
  [[gnu::always_inline]] Row find(int64_t row, int64_t columns) const {
    const int64_t offset = rows.offsets[row], first = offset + rows.first_column;
    const bool inside = offset >= 0 && first <= rows.source.size - round_up(columns, kLanes);
    return inside ? static_cast<const T*>(rows.source.data) + first : nullptr;
  }
  [[gnu::always_inline]] static Vector read(Row row, int64_t column) { return load(row + column); }

  [[gnu::always_inline]] Vector read_checked(int64_t row, int64_t column) const {
    const int64_t offset = rows.offsets[row];
    return offset < 0 ? Vector{} : rows.source.read<T>(offset + rows.first_column + column);
  }

  // Asks for the start of a row that will be read a little after this one.
  [[gnu::always_inline]] void look_ahead(int64_t row, int64_t columns) const {
    constexpr int64_t kRowsAhead = 16, kMostColumns = 256;
    if (row + kRowsAhead >= rows.size()) return;
    prefetch(rows.source.data, rows.source.dtype, rows.offsets.subspan(row + kRowsAhead, 1),
             Range{0, std::min(columns, kMostColumns)} + rows.first_column);
  }
};

struct PairReader {
  Reader<Bfloat16> low, high;

  struct Row {
    const Bfloat16 *low, *high;
    explicit operator bool() const { return low && high; }
  };
  [[gnu::always_inline]] Row find(int64_t row, int64_t columns) const {
    return {low.find(row, columns), high.find(row, columns)};
  }
  [[gnu::always_inline]] static Vector read(Row row, int64_t column) {
    return join(load(row.low + column), load(row.high + column));
  }
  [[gnu::always_inline]] Vector read_checked(int64_t row, int64_t column) const {
    return join(low.read_checked(row, column), high.read_checked(row, column));
  }
  [[gnu::always_inline]] void look_ahead(int64_t row, int64_t columns) const {
    low.look_ahead(row, columns);
    high.look_ahead(row, columns);
  }
  [[gnu::always_inline]] static Vector join(Vector low, Vector high) {
    return Vector(Bits(low) >> 16 | Bits(high));
  }
};

JAXCONV_INLINE void with_reader(const Rows& rows, auto&& body) {
  if constexpr (kHasPairs) {
    if (!rows.partners.empty()) {
      return body(PairReader{{rows}, {{rows.source, rows.partners, rows.first_column}}});
    }
  }
  with_type(rows.source.dtype, [&]<class T>() { body(Reader<T>{rows}); });
}

// Columns side by side, cut into panels: to[panel * pitch + row * kWidth + column in the panel].
template <int kWidth>
[[gnu::noinline]] void pack_panels(const Rows rows, int64_t columns, float* to, int64_t pitch) {
  with_reader(rows, [=](const auto reader) {
    for (int64_t row = 0; row < rows.size(); ++row) {
      const auto copy = [&](auto read) {
        float* panel = to + row * kWidth;
        for (int64_t column = 0; column < columns; column += kWidth, panel += pitch) {
          JAXCONV_UNROLL
          for (int lane = 0; lane < kWidth; lane += kLanes) {
            if (column + lane < columns) store(panel + lane, read(column + lane));
          }
        }
      };
      reader.look_ahead(row, columns);
      if (const auto found = reader.find(row, columns)) {
        copy([&](int64_t column) { return reader.read(found, column); });
      } else {
        copy([&](int64_t column) { return reader.read_checked(row, column); });
      }
    }
  });
}

// Stores the first `count` columns of a square as rows.
JAXCONV_INLINE void store_transposed(Vector (&square)[kLanes], int64_t count, float* to,
                                     int64_t pitch) {
  transpose(square);
  JAXCONV_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) store(to + i * pitch, square[i]);
  }
}

// element(row) for each of so many rows, with zeros up to a whole vector.
template <class T>
void pack_column(int64_t rows, float* to, auto element) {
  // Long enough for the first stores to have landed when they are loaded as a vector.
  constexpr int64_t kBatch = 128;
  T elements[kBatch + kLanes];
  for (int64_t first = 0; first < rows; first += kBatch) {
    const int64_t count = std::min(kBatch, rows - first);
    for (int64_t i = 0; i < count; ++i) elements[i] = element(first + i);
    std::fill_n(elements + count, kLanes, T{});
    for (int64_t i = 0; i < count; i += kLanes) store(to + first + i, load(elements + i));
  }
}

// Rows side by side: to[column * pitch + row], with zeros up to a whole vector of rows.
[[gnu::noinline]] inline void pack_transposed(const Rows rows, int64_t columns, float* to,
                                              int64_t pitch) {
  if (columns < kLeastTransposed && rows.partners.empty()) {
    return with_type(rows.source.dtype, [&]<class T>() {
      const T* first = static_cast<const T*>(rows.source.data) + rows.first_column;
      for (int64_t i = 0; i < columns; ++i) {
        pack_column<T>(rows.size(), to + i * pitch, [=](int64_t row) {
          return rows.offsets[row] < 0 ? T{} : load_as<T>(first + i + rows.offsets[row]);
        });
      }
    });
  }
  with_reader(rows, [=]<class Read>(const Read reader) {
    for (int64_t row = 0; row < rows.size(); row += kLanes) {
      const int height = std::min<int64_t>(rows.size() - row, kLanes);
      typename Read::Row found[kLanes] = {};
      bool all_found = height == kLanes;
      for (int i = 0; i < height; ++i) {
        found[i] = reader.find(row + i, columns);
        all_found &= bool(found[i]);
        reader.look_ahead(row + i, columns);
      }
      for (int64_t column = 0; column < columns; column += kLanes) {
        Vector square[kLanes];
        if (all_found) {
          JAXCONV_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = reader.read(found[i], column);
        } else {
          Vector checked[kLanes] = {};
          for (int i = 0; i < height; ++i) checked[i] = reader.read_checked(row + i, column);
          JAXCONV_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = checked[i];
        }
        store_transposed(square, columns - column, to + column * pitch + row, pitch);
      }
    }
  });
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

// The same for 16-bit elements, which stay as they are. It writes nothing but the steps.
JAXCONV_INLINE void pack_halves(const Source& from, int64_t offset, std::span<const Step> steps,
                                void* to) {
  for (const Step step : steps) {
    copy_halves(static_cast<uint16_t*>(to) + step.packed,
                static_cast<const uint16_t*>(from.data) + (offset + step.row), step.length);
  }
}

}  // namespace jaxconv::cpu::JAXCONV_ISA
