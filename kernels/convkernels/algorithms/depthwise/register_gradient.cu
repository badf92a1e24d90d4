// Depthwise filter gradient, with a tile of y and a chunk's sums in each thread. Its bounds are
// those of register_apply.cu.

#include "register_tile.cuh"

using Sums = float[(Height::UNROLL * Width::UNROLL + SUMS_Y) * VECTOR];

#include "gradient.cuh"

INLINE void add_tile(Sums& sums, const T* x, const T* y, const Point& origin, const Patch& patch) {
  float tile[Height::TILE][Width::TILE * VECTOR];
  // A row of the tile is read as late as can be, so that only a window's height of them hold
  // registers.
  const auto read_row = [&](int i) {
#pragma unroll
    for (int j = 0; j < Width::TILE; j += TILED_GRAIN)
      read<TILED_GRAIN * VECTOR>(
          y + i * Height::SPACING * Tiled::step(HEIGHT) + j * Width::SPACING * Tiled::step(WIDTH),
          Height::holds(origin.at[HEIGHT], i) && Width::holds(origin.at[WIDTH], j),
          tile[i] + j * VECTOR);
    if constexpr (SUMS_Y) {
#pragma unroll
      for (int k = 0; k < Width::TILE * VECTOR; ++k)
        sums[CHUNK_TAPS * VECTOR + k % VECTOR] += tile[i][k];
    }
  };
  const auto begin = [&](int row) {
#pragma unroll
    for (int i = 0; i < Height::TILE; ++i)
      if (row == Height::meets(i, 0)) read_row(i);
  };
  if (patch.lands()) {
    sweep(x, patch, begin, [&](int i, int j, int tap_row, int tap, const float* values) {
#pragma unroll
      for (int v = 0; v < VECTOR; ++v) {
        float& sum = sums[(tap_row * Width::UNROLL + tap) * VECTOR + v];
        sum = fmaf(values[v], tile[i][j * VECTOR + v], sum);
      }
    });
  } else if constexpr (SUMS_Y) {
#pragma unroll
    for (int i = 0; i < Height::TILE; ++i) read_row(i);
  }
}

INLINE void add_tiles(Sums& sums, const Task& task) {
  for_each_tile(task.seat, task.corner, [&](const Point& origin) {
    const Patch patch(origin, task.chunk);
    add_tile(sums, task.under(origin, patch), task.tile(origin), origin, patch);
  });
}

INLINE void hand_in(const Sums& sums, int first, float* to) {
#pragma unroll
  for (int i = 0; i < ROUND; ++i)
    if (first + i < SUMS) to[i * SEAT_PITCH] = sums[first + i];
}
