// Where the int8 kernels keep their operands. The planner and the kernels both ask here.
//
// A word is the four bytes of a lane, and holds four terms of a sum, or two if they are widened.
// A task copies its input to a patch, padding and all, so every pixel has the same runs of words:
//
//   a row of slots    | r g b | r g b | r g b | r g b | r g b | ...
//   pixel 0            [ word  ][ word  ][ word  ]                    three taps, as one run
//   pixel 1, stride 2                  [ word  ][ word  ][ word  ]
//
// What a run reads past its last term meets weights of zero, which in integers is harmless.
#pragma once

#ifdef JAXCONV_ISA
#error "include this before kernels/target.h"
#endif

#include <mutex>

#include "cpu/halo.h"
#include "cpu/plan.h"

namespace jaxconv::cpu {

inline constexpr int kWordBytes = 4;

// One of AMX's registers has so many rows, of so many words.
inline constexpr int kMatrixSide = 16;

// Blocks of outputs are multiples of this, which is a cache line of a row of w.
inline constexpr int64_t kOutputGranule = 64;

// Where a tap's terms start among those of a chunk, and where its weights start in w.
struct TapTerms {
  int64_t term, weight;
};

class Int8Layout {
 public:
  Int8Layout(const Plan& plan, const Axes& axes, const Block& block);

  // Of a chunk with so many taps and inputs, which are at most those of the block.
  int64_t count_runs(const Point& taps) const;
  int64_t run_words(const Point& taps, int64_t inputs) const;
  void list_runs(const Point& taps, std::vector<int32_t>& bytes_after_pixel) const;
  void list_taps(const Phase& chunk, int64_t inputs, std::vector<TapTerms>& taps) const;

  // The slot in which the first pixel of a row finds a tap.
  int64_t slot(int64_t tap) const { return is_in_order ? tap * dilation_ : columns.slot(tap); }
  // With room for what the last tile reads past the last pixel.
  int64_t patch_bytes(int64_t images) const;
  // An estimate, for one word of one row and one of so many vectors of outputs.
  double product_cycles(int64_t vectors) const;

  const bool is_depthwise, by_matrices;
  const int terms;      // In a word.
  const int64_t strip;  // The outputs that are multiplied, and then written, together.
  const int64_t
      tile_rows;  // Likewise the pixels. A narrow strip takes more, to pay for finding them.
  const Point pixels, taps;
  int64_t pitch;  // The elements of a slot.

  Halo rows;  // Along the depth and the height.
  HaloAxis columns;
  bool is_in_order;  // If so, the columns are all the positions of a row, whatever the stride.

  // A depthwise word holds neighbouring taps of one channel, so its rows are zipped from rows of
  // slots. The words of a pixel's taps lie `word_shift` pixels apart, and may serve those too.
  int64_t word_shift = 0;

  int64_t pixel_bytes, row_bytes, image_bytes;  // From one to the next in the patch.
  int64_t step_words = 1;                       // A run is a multiple of this.

 private:
  int64_t runs_in_row(int64_t taps) const;

  int64_t dilation_;
  bool joins_;  // The taps along the width are one run.
};

// The taps outside these read nothing but padding for those outputs.
Range live_taps(Axis axis, Range outputs);

// The pixels of a box, in the tiles that the microkernels take.
//
// AMX takes two halves of 16 evenly spaced rows. A half goes on past the end of a row of the box
// into the next, and the sums of the rows between the two are left unused.
struct Int8Pixels {
  struct Place {
    int32_t source;  // In bytes of the patch.
    int16_t row;     // In its tile.
    int16_t image;   // In the box.
  };
  struct Tile {
    Range pixels;
    int64_t second_half;  // Its first pixel, or zero if there is none.
  };

  void list(const Int8Layout& layout, const Strides& result, int64_t images, const Point& sizes);

  std::vector<Place> places;
  Offsets results;  // From the box's corner.
  std::vector<Tile> tiles;
};

// Guards a call's peak, to which each thread adds its own.
using PeakLock = std::mutex;

}  // namespace jaxconv::cpu
