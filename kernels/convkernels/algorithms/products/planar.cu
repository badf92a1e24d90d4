// A matrix product on channels-first tensors, with the pixels of all samples as one axis.
//
// cuBLAS needs rows aligned to 16 bytes to use Hopper's tensor cores at full rate, and cannot sum
// over a batch. Here an operand is a set of lines (channels), each of which runs through every
// sample, and is copied in vectors as narrow as 4 bytes.
//
// A persistent block walks over tiles of ROWS x COLUMNS. Its last warpgroup only copies, up to
// STAGES steps ahead and across the ends of tiles. The others multiply, as one team or as two that
// take tiles in turn, so that one stores while the other multiplies. Long sums are bound by L2
// bandwidth, and short ones by the stores.

#include "../../steps/packed.cuh"
#include "epilogue.cuh"
#include "handover.cuh"
#include "panels.cuh"

constexpr int LOADERS = 128, TEAM = WARPGROUPS / TEAMS, ROW_TILES = ROWS / 64 / TEAM;
constexpr int STAGE_BYTES = (ROWS + COLUMNS) * LINE_BYTES, OUTLET_BYTES = 16 * LINE_BYTES;
constexpr int TILES = TILES_DOWN * TILES_ACROSS * PIECES;

// `LENGTH` is a sample's share of the run. A result has only the first `STORED` of it in memory.
template <class Fields> struct Operand {
  static constexpr int LINES = Fields{}[0], LENGTH = Fields{}[1], STORED = Fields{}[2];
  static constexpr int RUN = Fields{}[3] * LENGTH, WIDTH = Fields{}[4];
  static constexpr int64 PITCH = Fields{}[5], SAMPLE_STRIDE = Fields{}[6];
  static constexpr bool ALTERNATES = Fields{}[7];

  static INLINE int64 offset(int line, uint32 along) {
    if constexpr (RUN == LENGTH) return line * PITCH + along;
    else return line * PITCH + along / LENGTH * SAMPLE_STRIDE + along % LENGTH;
  }
};

using A = Operand<decltype(A_FIELDS)>;
using B = Operand<decltype(B_FIELDS)>;
using C = Operand<decltype(C_FIELDS)>;

struct Tile {
  int row, column, piece;

  // Neighbouring blocks share their columns, which are the large operand.
  INLINE Tile(uint32 index)
      : row(index / CLUSTER % TILES_DOWN * ROWS),
        column(index / CLUSTER / TILES_DOWN % TILES_ACROSS * COLUMNS),
        piece(index / CLUSTER / TILES_DOWN / TILES_ACROSS + index % CLUSTER) {}
};

struct Shared {
  char stages[STAGES][STAGE_BYTES], outlets[4 * WARPGROUPS][OUTLET_BYTES];
  Gate filled[STAGES], emptied[STAGES], turn[TEAMS];
};

// One step's part of a factor: EXTENT rows or columns from `first`, and LINE terms from `depth`.
// It takes every APART-th line from the START-th, in copies of WIDTH elements.
template <class Factor, bool ALONG_SUM, int EXTENT, int WIDTH, int START, int APART>
INLINE void fetch_lines(char* panels, const Element* __restrict__ factor, int first, int depth) {
  constexpr int LINES = ALONG_SUM ? EXTENT : LINE, PANELS = ALONG_SUM ? 1 : EXTENT / LINE;
  constexpr int LANES = LINE / WIDTH;
  const int line = threadIdx.x % LOADERS / LANES * APART + START, along = threadIdx.x % LANES * WIDTH;
  // Or the compiler keeps each line's place in a register of its own.
  const int places[] = {opaque(swizzled(line, 2 * along)), opaque(swizzled(line + 4, 2 * along))};
  const int first_line = (ALONG_SUM ? first : depth) + line;
  const int lines_left = Factor::LINES % LINES == 0 ? LINES : Factor::LINES - first_line;
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    const uint32 position = (ALONG_SUM ? depth : first) + panel * LINE + along;
    const int left = position < Factor::RUN ? Factor::STORED - position % Factor::LENGTH : 0;
    const Element* source = factor + Factor::offset(first_line, position);
    asm("" : "+l"(source));  // Or the compiler works out each line's address afresh.
#pragma unroll
    for (int down = 0; down < LINES; down += LOADERS / LANES * APART) {
      char* const target = panels + places[down % 8 / 4] + (panel * LINE + down / 8 * 8) * LINE_BYTES;
      if constexpr (WIDTH > Factor::WIDTH)
        copy_part_async(target, source + down * Factor::PITCH, down < lines_left ? 2 * min(left, WIDTH) : 0);
      else
        copy_async<2 * WIDTH>(target, source + down * Factor::PITCH, left > 0 && down < lines_left);
    }
  }
}

// Copies of under 16 bytes are much slower, so where every other line is aligned, those go whole.
template <class Factor, bool ALONG_SUM, int EXTENT>
INLINE void fetch(char* panels, const Element* __restrict__ factor, int first, int depth) {
  if constexpr (Factor::ALTERNATES) {
    fetch_lines<Factor, ALONG_SUM, EXTENT, 8, 0, 2>(panels, factor, first, depth);
    fetch_lines<Factor, ALONG_SUM, EXTENT, 4, 1, 2>(panels, factor, first, depth);
  } else {
    fetch_lines<Factor, ALONG_SUM, EXTENT, Factor::WIDTH, 0, 1>(panels, factor, first, depth);
  }
}

INLINE void load(Shared& shared, const Element* __restrict__ a, const Element* __restrict__ b) {
  Cursor at(0);
  for (int index = blockIdx.x; index < TILES; index += gridDim.x) {
    const Tile tile(index);
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, at.advance()) {
      const int depth = (tile.piece * STEPS + step) * LINE;
      char* const panels = shared.stages[at.stage];
      shared.emptied[at.stage].await(at.round ^ 1);
      if (!(TRIAL & 8) || (index == blockIdx.x && step < STAGES)) fetch<A, A_ALONG_SUM, ROWS>(panels, a, tile.row, depth);
      fetch<B, B_ALONG_SUM, COLUMNS>(panels + ROWS * LINE_BYTES, b, tile.column, depth);
      shared.filled[at.stage].arrive_after_copies();
    }
  }
  commit_copies();
  await_copies<0>();
}

using Sums = float[ROW_TILES][COLUMNS / 8][4];

// A finished tile, in the registers of the threads that summed it. It leaves in PARTS, each of them
// a line's length of a warp's 16 rows.
struct Finished {
  static constexpr int SPAN = LINE_BYTES / sizeof(Result), PARTS = ROW_TILES * COLUMNS / SPAN;
  using Pair = typename Packed<Result, 2>::Access;
  Pair pairs[PARTS][SPAN / 4];
  int row, column;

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
      for (int i = 0; i < SPAN / 4; ++i)
        *reinterpret_cast<Pair*>(lines + swizzled(lane / 4 + i % 2 * 8, i / 2 * 32 + lane % 4 * 8)) =
            pairs[part][i];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16 * LANES; i += 32) {
      const int line = lane / LANES + i / LANES, along = (lane + i) % LANES * C::WIDTH;
      const uint32 position = left + along;
      using Access = typename Packed<Result, C::WIDTH>::Access;
      const Access values = *reinterpret_cast<Access*>(lines + swizzled(line, along * sizeof(Result)));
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
  static_assert(CLUSTER == 1 || sizeof(Shares) <= sizeof(Shared::stages) + sizeof(Shared::outlets));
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

// This thread's half of a line, among the 64 of a warpgroup.
INLINE float sum_of_half_line(const char* lines) {
  float sum = 0;
#pragma unroll
  for (int byte = 0; byte < LINE_BYTES / 2; byte += 16) {
    Packed<Element, 8> terms;
    const int place = swizzled(threadIdx.x % 128 / 2, threadIdx.x % 2 * LINE_BYTES / 2 + byte);
    terms.load(reinterpret_cast<const Element*>(lines + place));
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += widen(terms[i]);
  }
  return sum;
}

// With ROW_SUMS, each piece also writes the sums of a's rows: its share of the bias gradient.
INLINE void multiply(Shared& shared, int warpgroup, Result* __restrict__ c,
                     float* __restrict__ row_sums, const Epilogue& epilogue) {
  const int team = warpgroup / TEAM, first_row = warpgroup % TEAM * ROW_TILES * 64;
  const bool speaks = threadIdx.x % 32 == 0;
  const int own_row = first_row + threadIdx.x % 128 / 32 * 16;
  char* const outlet = shared.outlets[threadIdx.x / 32];
  Finished finished;
  const auto store_all = [&](int piece) {
#pragma unroll
    for (int part = 0; part < Finished::PARTS; ++part)
      finished.store(part, outlet, c + piece * (C::LINES * C::PITCH));
  };
  for (int nth = team; blockIdx.x + nth * gridDim.x < TILES; nth += TEAMS) {
    const Tile tile(blockIdx.x + nth * gridDim.x);
    Sums sums = {};
    float totals[ROW_TILES] = {};
    pin(sums);
    Cursor at(nth % (2 * STAGES) * STEPS);
    // A gate tells only odd rounds from even, so no team may wait a whole tile ahead.
    if (TEAMS > 1 && nth > 0) shared.turn[team].await((nth - 1) / TEAMS % 2);
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, at.advance()) {
      const char* const panels = shared.stages[at.stage];
      const uint32 start = matrix_start(shared_address(panels));
      shared.filled[at.stage].await(at.round);
      publish_to_mma();
      open_mmas();
#pragma unroll
      for (int i = 0; i < LINE / 16 * ROW_TILES; ++i) {
        const int row = first_row + i % ROW_TILES * 64, depth = i / ROW_TILES * 16;
        start_panel_mma<Element, A_ALONG_SUM, B_ALONG_SUM>(
            sums[i % ROW_TILES], panel_descriptor<A_ALONG_SUM>(start + row * LINE_BYTES / 16, depth),
            panel_descriptor<B_ALONG_SUM>(start + ROWS * LINE_BYTES / 16, depth));
      }
      close_mmas();
      if (ROW_SUMS && tile.column == 0) {
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r)
          totals[r] += sum_of_half_line(panels + (first_row + 64 * r) * LINE_BYTES);
        __syncwarp();
      }
      await_mmas<1>();
      if (speaks && step > 0) shared.emptied[at.previous()].arrive();
#pragma unroll
      for (int part = 0; part < Finished::PARTS; ++part)
        if (DEFERS && nth > 0 && step == part * STEPS / Finished::PARTS)
          finished.store(part, outlet, c);
    }
    if (TEAMS > 1 && speaks) shared.turn[(team + 1) % TEAMS].arrive();
    await_mmas<0>();
    pin(sums);
    if (speaks) shared.emptied[at.previous()].arrive();

    if constexpr (CLUSTER > 1) share(sums, own_row, *shared_memory<Shares>());
    else finished.take(sums, tile.row + own_row, tile.column, epilogue);
    if (CLUSTER == 1 && !DEFERS) store_all(tile.piece);
#pragma unroll
    for (int r = 0; ROW_SUMS && tile.column == 0 && r < ROW_TILES; ++r) {
      const float total = totals[r] + __shfl_xor_sync(~0u, totals[r], 1);
      const int line = tile.row + first_row + 64 * r + threadIdx.x % 128 / 2;
      if (threadIdx.x % 2 == 0 && line < C::LINES) row_sums[tile.piece * C::LINES + line] = total;
    }
  }
  if (DEFERS) store_all(0);
}

extern "C" __global__ void CLUSTERED __launch_bounds__(128 * WARPGROUPS + LOADERS, 1)
    planar(const Element* __restrict__ a, const Element* __restrict__ b, Result* __restrict__ c,
           float* __restrict__ row_sums, EPILOGUE_PARAMETERS) {
  Shared& shared = *shared_memory<Shared>();
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].expect(LOADERS);
    shared.emptied[threadIdx.x].expect(4 * TEAM);
  }
  if (threadIdx.x < TEAMS) shared.turn[threadIdx.x].expect(4 * TEAM);
  __syncthreads();
  // Through a shuffle, so that the compiler knows it to be the same across a warp.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  // Equal shares would leave too few registers beside the sums.
  constexpr bool CRAMPED = DEFERS || (WARPGROUPS == 3 && COLUMNS == 192);
  if (warpgroup == WARPGROUPS) {
    if constexpr (CRAMPED) give_up_registers<WARPGROUPS == 3 ? 56 : 72>();
    load(shared, a, b);
    if constexpr (CLUSTER > 1) sync_cluster();
  } else {
    if constexpr (CRAMPED) take_registers<WARPGROUPS == 3 ? 152 : 216>();
    multiply(shared, warpgroup, c, row_sums, {bias, residual, scales});
    if constexpr (CLUSTER > 1) sync_cluster(), add_shares(*shared_memory<Shares>(), c);
  }
  // No block may leave while another reads its shares.
  if constexpr (CLUSTER > 1) sync_cluster();
}
