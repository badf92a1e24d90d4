// Depthwise filter gradient on the tensor cores: for each row of taps, sums += x (two octets by 16
// tiles) times y (16 tiles by an octet). A tap's gradient is then the sum along one diagonal. See
// banded_tile.cuh.

#include "banded_tile.cuh"

struct Sums {
  float taps[Height::UNROLL][STRIPS][WORDS][4];
  // With ones in place of x, each row has the sums of y's octet.
  float y[WORDS][4];
};

#include "gradient.cuh"

INLINE void add_tiles(Sums& sums, const Task& task) {
  constexpr uint32 ONES = same_type<T, float16> ? 0x3c003c00 : 0x3f803f80;
  for_each_tiles(task.seat, task.corner, [&](const Tiles& tiles) {
    const auto rows = [&](int half) {
      const Patch patch(tiles.origins[half], task.chunk);
      return Rows(task.under(tiles.origins[half], patch), patch, tiles.exist[half]);
    };
    const auto read_y = [&](int i, int column, int half) {
      const Point& origin = tiles.origins[half];
      const bool exists = tiles.exist[half] && Height::holds(origin.at[HEIGHT], i);
      return read_octet<TILED_GRAIN, Tiled>(
          task.tile(origin) + i * Height::SPACING * Tiled::step(HEIGHT) +
              (own_column() + column) * Tiled::step(WIDTH),
          exists && holds_column(origin, column), exists && holds_column(origin, column + 1));
    };
    uint32 y[Height::TILE][OCTETS][WORDS][2];
    const auto begin = [&](int row) {
#pragma unroll
      for (int i = 0; i < Height::TILE; ++i) {
        if (row != Height::meets(i, 0)) continue;
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
          const Words low = read_y(i, octet * OCTET_COLUMNS, 0),
                      high = read_y(i, octet * OCTET_COLUMNS, 1);
#pragma unroll
          for (int word = 0; word < WORDS; ++word) {
            y[i][octet][word][0] = transpose_matrix(low.at[word]);
            y[i][octet][word][1] = transpose_matrix(high.at[word]);
            if constexpr (SUMS_Y)
              mma<T>(sums.y[word], {ONES, ONES, ONES, ONES}, y[i][octet][word]);
          }
        }
      }
    };
    sweep<true>(rows(0), rows(1), begin,
                [&](int i, int octet, int tap_row, int strip, int word, const uint32(&x)[4]) {
                  mma<T>(sums.taps[tap_row][strip][word], x, y[i][octet][word]);
                });
  });
}

// All sums go in one round. Diagonals are gathered through the warp's own patch of shared memory.
INLINE void hand_in(const Sums& sums, int, float* to) {
  static_assert(ROUND == SUMS);
  constexpr int PITCH = 16 * STRIPS + 4;
  const int thread = threadIdx.x % 32;
  float* const patch =
      shared_memory<float>() + SUMS * SEAT_PITCH + threadIdx.x / 32 * WORDS * 8 * PITCH;
#pragma unroll
  for (int tap_row = 0; tap_row < Height::UNROLL; ++tap_row) {
    __syncwarp();
#pragma unroll
    for (int k = 0; k < WORDS * STRIPS * 4; ++k) {
      const int word = k / (4 * STRIPS), i = k % (4 * STRIPS);
      patch[(8 * word + thread % 4 * 2 + i % 2) * PITCH + i / 2 * 8 + quad()] =
          sums.taps[tap_row][i / 4][word][i % 4];
    }
    __syncwarp();
    for (uint32 index = thread; index < Width::UNROLL * VECTOR; index += 32) {
      const int word = index % VECTOR / OCTET_CHANNELS, channel = index % OCTET_CHANNELS;
      const int column = SKIP + index / VECTOR * Width::DILATION;
      const float* const diagonal =
          patch + (8 * word + channel) * PITCH + column * OCTET_CHANNELS + channel;
      float total = 0;
#pragma unroll
      for (int j = 0; j < 8; j += OCTET_CHANNELS) total += diagonal[j * (PITCH + Width::UP)];
      to[(tap_row * Width::UNROLL * VECTOR + index) * SEAT_PITCH] = total;
    }
  }
  if constexpr (SUMS_Y) {
#pragma unroll
    for (int v = 0; v < VECTOR; ++v) {
      float total = PAIRED ? sums.y[v / 2][v % 2] : sums.y[v][0] + sums.y[v][1];
      total += __shfl_xor_sync(~0u, total, 1);
      total += __shfl_xor_sync(~0u, total, 2);
      if (thread == 0) to[(CHUNK_TAPS * VECTOR + v) * SEAT_PITCH] = total;
    }
  }
}
