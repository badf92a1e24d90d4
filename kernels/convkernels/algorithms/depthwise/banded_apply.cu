// Depthwise forward and data gradient on the tensor cores: sums (16 tiles by an octet) += source
// (16 tiles by two octets) times the band. See banded_tile.cuh.

#include "banded_tile.cuh"
#include "apply.cuh"

// At source column k and result column j, the band has the window's column k - j * UP - SKIP. So a
// row of taps between zeros, in pairs as the source is, holds all that any thread needs of it, at
// k - j * UP + SLOPE.
constexpr int FILTER_ROW = (2 * STRIPS + Width::UP) * OCTET_COLUMNS;
constexpr int FILTER_CHUNK = Height::UNROLL * FILTER_ROW;

INLINE void stage_filters(const T* w, uint32* filters, int first_channel) {
  constexpr uint32 ROWS = FAN_IN * CHUNKS * Height::UNROLL, PIECES = FILTER_ROW / OCTET_COLUMNS;
  const uint32 count = min(LANES, (CHANNELS - first_channel) / VECTOR) * ROWS * PIECES;
#pragma unroll(CHANNELS_LAST ? 1 : 2)
  for (uint32 index = threadIdx.x; index < count; index += THREADS) {
    const uint32 row = index / PIECES, step = row % ROWS / Height::UNROLL;
    const uint32 pair = (first_channel + row / ROWS * VECTOR) * FAN_IN + step / CHUNKS;
    const Chunk chunk = Chunk::of(step % CHUNKS);
    const int tap_row = chunk.row * Height::UNROLL + row % Height::UNROLL;
    const int start = chunk.column * Width::UNROLL;
    const int first = int(index % PIECES) * OCTET_COLUMNS - SLOPE - SKIP;
    // The last chunks reach past the window, with zeros.
    const uint32 taps = tap_row < Height::WINDOW ? min(Width::UNROLL, Width::WINDOW - start) : 0;
    const T* const from = w + filter_offset(pair, chunk.depth, tap_row, start);
    const auto tap = [&](int i, int channel) -> uint32 {
      const int column = (first + i) / Width::DILATION;
      const bool exists = uint32(column) < taps && column * Width::DILATION == first + i;
      const auto offset = channel * W_STRIDE[0] + column * (REVERSED ? -1 : 1) * W_STRIDE[4];
      return exists ? from[offset].bits : 0;
    };
    Vector<uint32, OCTET_COLUMNS * WORDS> pairs;
#pragma unroll
    for (int k = 0; k < OCTET_COLUMNS * WORDS; ++k) {
      const int i = k / WORDS, channel = k % WORDS * 2;
      const uint32 next = PAIRED ? tap(i, channel + 1) : tap(i + 1, channel);
      pairs.at[k] = tap(i, channel) | next << 16;
    }
    reinterpret_cast<decltype(pairs)*>(filters)[index] = pairs;
  }
}

using Sums = float[Height::TILE][OCTETS][WORDS][4];

INLINE void add_chunk(Sums& sums, const Rows& low, const Rows& high, const Words* filter) {
  // Of two channels in an octet, each result meets only its own.
  const uint32 own_channel = !PAIRED ? ~0u : quad() % 2 ? 0xffff0000 : 0xffff;
  filter += own_column() - quad() / OCTET_CHANNELS * Width::UP + SLOPE;
  uint32 bands[Height::UNROLL][STRIPS][WORDS][2];
  const auto begin = [&](int row) {
#pragma unroll
    for (int tap_row = 0; tap_row < Height::UNROLL; ++tap_row) {
      if (row != Height::meets(0, tap_row)) continue;
#pragma unroll
      for (int i = 0; i < 2 * STRIPS; ++i) {
        const bool inside = i * OCTET_COLUMNS < BAND;
        const Words taps = inside ? filter[tap_row * FILTER_ROW + i * OCTET_COLUMNS] : Words{};
#pragma unroll
        for (int word = 0; word < WORDS; ++word) {
          uint32(&band)[2] = bands[tap_row][i / 2][word];
          band[i % 2] = inside ? taps.at[word] & own_channel : zero_beside(band[0]);
        }
      }
    }
  };
  sweep<false>(low, high, begin,
               [&](int i, int octet, int tap_row, int strip, int word, const uint32(&source)[4]) {
                 mma<T>(sums[i][octet][word], source, bands[tap_row][strip][word]);
               });
}

INLINE void write_tile(const Task& task, const Sums& sums, const Point& origin, int half) {
  Point first = origin;
  first.at[WIDTH] += own_column();
#pragma unroll
  for (int i = 0; i < Height::TILE * OCTETS; ++i) {
    const int row = i / OCTETS, octet = i % OCTETS;
    float values[2 * WORDS];
#pragma unroll
    for (int k = 0; k < 2 * WORDS; ++k) values[k] = sums[row][octet][k / 2][2 * half + k % 2];
#pragma unroll
    for (int k = 0; k < OWN_COLUMNS; k += TILED_GRAIN) {
      const int column = octet * OCTET_COLUMNS + k;
      if (Height::holds(origin.at[HEIGHT], row) && holds_column(origin, column))
        task.write<TILED_GRAIN * VECTOR>(first, row, column, values + k);
    }
  }
}

INLINE void apply_filters(const Task& task) {
  for_each_tiles(task.seat, task.corner, [&](const Tiles& tiles) {
    Sums sums = {};
#pragma unroll 1
    for (uint32 step = 0; step < FAN_IN * CHUNKS; ++step) {
      const auto rows = [&](int half) {
        const Patch patch(tiles.origins[half], Task::chunk(step));
        return Rows(task.under(tiles.origins[half], patch, step), patch, tiles.exist[half]);
      };
      add_chunk(sums, rows(0), rows(1),
                reinterpret_cast<const Words*>(task.filters) + step * FILTER_CHUNK);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (tiles.exist[half]) write_tile(task, sums, tiles.origins[half], half);
  });
}
