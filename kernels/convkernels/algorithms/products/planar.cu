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
      : row(index % TILES_DOWN * ROWS),
        column(index / TILES_DOWN % TILES_ACROSS * COLUMNS),
        piece(index / TILES_DOWN / TILES_ACROSS) {}
};

struct Shared {
  char stages[STAGES][STAGE_BYTES], outlets[4 * WARPGROUPS][OUTLET_BYTES];
  Gate filled[STAGES], emptied[STAGES], turn[TEAMS];
};

// A stage, and the parity of the times that the stages have gone round.
struct Cursor {
  int stage, round;

  INLINE Cursor(uint32 steps) : stage(steps % STAGES), round(steps / STAGES % 2) {}
  INLINE int previous() const { return stage ? stage - 1 : STAGES - 1; }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, round ^= 1;
  }
};

// One step's part of a factor: EXTENT rows or columns from `first`, and LINE terms from `depth`.
template <class Factor, bool ALONG_SUM, int EXTENT>
INLINE void fetch(char* panels, const Element* __restrict__ factor, int first, int depth) {
  constexpr int LINES = ALONG_SUM ? EXTENT : LINE, PANELS = ALONG_SUM ? 1 : EXTENT / LINE;
  constexpr int LANES = LINE / Factor::WIDTH;
  const int line = threadIdx.x % LOADERS / LANES, along = threadIdx.x % LANES * Factor::WIDTH;
  const int first_line = (ALONG_SUM ? first : depth) + line;
  const int lines_left = Factor::LINES % LINES == 0 ? LINES : Factor::LINES - first_line;
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    const int position = (ALONG_SUM ? depth : first) + panel * LINE + along;
    const Element* source = factor + Factor::offset(first_line, position);
    asm("" : "+l"(source));  // Or the compiler works out each line's address afresh.
#pragma unroll
    for (int down = 0; down < LINES; down += LOADERS / LANES)
      copy_async<2 * Factor::WIDTH>(
          panels + (panel * LINE + down / 8 * 8) * LINE_BYTES + swizzled(line + down % 8, 2 * along),
          source + down * Factor::PITCH, position < Factor::RUN && down < lines_left);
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
      fetch<A, A_ALONG_SUM, ROWS>(panels, a, tile.row, depth);
      fetch<B, B_ALONG_SUM, COLUMNS>(panels + ROWS * LINE_BYTES, b, tile.column, depth);
      shared.filled[at.stage].arrive_after_copies();
    }
  }
  commit_copies();
  await_copies<0>();
}

// A warp's 16 rows leave through shared memory, a line at a time, so that stores fill sectors.
INLINE void store(const float (&sums)[COLUMNS / 8][4], char* lines, Result* __restrict__ c, int row,
                  int column, const Epilogue& epilogue) {
  constexpr int SPAN = LINE_BYTES / sizeof(Result), LANES = SPAN / C::WIDTH;
  const int lane = threadIdx.x % 32;
  if (row >= C::LINES) return;
#pragma unroll
  for (int first = 0; first < COLUMNS; first += SPAN) {
#pragma unroll
    for (int i = 0; i < SPAN / 4; ++i) {
      const int line = lane / 4 + i % 2 * 8, channel = min(row + line, C::LINES - 1);
      const float* pair = &sums[first / 8 + i / 2][i % 2 * 2];
      const float values[] = {epilogue(pair[0], channel, 0), epilogue(pair[1], channel, 0)};
      char* const place = lines + swizzled(line, (i / 2 * 8 + lane % 4 * 2) * sizeof(Result));
      store_vector(reinterpret_cast<Result*>(place), narrow_all<Result>(values));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16 * LANES; i += 32) {
      const int line = lane / LANES + i / LANES, along = (lane + i) % LANES * C::WIDTH;
      const uint32 position = column + first + along;
      using Access = typename Packed<Result, C::WIDTH>::Access;
      const Access values = *reinterpret_cast<Access*>(lines + swizzled(line, along * sizeof(Result)));
      if ((C::LINES % 16 == 0 || row + line < C::LINES) && position < C::RUN &&
          position % C::LENGTH < C::STORED)
        *reinterpret_cast<Access*>(c + C::offset(row + line, position)) = values;
    }
    __syncwarp();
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
  for (int nth = team; blockIdx.x + nth * gridDim.x < TILES; nth += TEAMS) {
    const Tile tile(blockIdx.x + nth * gridDim.x);
    float sums[ROW_TILES][COLUMNS / 8][4] = {}, totals[ROW_TILES] = {};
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
    }
    if (TEAMS > 1 && speaks) shared.turn[(team + 1) % TEAMS].arrive();
    await_mmas<0>();
    pin(sums);
    if (speaks) shared.emptied[at.previous()].arrive();

#pragma unroll
    for (int r = 0; r < ROW_TILES; ++r) {
      const int row = tile.row + first_row + 64 * r;
      store(sums[r], shared.outlets[threadIdx.x / 32], c + tile.piece * (C::LINES * C::PITCH),
            row + threadIdx.x % 128 / 32 * 16, tile.column, epilogue);
      if (ROW_SUMS && tile.column == 0) {
        const float total = totals[r] + __shfl_xor_sync(~0u, totals[r], 1);
        const int line = row + threadIdx.x % 128 / 2;
        if (threadIdx.x % 2 == 0 && line < C::LINES) row_sums[tile.piece * C::LINES + line] = total;
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS + LOADERS, 1)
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
  // Equal shares would leave too few registers beside 96 sums.
  constexpr bool CRAMPED = WARPGROUPS == 3 && COLUMNS == 192;
  if (warpgroup == WARPGROUPS) {
    if constexpr (CRAMPED) give_up_registers<56>();
    load(shared, a, b);
  } else {
    if constexpr (CRAMPED) take_registers<152>();
    multiply(shared, warpgroup, c, row_sums, {bias, residual, scales});
  }
}
