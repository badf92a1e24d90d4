// What both kernels of sequence_gemm share: a pipeline of products whose first factor is windows.
//
// A line (one channel of one sample) may start at any even address, and the tensor cores read
// shared memory only in aligned pieces of 16 bytes. So lines are copied as they lie, in the aligned
// chunks that cover them, and threads pick the windows' elements into registers one by one. That
// takes care of alignment, stride, dilation and padding alike, and all taps share one copy. The
// second factor was laid out beforehand, and arrives in one bulk copy a step.
//
// Two warpgroups multiply, 64 rows by COLUMNS each, and a third loads up to STAGES steps ahead.

#include "handover.cuh"
#include "warpgroup.cuh"

using Bits = unsigned short;

constexpr int ROWS = 128, MULTIPLIERS = 256, LOADERS = 128, CHUNK = 8, LANES_A_LINE = 8;
constexpr int SLICES = FRAGMENT_OF_SLICE.size, PARTS = ceil_div(COLUMNS, 128);

using Sums = float[PHASES * PARTS][COLUMNS / PARTS / 8][4];
using Fragments = uint32[FRAGMENTS][4];

struct Stage {
  Bits slices[SLICES][2][COLUMNS][CHUNK], lines[LINES][LINE_PITCH];
};

// A stretch of a line, which may reach past either end.
struct Stretch {
  const Bits* line;
  int start;
  bool exists;

  INLINE Stretch(const Bits* source, int sample, int channel, int start)
      : line(source + (int64(sample) * SAMPLE_STRIDE + int64(channel) * PITCH)),
        start(start),
        exists(channel < CHANNELS) {}

  // The elements that precede the first in its chunk.
  INLINE int lead() const { return (uint32(reinterpret_cast<uint64>(line)) / 2 + start) % CHUNK; }

  // Zeros follow the line's end. What precedes its start is arbitrary.
  INLINE void fetch(Bits* copy) const {
    const int lane = threadIdx.x % LANES_A_LINE, first = start - lead() + lane * CHUNK;
#pragma unroll
    for (int i = 0; i < CHUNKS; i += LANES_A_LINE) {
      const int at = first + i * CHUNK;
      const int count = exists && at > -CHUNK ? max(0, min(CHUNK, LENGTH - at)) : 0;
      if (i + LANES_A_LINE <= CHUNKS || i + lane < CHUNKS)
        copy_part_async(copy + (i + lane) * CHUNK, line + at, 2 * count);
    }
  }
};

INLINE uint32 pair(Bits low, Bits high) { return __byte_perm(low, high, 0x5410); }

struct Pipeline {
  Stage stages[STAGES];
  Gate filled[STAGES], emptied[STAGES];

  INLINE void prepare() {
    if (threadIdx.x < STAGES) {
      filled[threadIdx.x].expect(LOADERS + 1);
      emptied[threadIdx.x].expect(CLUSTER * MULTIPLIERS / 32);
    }
    publish_to_mma();
    sync_cluster();
  }

  // One step. `stretch` gives the Stretch for each of the stage's lines.
  template <class Find> INLINE void load(Cursor& at, const Bits* slices, Find stretch) {
    Stage& stage = stages[at.stage];
    emptied[at.stage].await(at.round ^ 1);
    if (threadIdx.x % LOADERS == 0)
      copy_in_bulk(stage.slices, slices, sizeof stage.slices, filled[at.stage]);
#pragma unroll
    for (int first = 0; first < LINES; first += LOADERS / LANES_A_LINE) {
      const int line = first + threadIdx.x % LOADERS / LANES_A_LINE;
      if (line < LINES && !(TRIAL & 16)) stretch(line).fetch(stage.lines[line]);
    }
    filled[at.stage].arrive_after_copies();
    at.advance();
  }

  // A block has to outlive its copies, and its neighbours' calls at its gates.
  INLINE void finish_loading(Cursor at) {
    for (int i = 0; i < STAGES; ++i, at.advance()) emptied[at.stage].await(at.round ^ 1);
  }

  // A tile's steps. The tensor cores read fragments for as long as their products are under way,
  // so two sets take turns, and `pick` fills one while the other is in use.
  template <class Pick> INLINE void multiply(Cursor& at, int steps, Sums& sums, Pick pick) {
    const auto take = [&](int step) {
      const Stage& stage = stages[at.stage];
      filled[at.stage].await(at.round);
      Fragments fragments;
      if constexpr (TRIAL & 4) { for (int i = 0; i < 4 * FRAGMENTS; ++i) fragments[i / 4][i % 4] = (threadIdx.x * 0x9e3779b1u * (2 * i + 1) + step * 77777) & 0x807f807f | 0x3f003f00; } else
      pick(step, stage, fragments);
      open_mmas();
      const uint32 start = matrix_start(shared_address(stage.slices));
#pragma unroll
      for (int i = 0; i < SLICES * PARTS; ++i) {
        const int slice = i / PARTS, part = i % PARTS;
        start_mma<Element, false>(
            sums[PHASE_OF_SLICE[slice] * PARTS + part], fragments[FRAGMENT_OF_SLICE[slice]],
            matrix_descriptor(start + 2 * COLUMNS * slice + COLUMNS / PARTS * part, COLUMNS, 8));
      }
      close_mmas();
      if constexpr (TRIAL & 1) {
        await_mmas<0>();
        release(at.stage);
      } else {
      await_mmas<1>();
      if (step > 0) release(at.previous());
      }
      at.advance();
    };
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < steps; step += 2) {
      take(step);
      if (step + 1 == steps) break;
      take(step + 1);
    }
    await_mmas<0>();
    pin(sums);
    if (!(TRIAL & 1)) release(at.previous());
  }

  INLINE void release(int stage) {
    __syncwarp();
    if (threadIdx.x % 32 < CLUSTER) arrive_in(threadIdx.x % 32, emptied[stage]);
  }
};

// Through a shuffle, so that the compiler knows it to be the same across a warp.
INLINE int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// The first of this thread's two rows of a tile. The other is 8 further on.
INLINE int own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
