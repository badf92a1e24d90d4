// The forward and data-gradient contractions on tensor cores: pixels are the rows of a matrix
// product, result channels its columns, and (tap, channel) pairs are summed over.
//
// A persistent block keeps its groups and columns, and walks over tiles of pixels. A tile's patch
// is read once and serves every tap. Channels are summed in CHUNKS, whose weights either stay in
// shared memory or travel with the patch. A strided data gradient falls into phases, each a small
// convolution over only the taps that land on it; they share the patch and leave interleaved.
//
// Narrow layers are bound by device memory; wider ones by ldmatrix, at 4 cycles for each row tile
// and 2 for each column tile of a step.

#include "gate.cuh"
#include "pipeline.cuh"

using Source = Patch<decltype(SOURCE)>;
constexpr int BLOCK_GROUPS = Source::BLOCK_GROUPS, UNITS = Source::UNITS;
constexpr int PIXELS = Source::EXTENT_N * Source::TILE_D * Source::TILE_H * Source::TILE_W;
constexpr int BLOCK_COLUMNS = WARP_COLUMNS * COLUMN_TILES * 8;
constexpr int COLUMN_BLOCKS = ceil_div(RESULT_CHANNELS, BLOCK_COLUMNS);
// From one of a warp's row tiles to the next, in pixels.
constexpr int TILES_APART = SLIDE > 1 ? Source::TILE_W : 16;

// The first pixel of a strip: eight pixels in each of a warp's row tiles. A warp has two strips.
INLINE int strip_start(uint32 strip) {
  return strip / (TILES_APART / 8) * ROW_TILES * TILES_APART + strip % (TILES_APART / 8) * 8;
}

#include "outlet.cuh"
#include "weights.cuh"
#include "products.cuh"

// Without room of its own, the tile of results takes the place of its patch.
constexpr bool IN_PLACE = STAGED_AT < 0;
// Where a phase can leave as soon as it is summed, the next one reuses its registers.
constexpr bool LEAVE_EARLY = !IN_PLACE && CHUNKS == 1;
constexpr int ALL_PHASES = PHASE_STARTS.size - 1;

// With RELIEF it tells the workers that the last results have left. Otherwise they meet there.
INLINE Gate& gate() { return *reinterpret_cast<Gate*>(shared_memory<Unit>() + GATE_AT); }

// compute-sanitizer cannot follow a named barrier that the loaders stay out of.
INLINE void sync_workers(uint32 round) {
  if constexpr (WORKERS == 32) __syncwarp();
  else if constexpr (LOADERS == 0) __syncthreads();
  else gate().arrive(), gate().await(round % 2), __syncwarp();
}

template <int PHASE> INLINE void leave(const Outlet& outlet, const Sums& sums, uint32 tile) {
  if constexpr (RELIEF && PHASE == 0) gate().await((tile + 1) % 2), __syncwarp();
  stage<PHASE>(outlet, sums);
}

template <int PHASE = 0>
INLINE void sum_phases(Sums* sums, const Operands& lane, const Outlet& outlet, uint32 tile) {
  constexpr int FIRST = PHASE_STARTS[PHASE], END = PHASE_STARTS[PHASE + 1];
  if (CHUNKS == 1 || FIRST == END) clear(sums[PHASE]);
  // A long window's steps repeat at regular distances, and a loop over those compiles faster.
  Operands moved = lane;
#pragma unroll 1
  for (int repeat = 0; FIRST < END && repeat < REPEATS; ++repeat) {
    if constexpr (WARPGROUPS) pin(sums[PHASE]);
    multiply_all<FIRST, END, true>(sums[PHASE], moved);
    if constexpr (WARPGROUPS) pin(sums[PHASE]);
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i) moved.pixels[i] += 16 * PATCH_PERIOD;
    moved.weights += (WARPGROUPS ? 1 : 16) * WEIGHT_PERIOD;
  }
  if constexpr (LEAVE_EARLY) leave<PHASE>(outlet, sums[PHASE], tile);
  if constexpr (PHASE + 1 < ALL_PHASES) sum_phases<PHASE + 1>(sums, lane, outlet, tile);
}

template <int PHASE = 0> INLINE void stage_phases(const Outlet& outlet, Sums* sums, uint32 tile) {
  leave<PHASE>(outlet, sums[PHASE], tile);
  clear(sums[PHASE]);
  if constexpr (WARPGROUPS) pin(sums[PHASE]);
  if constexpr (PHASE + 1 < ALL_PHASES) stage_phases<PHASE + 1>(outlet, sums, tile);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
implicit_gemm(const Element* __restrict__ source, const Element* __restrict__ filter,
              Result* __restrict__ result, const int tiles, const int walkers,
              EPILOGUE_PARAMETERS) {
  constexpr int GROUP_BLOCKS = ceil_div(Source::GROUPS, BLOCK_GROUPS);
  const Epilogue epilogue{bias, residual, scales};
  Unit* const shared = shared_memory<Unit>();

  // Blocks that read the same pixels are neighbours, so they meet in L2.
  Digits block{blockIdx.x};
  const int first_channel = block.next<COLUMN_BLOCKS>() * BLOCK_COLUMNS;
  const int first_group = block.next<GROUP_BLOCKS>() * BLOCK_GROUPS, first_tile = block.rest;
  const int lane = threadIdx.x % 32;
  Digits warp{__shfl_sync(~0u, threadIdx.x / 32, 0)};
  const int strip = 2 * warp.next<WARP_ROWS>(), pixel = strip_start(strip);
  const int second = TILES_APART % 16 ? strip_start(strip + 1) - pixel : 8;
  const int column = warp.next<WARP_COLUMNS>() * COLUMN_TILES * 8;
  const int group = warp.next<BLOCK_GROUPS>();

  int windows[ROW_TILES];
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i) {
    const int own = pixel + TILES_APART * i + lane / 8 % 2 * second + lane % 8;
    windows[i] = Source::window(own < PIXELS ? own : lane % 8 % PIXELS) +
                 group * UNITS * Source::UNIT_PITCH;
  }
  const int weight_row = group * BLOCK_COLUMNS + column;

  const auto corner = [&](uint32 item) {
    return corner_of(first_tile + item / CHUNKS * walkers, first_group, item % CHUNKS * UNITS);
  };
  const auto keep_weights = [&] {
    load_weights<WORKERS>(shared + WEIGHTS_AT, filter, threadIdx.x,
                          {first_group, first_channel, 0});
  };
  // Copies go first, to be waited for with the first patch. Gathers wait, so they go after it.
  if (!STREAM && COPY_WEIGHTS && threadIdx.x < WORKERS) keep_weights();

  Source::Fetched fetched;
  Sums sums[ALL_PHASES];
  run_pipeline(
      shared, uint32(tiles - first_tile + walkers - 1) / walkers * CHUNKS,
      [&] {
        if (LOADERS && threadIdx.x == 0) gate().expect(RELIEF ? LOADERS : WORKERS);
        if constexpr (!STREAM && !COPY_WEIGHTS) keep_weights();
#pragma unroll
        for (int phase = 0; phase < ALL_PHASES; ++phase) clear(sums[phase]);
      },
      [&](uint32 item, Unit* stage) {
        Source::copy(stage, source, corner(item));
        if constexpr (STREAM)
          load_weights<MOVERS>(stage + WEIGHTS_AT, filter, mover(),
                               {first_group, first_channel, int(item % CHUNKS)});
      },
      [&](int item) { Source::fetch(fetched, source, corner(item)); },
      [&](int item, Unit* stage) { Source::deposit(stage, fetched, source, corner(item)); },
      [&](uint32 item, Unit* patch) {
        const Unit* base = STREAM ? patch : shared + item % CHUNKS * WEIGHT_UNITS;
        const uint32 weights = shared_address(base) + 16 * (WEIGHTS_AT + weight_row * COLUMN_PITCH);
        const uint32 own =
            WARPGROUPS ? matrix_start(weights) : weights + lane % 8 * 16 * COLUMN_PITCH;
        Operands operands{{}, own, lane / 16, lane / 8 % 2};
#pragma unroll
        for (int i = 0; i < ROW_TILES; ++i)
          operands.pixels[i] = shared_address(patch) + 16 * windows[i];
        auto* staged = reinterpret_cast<Staged*>(IN_PLACE ? patch : shared + STAGED_AT);
        const Outlet outlet{staged, opaque(pixel), second, weight_row, first_group + group,
                            first_channel + column, epilogue};
        const uint32 tile = item / CHUNKS;
        sum_phases(sums, operands, outlet, tile);
        if (item % CHUNKS != CHUNKS - 1) return;
        if constexpr (IN_PLACE) sync_workers(0);
        if constexpr (!LEAVE_EARLY) stage_phases(outlet, sums, tile);
        if constexpr (!RELIEF) {
          sync_workers(IN_PLACE ? 1 : tile);
          drain(result, staged, corner(item), first_channel, epilogue);
        }
      },
      [&](uint32 item) {
        if constexpr (RELIEF) {
          if (item % CHUNKS != CHUNKS - 1) return;
          const auto* staged = reinterpret_cast<Staged*>(shared + STAGED_AT);
          drain(result, staged, corner(item), first_channel, epilogue);
          gate().arrive();
        }
      });
}
