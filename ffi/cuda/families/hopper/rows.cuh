// The two ways in which a tile's rows can be pixels. Each says how the source loads, and where
// the results go.
#pragma once

#include "cuda/families/hopper/tile.cuh"

namespace jaxconv::cuda::hopper {

// Consecutive pixels, across the ends of lines and images, so no row is wasted. TMA
// gathers them anew for each tap.
template <Scheme kScheme, Variant kVariant = Variant{}>
struct Im2colRows {
  static constexpr Layout kLayout{kScheme, kVariant};
  static constexpr bool kHasPhases = true;

  __device__ static void load(ptx::LoadDestination to, const Input& input, int channel,
                              const Pixel& cursor, const int (&offset)[kMaxRank]) {
    load_pixels(to, input, channel, cursor, offset);
  }

  __device__ static MapCoordinates map_coordinates(const Gather&, int first, int row, int split) {
    return {first + row, 0, split};
  }

  // The position, within its phase, of a row of the tile that starts at `first`.
  __device__ static Pixel place(const Gather& gather, int first, int row) {
    return gather.traversal.count_to(first + row);
  }
};

// A region of one image, kRegionWidth wide, loaded with a halo below it. One load serves several
// taps of a kernel column: the next tap's operand is the same rows, one line further down.
template <Scheme kScheme, Variant kVariant>
struct HaloRows {
  static constexpr Layout kLayout{kScheme, kVariant};
  static constexpr bool kHasPhases = false;

  __device__ static void load(ptx::LoadDestination to, const Input& input, int channel,
                              const Pixel& cursor, const int (&offset)[kMaxRank]) {
    const Pixel corner = cursor.moved_by(offset);
    ptx::load_region(to, input.map, channel, kLayout.by_columns() ? corner.transposed() : corner);
  }

  // A cluster's last region may lie past the last image: it must not land in the next split.
  __device__ static MapCoordinates map_coordinates(const Gather& gather, int first, int row,
                                                   int split) {
    const Pixel at = place(gather, first, row);
    const int plane = (split * gather.images + at.image) * gather.axes[0].result_size;
    const MapCoordinates line{
        at.image < gather.images ? at.position[2] : gather.axes[2].result_size, at.position[1],
        plane + at.position[0]};
    return kLayout.by_columns() ? MapCoordinates{line.y, line.x, line.z} : line;
  }

  __device__ static Pixel place(const Gather& gather, int region, int row) {
    Pixel at = gather.traversal.count_to(region);
    if constexpr (kLayout.by_columns()) {  // A fragment is a square of the region, turned over.
      row = row / kFragmentRows * kFragmentRows + row % kRegionWidth * kRegionWidth +
            row % kFragmentRows / kRegionWidth;
    }
    at.position[1] = at.position[1] * kLayout.region_height() + row / kRegionWidth;
    at.position[2] = at.position[2] * kRegionWidth + row % kRegionWidth;
    return at;
  }
};

}  // namespace jaxconv::cuda::hopper
