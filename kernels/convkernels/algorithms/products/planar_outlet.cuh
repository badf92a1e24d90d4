// How the sums of planar.cu get from registers to the result.

#include "../../steps/packed.cuh"
#include "epilogue.cuh"
#include "planar_operands.cuh"

using Sums = float[ROW_TILES][COLUMNS / 8][4];

// A finished tile, in the registers of the threads that summed it. It leaves in PARTS, each of them
// a line's length of a warp's 16 rows.
struct Finished {
  static constexpr int SPAN = LINE_BYTES / sizeof(Result), PARTS = ROW_TILES * COLUMNS / SPAN;
  using Pair = typename Packed<Result, 2>::Access;
  Pair pairs[PARTS][SPAN / 4] = {};
  // No rows before the first tile. Left undefined, these would be merged with the current tile's.
  int row = C::LINES, column = 0;

  INLINE void take(const Sums& sums, int first_row, int first_column, const Epilogue& epilogue) {
    row = first_row, column = first_column;
#pragma unroll
    for (int i = 0; i < ROW_TILES * COLUMNS / 4; ++i) {
      const int r = i / (COLUMNS / 4), j = i % (COLUMNS / 4);
      const int channel = min(row + 64 * r + threadIdx.x % 32 / 4 + j % 2 * 8, C::LINES - 1);
      const float* pair = &sums[r][j / 2][j % 2 * 2];
      const float values[] = {epilogue(pair[0], channel, 0), epilogue(pair[1], channel, 0)};
      const auto rounded = narrow_all<Result>(values);
      memcpy(&pairs[i / (SPAN / 4)][i % (SPAN / 4)], &rounded, sizeof rounded);
    }
  }

  // Through shared memory, so that stores fill sectors.
  INLINE void store(int part, char* lines, Result* __restrict__ c) const {
    constexpr int LANES = SPAN / C::WIDTH;
    const uint32 lane = opaque(threadIdx.x) & 31;
    const int top = row + part * SPAN / COLUMNS * 64;
    const int left = opaque(column) + part * SPAN % COLUMNS;
    if (top >= C::LINES) return;
    if constexpr (sizeof(Result) == 2) {
      const uint32 first = shared_address(lines) + swizzled(lane % 16, lane / 16 * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32 matrices[4];
        memcpy(matrices, &pairs[part][4 * i], sizeof matrices);
        store_matrices<false>(first ^ 32 * i, matrices);
      }
    } else {
#pragma unroll
      for (int i = 0; i < SPAN / 4; ++i) {
        const int place = swizzled(lane / 4 + i % 2 * 8, i / 2 * 32 + lane % 4 * 8);
        *reinterpret_cast<Pair*>(lines + place) = pairs[part][i];
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16 * LANES; i += 32) {
      const int line = lane / LANES + i / LANES, along = (lane + i) % LANES * C::WIDTH;
      const uint32 position = left + along;
      using Access = typename Packed<Result, C::WIDTH>::Access;
      const Access values =
          *reinterpret_cast<Access*>(lines + swizzled(line, along * sizeof(Result)));
      if ((C::LINES % 16 == 0 || top + line < C::LINES) && position < C::RUN &&
          position % C::LENGTH < C::STORED)
        *reinterpret_cast<Access*>(c + C::offset(top + line, position)) = values;
    }
    __syncwarp();
  }
};

// The blocks of a cluster hold the pieces of one tile. Each lays its sums out over its stages.
using Shares = float[ROWS][COLUMNS + 8];

INLINE void share(const Sums& sums, int first_row, Shares& shares) {
  static_assert(CLUSTER == 1 || sizeof(Shares) <= sizeof(Shared::stages));
  const int lane = threadIdx.x % 32;
  barrier<1, 128 * WARPGROUPS>();
#pragma unroll
  for (int i = 0; i < ROW_TILES * COLUMNS / 4; ++i) {
    const int r = i / (COLUMNS / 4), j = i % (COLUMNS / 4);
    const float* pair = &sums[r][j / 2][j % 2 * 2];
    store_vector(&shares[first_row + 64 * r + lane / 4 + j % 2 * 8][j / 2 * 8 + lane % 4 * 2],
                 Vector<float, 2>{pair[0], pair[1]});
  }
}

// Then each adds up some of the rows.
INLINE void add_shares(const Shares& shares, Result* __restrict__ c) {
  constexpr int THREADS = 128 * WARPGROUPS, COUNT = ROWS * COLUMNS / 4 / CLUSTER / THREADS;
  constexpr int WIDTH = C::WIDTH < 4 ? C::WIDTH : 4;
  const Tile tile(blockIdx.x);
  const auto place = [&](int i) { return 4 * ((tile.piece * COUNT + i) * THREADS + threadIdx.x); };
  float terms[COUNT][CLUSTER][4];
#pragma unroll
  for (int i = 0; i < COUNT * CLUSTER; ++i) {
    float* const four = terms[i / CLUSTER][i % CLUSTER];
    const uint32 at = place(i / CLUSTER);
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
                 : "r"(address_in_block(&shares[at / COLUMNS][at % COLUMNS], i % CLUSTER)));
  }
#pragma unroll
  for (int i = 0; i < 4 * COUNT; i += WIDTH) {
    float totals[WIDTH] = {};
#pragma unroll
    for (int j = 0; j < WIDTH * CLUSTER; ++j)
      totals[j % WIDTH] += terms[i / 4][j / WIDTH][i % 4 + j % WIDTH];
    const uint32 at = place(i / 4) + i % 4;
    const int row = tile.row + at / COLUMNS, column = tile.column + at % COLUMNS;
    if (row < C::LINES && column < C::RUN)
      store_vector(c + C::offset(row, column), narrow_all<Result>(totals));
  }
}
