// The forward pass and the data gradient of a channels-first 1D layer. Bound by the tensor cores.
//
// A tile's rows are 128 pixels of one sample, and its columns are channels of the result. In a
// strided data gradient a pixel stands for PHASES neighbouring positions, and each tap adds to one
// of them. A step takes blocks of 16 channels through a group of taps.
//
// Finished tiles are left in shared memory, from where a fourth warpgroup writes them out while the
// next is multiplied.

#include "epilogue.cuh"
#include "sequence.cuh"

constexpr int DRAINERS = 128, SECTOR = 16, BLOCKS = LINES / 16;
constexpr int STEPS = CHANNEL_STEPS * TAP_GROUPS;

struct Tile {
  int across, pixel, sample;

  // The blocks of a cluster share their weights, and neighbouring clusters their lines.
  INLINE Tile(uint32 index) : across(index / CLUSTER % TILES_ACROSS) {
    const uint32 strip = index / CLUSTER / TILES_ACROSS * CLUSTER + index % CLUSTER;
    pixel = strip % TILES_DOWN * ROWS, sample = strip / TILES_DOWN;
  }

  // The four lines that a warp reads at once are 8 channels apart. So they have the same lead, and
  // fall into different banks.
  INLINE Stretch stretch(const Bits* source, uint32 step, uint32 line) const {
    const int block = step / TAP_GROUPS * BLOCKS + line / 16;
    const int channel = block / 2 * 32 + line % 4 * 8 + block % 2 * 4 + line / 4 % 4;
    return {source, sample, channel, pixel * STRIDE + START + int(step % TAP_GROUPS) * GROUP_STEP};
  }
};

struct Shared {
  Bits outlet[PHASES][COLUMNS][ROWS];
  Pipeline pipeline;
  Gate written, drained;

  // Swizzled in chunks, so that neither neighbouring columns nor phases share banks.
  INLINE Bits* place(uint32 phase, uint32 column, uint32 pixel) {
    return &outlet[phase][column][pixel ^ (column ^ phase * 8 / PHASES) % 8 * CHUNK];
  }
};

INLINE void load(Shared& shared, const Bits* source, const Bits* weights) {
  Cursor at(0);
  for (int index = blockIdx.x; index < TILES; index += gridDim.x) {
    const Tile tile(index);
#pragma unroll 1
    for (uint32 step = 0; step < STEPS; ++step) {
      const int64 nth = tile.across * STEPS + step % TAP_GROUPS * CHANNEL_STEPS + step / TAP_GROUPS;
      shared.pipeline.load(at, weights + nth * (SLICES * 16 * COLUMNS),
                           [&](int line) { return tile.stretch(source, step, line); });
    }
  }
  outlive(shared.pipeline.emptied, at);
}

INLINE void pick(const Tile& tile, const Bits* source, int step, const Stage& stage,
                 Fragments& fragments) {
  const int first = own_row() * STRIDE;
#pragma unroll
  for (int i = 0; i < 4 * FRAGMENTS; ++i) {
    const int line = i / 4 / OFFSETS.size * 16 + i / 2 % 2 * 8;
    const int offset = OFFSETS[i / 4 % OFFSETS.size] + i % 2 * 8 * STRIDE;
    const auto element = [&](int line) {
      const int lead = tile.stretch(source, step, line).lead();
      return (stage.lines[line + threadIdx.x % 4] + first + lead)[offset];
    };
    fragments[i / 4][i % 4] = pair(element(line), element(line + 4));
  }
  const int start = tile.stretch(source, step, 0).start;
  if (PADDED && (start < 0 || start + STRETCH > LENGTH)) {
#pragma unroll
    for (int i = 0; i < 4 * FRAGMENTS; ++i)
      if (uint32(start + first + OFFSETS[i / 4 % OFFSETS.size] + i % 2 * 8 * STRIDE) >= LENGTH)
        fragments[i / 4][i % 4] = 0;
  }
}

INLINE void multiply(Shared& shared, const Bits* source, const Epilogue& epilogue) {
  const int lane = threadIdx.x % 32;
  Cursor at(0);
  for (int index = blockIdx.x, round = 0; index < TILES; index += gridDim.x, round ^= 1) {
    const Tile tile(index);
    Sums sums = {};
    shared.pipeline.multiply(at, STEPS, sums, [&](int step, const Stage& stage, Fragments& into) {
      pick(tile, source, step, stage, into);
    });
    shared.drained.await(round ^ 1);
#pragma unroll
    for (int i = 0; i < PHASES * COLUMNS; i += 16) {
      constexpr int WIDTH = COLUMNS / PARTS;
      uint32 matrices[4];
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const int channel = tile.across * COLUMNS + i % COLUMNS + m / 2 * 8 + lane % 4 * 2;
        const float* two = &sums[i / WIDTH][i % WIDTH / 8 + m / 2][m % 2 * 2];
        const float values[] = {epilogue(two[0], min(channel, RESULT_CHANNELS - 1), 0),
                                epilogue(two[1], min(channel + 1, RESULT_CHANNELS - 1), 0)};
        const auto rounded = narrow_all<Result>(values);
        memcpy(&matrices[m], &rounded, 4);
      }
      const Bits* row = shared.place(i / COLUMNS, lane / 16 * 8 + lane % 8,
                                     threadIdx.x / 32 * 16 + lane / 8 % 2 * 8);
      store_matrices<true>(shared_address(row) + 2 * ROWS * (i % COLUMNS), matrices);
    }
    shared.written.arrive();
  }
}

// A warp stores whole sectors. Channels that are SECTOR apart start at the same place in one.
INLINE void drain(Shared& shared, Bits* __restrict__ result) {
  constexpr int TOGETHER = COLUMNS / SECTOR, UNROLLED = ceil_div(16, TOGETHER);
  for (int index = blockIdx.x, round = 0; index < TILES; index += gridDim.x, round ^= 1) {
    const Tile tile(index);
    const uint32 count = min(ROWS * PHASES, RESULT_LENGTH - tile.pixel * PHASES);
    shared.written.await(round);
#pragma unroll 1
    for (int column = threadIdx.x % DRAINERS / 32; column < SECTOR; column += DRAINERS / 32) {
      const int channel = tile.across * COLUMNS + column;
      Bits* const line = result + (int64(tile.sample) * RESULT_SAMPLE_STRIDE +
                                   int64(channel) * RESULT_PITCH + tile.pixel * PHASES);
      const int first = threadIdx.x % 32 - int(reinterpret_cast<uint64>(line) / 2 % SECTOR);
#pragma unroll UNROLLED
      for (int along = 0; along <= ROWS * PHASES; along += 32) {
        const uint32 position = first + along;
        if (position >= count) continue;
        const Bits* const from = shared.place(position % PHASES, column, position / PHASES);
        Bits values[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) values[i] = from[i * SECTOR * ROWS];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i)
          if (RESULT_CHANNELS % COLUMNS == 0 || channel + i * SECTOR < RESULT_CHANNELS)
            (line + position)[int64(i * SECTOR) * RESULT_PITCH] = values[i];
      }
    }
    shared.drained.arrive();
  }
}

extern "C" __global__ void CLUSTERED __launch_bounds__(MULTIPLIERS + LOADERS + DRAINERS, 1)
    sequence_pixels(const Bits* source, const Bits* weights, Bits* __restrict__ result,
                    const Bias* bias, const Result* residual, const Scales scales) {
  await_earlier_kernels();
  Shared& shared = *shared_memory<Shared>();
  if (threadIdx.x == 0) shared.written.expect(MULTIPLIERS), shared.drained.expect(DRAINERS);
  shared.pipeline.prepare();
  const int role = own_warpgroup();
  if (role < 2) {
    take_registers<200>();
    multiply(shared, source, {bias, residual, scales});
  } else {
    give_up_registers<56>();
    if (role == 2) load(shared, source, weights);
    else drain(shared, result);
  }
}
