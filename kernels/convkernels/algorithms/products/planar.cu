// A matrix product on channels-first tensors, with the pixels of all samples as one axis.
//
// cuBLAS needs rows aligned to 16 bytes to use Hopper's tensor cores at full rate, and cannot sum
// over a batch. Here an operand is a set of lines (channels), each of which runs through every
// sample, and is copied in vectors as narrow as 4 bytes.
//
// A persistent block walks over tiles of ROWS x COLUMNS. Its last warpgroup only copies, up to
// STAGES steps ahead and across the ends of tiles. The others multiply, as one team or as two that
// take tiles in turn, so that one stores while the other multiplies. A lone team that DEFERS
// spreads a tile's stores over the steps of the next. Long sums are bound by the copies of lines
// that are not aligned to cache lines, and short ones by the stores.

#include "early.cuh"
#include "planar_outlet.cuh"

// One step's part of a factor: EXTENT rows or columns from `first`, and LINE terms from `depth`.
template <class Factor, bool ALONG_SUM, int EXTENT>
INLINE void fetch(char* panels, const Element* factor, int first, int depth) {
  constexpr int LINES = ALONG_SUM ? EXTENT : LINE, PANELS = ALONG_SUM ? 1 : EXTENT / LINE;
  // Two panels' lines at once touch three cache lines, and not four, if they are not aligned.
  constexpr int TOGETHER = PANELS % 2 == 0 && Factor::WIDTH >= 4 ? 2 : 1;
  constexpr int LANES = TOGETHER * LINE / Factor::WIDTH;
  const int line = threadIdx.x % LOADERS / LANES, along = threadIdx.x % LANES * Factor::WIDTH;
  // Or the compiler keeps each line's place in a register of its own.
  const auto place = [&](int down) {
    return opaque(swizzled(along / LINE * LINE + line + down, along % LINE * 2));
  };
  const int places[] = {place(0), place(4)};
  const int first_line = (ALONG_SUM ? first : depth) + line;
  const int lines_left = Factor::LINES % LINES == 0 ? LINES : Factor::LINES - first_line;
#pragma unroll
  for (int panel = 0; panel < PANELS; panel += TOGETHER) {
    const int position = (ALONG_SUM ? depth : first) + panel * LINE + along;
    const Element* source = factor + Factor::offset(first_line, position);
    asm("" : "+l"(source));  // Or the compiler works out each line's address afresh.
#pragma unroll
    for (int down = 0; down < LINES; down += LOADERS / LANES)
      copy_async<2 * Factor::WIDTH>(
          panels + places[down % 8 / 4] + (panel * LINE + down / 8 * 8) * LINE_BYTES,
          source + down * Factor::PITCH, position < Factor::RUN && down < lines_left);
  }
}

// Starts a step's part of a factor on its way to L2. This is one of SHARERS blocks that want it.
template <class Factor, bool ALONG_SUM, int EXTENT, int SHARERS>
INLINE void prefetch(const Element* factor, int first, int depth, int sharer) {
  constexpr int PANELS = EXTENT / LINE, EACH = ceil_div(EXTENT, SHARERS);
  const int own = threadIdx.x % LOADERS, i = sharer * EACH + own;
  const int line = ALONG_SUM ? first + i : depth + i / PANELS;
  const int last = (ALONG_SUM ? depth : first + i % PANELS * LINE) + LINE - 1;
  if (own < EACH && i < EXTENT && line < Factor::LINES && last < Factor::RUN)
    asm volatile("prefetch.global.L2 [%0];" :: "l"(factor + Factor::offset(line, last)));
}

INLINE void load(Shared& shared, const Element* a, const Element* b) {
  constexpr int AHEAD = 4;  // Steps from a prefetch to its copy.
  Cursor at(0);
  for (int index = blockIdx.x; index < TILES; index += gridDim.x) {
    const Tile tile(index);
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, at.advance()) {
      const int depth = (tile.piece * STEPS + step) * LINE;
      char* const panels = shared.stages[at.stage];
      shared.emptied[at.stage].await(at.round ^ 1);
      fetch<B, B_ALONG_SUM, COLUMNS>(panels + ROWS * LINE_BYTES, b, tile.column, depth);
      fetch<A, A_ALONG_SUM, ROWS>(panels, a, tile.row, depth);
      shared.filled[at.stage].arrive_after_copies();
      if (const int later = index + (step + AHEAD) / STEPS * gridDim.x; later < TILES) {
        const Tile next(later);
        const int deeper = (next.piece * STEPS + (step + AHEAD) % STEPS) * LINE;
        prefetch<B, B_ALONG_SUM, COLUMNS, TILES_DOWN>(b, next.column, deeper, next.row / ROWS);
        if constexpr (B_ALONG_SUM)
          prefetch<A, true, ROWS, TILES_ACROSS>(a, next.row, deeper, next.column / COLUMNS);
      }
    }
  }
  outlive(shared.emptied, at);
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
  // Threads that read a stage themselves each answer for that.
  const bool releases = ROW_SUMS || speaks;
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
            sums[i % ROW_TILES],
            panel_descriptor<A_ALONG_SUM>(start + row * LINE_BYTES / 16, depth),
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
      if (releases && step > 0) shared.emptied[at.previous()].arrive();
#pragma unroll
      for (int part = 0; part < Finished::PARTS; ++part)
        if (DEFERS && step == part * STEPS / Finished::PARTS)
          finished.store(part, outlet, c);
    }
    if (TEAMS > 1 && speaks) shared.turn[(team + 1) % TEAMS].arrive();
    await_mmas<0>();
    pin(sums);
    if (releases) shared.emptied[at.previous()].arrive();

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
    planar(const Element* a, const Element* b, Result* __restrict__ c, float* __restrict__ row_sums,
           const Bias* bias, const Result* residual, const Scales scales) {
  await_earlier_kernels();
  Shared& shared = *shared_memory<Shared>();
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].expect(LOADERS);
    shared.emptied[threadIdx.x].expect(4 * TEAM * (ROW_SUMS ? 32 : 1));
  }
  if (threadIdx.x < TEAMS) shared.turn[threadIdx.x].expect(4 * TEAM);
  __syncthreads();
  const int warpgroup = own_warpgroup();
  // Equal shares would leave too few registers beside the sums.
  constexpr bool CRAMPED = DEFERS || (WARPGROUPS == 3 && COLUMNS == 192);
  if (warpgroup == WARPGROUPS) {
    if constexpr (CRAMPED) give_up_registers<DEFERS ? 72 : 56>();
    load(shared, a, b);
    if constexpr (CLUSTER > 1) sync_cluster();
  } else {
    if constexpr (CRAMPED) take_registers<DEFERS ? 216 : 152>();
    multiply(shared, warpgroup, c, row_sums, {bias, residual, scales});
    if constexpr (CLUSTER > 1) sync_cluster(), add_shares(*shared_memory<Shares>(), c);
  }
  // No block may leave while another reads its shares.
  if constexpr (CLUSTER > 1) sync_cluster();
}
