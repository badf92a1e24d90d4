// Depthwise forward and data gradient, with a tile of sums in each thread.
//
// A window of 3x3 is bound by memory: boxes arrive ahead of their use, in 16-byte pieces. From 5x5
// on the bound is the issue of FMAs, and large tiles keep other instructions to about one in six.

#include "register_tile.cuh"
#include "apply.cuh"

// The block's filters, as floats. A lane reads a row of a chunk in 16-byte pieces.
constexpr int FILTER_ROW = ceil_div(Width::UNROLL * VECTOR, 4) * 4;
constexpr int VISITS = Depth::VISITS * Height::VISITS * Width::VISITS;

using Sums = float[Height::TILE][Width::TILE * VECTOR];
using FilterRow = Vector<float, FILTER_ROW>;

// A row of a chunk of a lane's filters, with zeros past the window.
INLINE FilterRow read_filter_row(const T* w, int channel, uint32 step, int tap_row, bool valid) {
  const Chunk chunk = Chunk::of(step % CHUNKS);
  const int row = chunk.row * Height::UNROLL + tap_row, column = chunk.column * Width::UNROLL;
  const T* const from =
      w + filter_offset(uint32(channel) * FAN_IN + step / CHUNKS, chunk.depth, row, column);
  FilterRow taps{};
#pragma unroll
  for (int k = 0; k < Width::UNROLL * VECTOR; ++k)
    if (valid && row < Height::WINDOW && column + k / VECTOR < Width::WINDOW)
      taps.at[k] =
          widen(from[k % VECTOR * W_STRIDE[0] + k / VECTOR * (REVERSED ? -1 : 1) * W_STRIDE[4]]);
  return taps;
}

// Each thread takes rows of chunks. It reads several before it writes any, to wait only once.
INLINE void stage_filters(const T* w, uint32* filters, int first_channel) {
  constexpr uint32 ROWS = FAN_IN * CHUNKS * Height::UNROLL;
  constexpr int ROUNDS = ceil_div(LANES * ROWS, THREADS), MOST = ceil_div(32, FILTER_ROW);
  constexpr int AT_ONCE = ROUNDS < MOST ? ROUNDS : MOST;
  const uint32 count = min(LANES, (CHANNELS - first_channel) / VECTOR) * ROWS;
#pragma unroll 1
  for (uint32 start = threadIdx.x; start < count; start += AT_ONCE * THREADS) {
    FilterRow taps[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const uint32 index = start + i * THREADS;
      taps[i] = read_filter_row(w, first_channel + index / ROWS * VECTOR,
                                index % ROWS / Height::UNROLL, index % Height::UNROLL,
                                index < count);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const uint32 index = start + i * THREADS;
      uint32* const to = filters + index / ROWS * FILTER_PITCH + index % ROWS * FILTER_ROW;
      if (index < count) *reinterpret_cast<FilterRow*>(to) = taps[i];
    }
  }
}

INLINE void add_chunk(Sums& sums, const Task& task, const T* source, const Patch& patch,
                      const Chunk& chunk, uint32 step) {
  constexpr int LAST_TAPS = Width::WINDOW - (Width::CHUNKS - 1) * Width::UNROLL;
  constexpr int LAST_ROWS = Height::WINDOW - (Height::CHUNKS - 1) * Height::UNROLL;
  const FilterRow* const staged =
      reinterpret_cast<const FilterRow*>(task.filters) + step * Height::UNROLL;
  FilterRow taps[Height::UNROLL];
  // A row of taps is read as late as can be, so that only a tile's height of them hold registers.
  const auto begin = [&](int row) {
#pragma unroll
    for (int tap_row = 0; tap_row < Height::UNROLL; ++tap_row) {
      if (row != (tap_row * Height::TAP_STEP + Height::PHASE) / Height::DOWN) continue;
      if constexpr (FILTER_PITCH) taps[tap_row] = staged[tap_row];
      else taps[tap_row] = read_filter_row(task.w, task.seat.channel, step, tap_row, true);
    }
  };
  sweep(source, patch, begin, [&](int i, int j, int tap_row, int tap, const float* values) {
    if (tap_row >= LAST_ROWS && chunk.row == Height::CHUNKS - 1) return;
    if (tap >= LAST_TAPS && chunk.column == Width::CHUNKS - 1) return;
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) {
      float& sum = sums[i][j * VECTOR + v];
      sum = fmaf(values[v], taps[tap_row].at[tap * VECTOR + v], sum);
    }
  });
}

INLINE void apply_filters(const Task& task) {
  for_each_tile(task.seat, task.corner, [&](const Point& origin) {
    Sums sums = {};
#pragma unroll 1
    for (uint32 visit = 0; visit < FAN_IN * VISITS; ++visit) {
      const uint32 rows = (FAN_IN > 1 ? visit % VISITS : visit) / Width::VISITS;
      const Chunk chunk{
          Depth::CHUNKS > 1 ? Depth::visited(origin.at[DEPTH], rows / Height::VISITS) : 0,
          Height::visited(origin.at[HEIGHT], rows % Height::VISITS),
          Width::visited(origin.at[WIDTH], visit % Width::VISITS)};
      const uint32 step = VISITS == CHUNKS ? visit : visit / VISITS * CHUNKS + chunk.index();
      const Patch patch(origin, chunk);
      if (patch.lands()) add_chunk(sums, task, task.under(origin, patch, step), patch, chunk, step);
    }
#pragma unroll
    for (int i = 0; i < Height::TILE; ++i) {
#pragma unroll
      for (int j = 0; j < Width::TILE; j += TILED_GRAIN)
        if (Height::holds(origin.at[HEIGHT], i) && Width::holds(origin.at[WIDTH], j))
          task.write<TILED_GRAIN * VECTOR>(origin, i, j, sums[i] + j * VECTOR);
    }
  });
}
