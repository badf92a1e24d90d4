// One warp's products of a patch and its weights, in unrolled steps.
//
// A step sums two units, which need not belong to one tap: entry i of PATCH_PLACES and of
// WEIGHT_PLACES says where unit i lies, or is -1 to fill an odd count.
//
// With SLIDE above 1 a warp's row tiles lie below one another, and a step takes that many taps down
// the window at once. What one tap reads for a row, the next reads for the row above, so the pixels
// pass through ldmatrix about a third as often.

#include "units.cuh"

using Sums = Sum<Element>[ROW_TILES][COLUMN_TILES][4];

constexpr int ROW_STEP = SLIDE > 1 ? Source::STEP_H : 1;
constexpr int FRAGMENTS = (ROW_TILES - 1) * ROW_STEP + SLIDE;
using Fragments = uint32[FRAGMENTS][4];

// The rows that one lane names to ldmatrix. A warpgroup names its weights by their `matrix_start`.
struct Operands {
  uint32 pixels[ROW_TILES], weights;
  int pixel_half, weight_half;
};

template <int STEP> INLINE void read_pixels(uint32 (&a)[4], const Operands& lane, int fragment) {
  constexpr int FIRST = PATCH_PLACES[2 * STEP], SECOND = PATCH_PLACES[2 * STEP + 1];
  const uint32 row = lane.pixels[SLIDE > 1 ? 0 : fragment];
  const int place = FIRST + (SLIDE > 1 ? fragment * Source::ROW_PITCH : 0);
  if constexpr (SECOND >= 0) {
    load_matrices<Source::LINES>(a, row + lane.pixel_half * 16 * (SECOND - FIRST) + 16 * place);
  } else {
    uint32 half[2];
    load_matrices<Source::LINES>(half, row + 16 * place);
    // Plain zeros would be set again between the products that share them, and stall those.
    a[0] = half[0], a[1] = half[1], a[2] = opaque(0), a[3] = opaque(0);
  }
  round_operand(a);
}

// Where a step's weights start, and how far on their second unit lies.
template <int STEP> constexpr int WEIGHTS_OF = WEIGHT_PLACES[2 * STEP];
template <int STEP> constexpr int APART =
    WEIGHT_PLACES[2 * STEP + 1] < 0 ? 0 : WEIGHT_PLACES[2 * STEP + 1] - WEIGHTS_OF<STEP>;

template <int STEP> INLINE void multiply(Sums& sums, const Operands& lane) {
  const uint32 row = lane.weights + lane.weight_half * 16 * APART<STEP> + 16 * WEIGHTS_OF<STEP>;
  uint32 b[SLIDE][COLUMN_TILES][2];
#pragma unroll
  for (int tap = 0; tap < SLIDE; ++tap) {
    read_columns<TURNED>(b[tap], row + 16 * tap * SLIDE_PITCH, 8 * COLUMN_PITCH);
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
      if (APART<STEP> == 0) b[tap][j][1] = 0;
      round_operand(b[tap][j]);
    }
  }
#pragma unroll
  for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
    uint32 a[4];
    read_pixels<STEP>(a, lane, fragment);
#pragma unroll
    for (int tap = 0; tap < SLIDE; ++tap) {
      const int i = (fragment - tap) / ROW_STEP;
      if (fragment < tap || i * ROW_STEP + tap != fragment || i >= ROW_TILES) continue;
#pragma unroll
      for (int j = 0; j < COLUMN_TILES; ++j) mma<Element>(sums[i][j], a, b[tap][j]);
    }
  }
}

// A warpgroup reads the pixels of a whole batch of steps, and then starts them all.
template <int STEP, int END> INLINE void read_batch(Fragments* a, const Operands& lane) {
#pragma unroll
  for (int i = 0; i < FRAGMENTS; ++i) read_pixels<STEP>(a[0][i], lane, i);
  if constexpr (STEP + 1 < END) read_batch<STEP + 1, END>(a + 1, lane);
}

template <int STEP, int END, class Tile>
INLINE void start_batch(Tile& sums, const Fragments* a, const Operands& lane) {
#pragma unroll
  for (int tap = 0; tap < SLIDE; ++tap) {
    const uint32 start = lane.weights + WEIGHTS_OF<STEP> + tap * SLIDE_PITCH;
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i)
      start_mma<Element, TURNED>(sums[i], a[0][i * ROW_STEP + tap],
                                 matrix_descriptor(start, APART<STEP>, 8));
  }
  if constexpr (STEP + 1 < END) start_batch<STEP + 1, END>(sums, a + 1, lane);
}

// Steps FIRST to END. After the LAST ones the sums are complete.
template <int FIRST, int END, bool LAST>
INLINE void multiply_all(Sums& sums, const Operands& lane) {
  if constexpr (END - FIRST > BATCH) {
    constexpr int MIDDLE = FIRST + ceil_div(END - FIRST, BATCH) / 2 * BATCH;
    multiply_all<FIRST, MIDDLE, false>(sums, lane);
    multiply_all<MIDDLE, END, LAST>(sums, lane);
  } else if constexpr (END > FIRST && WARPGROUPS) {
    Fragments a[BATCH];
    read_batch<FIRST, END>(a, lane);
    open_mmas();
    start_batch<FIRST, END>(sums, a, lane);
    close_mmas();
    await_mmas<LAST ? 0 : 1>();
  } else if constexpr (END > FIRST) {
    multiply<FIRST>(sums, lane);
  }
}
