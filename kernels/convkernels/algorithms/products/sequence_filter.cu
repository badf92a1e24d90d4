// The filter gradient of a channels-first 1D layer. Bound by the tensor cores.
//
// A tile's rows are 128 of the filter's pairs of channel and tap, and its columns are channels of
// y. A step takes 64 pixels of one sample, and a line serves GROUP neighbouring taps. The steps are
// cut into PIECES, each of which leaves a result of its own.

#include "sequence.cuh"

constexpr int PIXELS = 16 * SLICES, TERMS = CHANNELS * TAPS;

struct Tile {
  int row, across, piece, first_step, steps;

  // Blocks that run together share their pixels.
  INLINE Tile(uint32 index)
      : row(index % TILES_DOWN * ROWS),
        across(index / TILES_DOWN % TILES_ACROSS),
        piece(index / TILES_DOWN / TILES_ACROSS),
        first_step(int64(piece) * STEPS / PIECES),
        steps(int64(piece + 1) * STEPS / PIECES - first_step) {}

  INLINE int pixel(uint32 step) const { return (first_step + step) % STEPS_A_SAMPLE * PIXELS; }

  INLINE Stretch stretch(const Bits* x, uint32 step, uint32 line) const {
    const uint32 term = (row / GROUP + line) * GROUP;
    return {x, int((first_step + step) / STEPS_A_SAMPLE), int(term / TAPS),
            pixel(step) * STRIDE + int(term % TAPS) * DILATION - PAD};
  }
};

INLINE void load(Pipeline& pipeline, const Bits* x, const Bits* features) {
  Cursor at(0);
  for (int index = blockIdx.x; index < TILES; index += gridDim.x) {
    const Tile tile(index);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      const int64 nth = int64(tile.across) * STEPS + tile.first_step + step;
      pipeline.load(at, features + nth * (PIXELS * COLUMNS),
                    [&](int line) { return tile.stretch(x, step, line); });
    }
  }
  outlive(pipeline.emptied, at);
}

INLINE void pick(const Tile& tile, const Bits* x, int step, const Stage& stage,
                 Fragments& fragments) {
  const int own_pixel = threadIdx.x % 4 * 2, pixel = tile.pixel(step);
  int positions[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32 term = tile.row % GROUP + own_row() + 8 * half;
    const Stretch stretch = tile.stretch(x, step, term / GROUP);
    const int offset = term % GROUP * DILATION + own_pixel * STRIDE;
    const Bits* const first = stage.lines[term / GROUP] + stretch.lead() + offset;
    positions[half] = stretch.start + offset;
#pragma unroll
    for (int i = 0; i < PIXELS / 8; ++i)
      fragments[i / 2][i % 2 * 2 + half] = pair(first[8 * i * STRIDE], first[(8 * i + 1) * STRIDE]);
  }
  // Windows from the INSIDE-th on reach past x's end, or lie past y's. There the other factor is
  // zero, which an Inf must not meet.
  if (pixel * STRIDE < PAD || pixel + PIXELS > INSIDE) {
#pragma unroll
    for (int i = 0; i < 8 * FRAGMENTS; ++i) {
      const int along = i / 4 * 8 + i % 2;
      if ((PADDED && uint32(positions[i / 2 % 2] + along * STRIDE) >= LENGTH) ||
          pixel + own_pixel + along >= FEATURE_LENGTH)
        fragments[i / 8][i / 2 % 4] &= i % 2 ? 0xffff : 0xffff0000;
    }
  }
}

INLINE void multiply(Pipeline& pipeline, const Bits* x, Result* __restrict__ result) {
  Cursor at(0);
  for (int index = blockIdx.x; index < TILES; index += gridDim.x) {
    const Tile tile(index);
    Sums sums = {};
    pipeline.multiply(at, tile.steps, sums, [&](int step, const Stage& stage, Fragments& into) {
      pick(tile, x, step, stage, into);
    });
    const int term = tile.row + own_row(), channel = tile.across * COLUMNS + threadIdx.x % 4 * 2;
    Result* const first = result + ((int64(tile.piece) * RESULT_CHANNELS + channel) * TERMS + term);
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) {
      constexpr int COUNT = COLUMNS / PARTS / 2;
      const int down = i / 2 % 2 * 8, across = i / 4 * 8 + i % 2;
      if ((TERMS % ROWS == 0 || term + down < TERMS) &&
          (RESULT_CHANNELS % COLUMNS == 0 || channel + across < RESULT_CHANNELS))
        first[int64(across) * TERMS + down] = narrow<Result>(sums[i / COUNT][i % COUNT / 4][i % 4]);
    }
  }
}

extern "C" __global__ void CLUSTERED __launch_bounds__(MULTIPLIERS + LOADERS, 1)
    sequence_filter(const Bits* x, const Bits* features,
                    Result* __restrict__ result) {
  await_earlier_kernels();
  Pipeline& pipeline = *shared_memory<Pipeline>();
  pipeline.prepare();
  if (own_warpgroup() < 2) {
    take_registers<208>();
    multiply(pipeline, x, result);
  } else {
    give_up_registers<88>();
    load(pipeline, x, features);
  }
}
