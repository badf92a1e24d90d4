// What both kernels of sequence_gemm share: a pipeline of products whose first factor is windows.
//
// A line (one channel of one sample) may start at any even address, and the tensor cores read
// shared memory only in aligned pieces of 16 bytes. So lines are copied as they lie, in the aligned
// chunks that cover them, and threads pick the windows' elements into registers one by one. That
// takes care of alignment, stride, dilation and padding alike, and all taps share one copy. The
// second factor was laid out beforehand, and arrives in one bulk copy a step, which the two blocks
// of a cluster share.
//
// Two warpgroups multiply, 64 rows by COLUMNS each, and a third loads up to STAGES steps ahead.

#include "early.cuh"
#include "handover.cuh"
#include "warpgroup.cuh"

using Bits = unsigned short;

constexpr int ROWS = 128, MULTIPLIERS = 256, LOADERS = 128, CHUNK = 8, LANES_A_LINE = 8;
constexpr int SLICES = FRAGMENT_OF_SLICE.size, PARTS = ceil_div(COLUMNS, 128);

using Sums = float[PHASES * PARTS][COLUMNS / PARTS / 8][4];
using Fragments = uint32[FRAGMENTS][4];

struct alignas(128) Stage {
  Bits slices[SLICES][2][COLUMNS][CHUNK], lines[LINES][LINE_PITCH];
};

// A stretch of a line, which may reach past either end.
struct Stretch {
  using Offset = Either<SPAN < 1 << 30, int, int64>;
  using Wrapping = Either<SPAN < 1 << 30, uint32, uint64>;

  const Bits* tensor;
  Wrapping first;
  int start;
  bool exists;

  INLINE Stretch(const Bits* tensor, int sample, int channel, int start)
      : tensor(tensor),
        first(Wrapping(sample) * SAMPLE_STRIDE + Wrapping(channel) * PITCH + start),
        start(start),
        exists(channel < CHANNELS) {}

  // The elements that precede the first in an aligned run of RUN.
  template <int RUN = CHUNK> INLINE int lead() const {
    return (uint32(reinterpret_cast<uint64>(tensor)) / 2 + uint32(first)) % RUN;
  }

  // The eight lanes of a line take one cache line at a time, which is one request to L2. Beyond the
  // line's ends the copy is arbitrary, but a line that does not exist is zero.
  INLINE void fetch(Bits* copy, bool wanted) const {
    const int lane = threadIdx.x % LANES_A_LINE, skew = lead<LANES_A_LINE * CHUNK>();
    const int chunk = lane - skew / CHUNK, ahead = lane * CHUNK - skew;
    const uint32 last = start + ahead + CHUNK - 1, limit = exists ? LENGTH + CHUNK - 1 : 0;
    const Bits* const source = tensor + Offset(first + ahead);
    Bits* const target = copy + chunk * CHUNK;
#pragma unroll
    for (int i = 0; i < CHUNKS + LANES_A_LINE - 1; i += LANES_A_LINE) {
      const bool inside =
          (i > 0 || chunk >= 0) && (i + LANES_A_LINE <= CHUNKS || i + chunk < CHUNKS);
      fetch_chunk(target + i * CHUNK, source + i * CHUNK, wanted && inside,
                  last + i * CHUNK < limit);
    }
  }

  // A tensor of SPAN elements is RAGGED if it may end within a chunk.
  INLINE void fetch_chunk(Bits* target, const Bits* source, bool wanted, bool valid) const {
    if (RAGGED && wanted && valid && source + CHUNK > tensor + SPAN) {
#pragma unroll 1
      for (int i = 0; source + i < tensor + SPAN; ++i) target[i] = source[i];
      wanted = false;
    }
    // A lone warp's branches are slow enough to starve the tensor cores.
    asm volatile("{ .reg .pred go, skip; setp.ne.u32 go, %2, 0; setp.eq.u32 skip, %3, 0;"
                 "@go cp.async.cg.shared.global [%0], [%1], 16, skip; }"
                 :: "r"(shared_address(target)), "l"(source), "r"(uint32(wanted)),
                    "r"(uint32(valid)) : "memory");
  }
};

INLINE uint32 pair(Bits low, Bits high) { return __byte_perm(low, high, 0x5410); }

struct Pipeline {
  Stage stages[STAGES];
  Gate filled[STAGES], emptied[STAGES];

  INLINE void prepare() {
    if (threadIdx.x < STAGES) {
      filled[threadIdx.x].expect((1 + RAGGED) * LOADERS + 1);
      emptied[threadIdx.x].expect(MULTIPLIERS + (CLUSTER - 1) * MULTIPLIERS / 32);
    }
    publish_to_mma();
    sync_cluster();
  }

  // One step. `stretch` gives the Stretch for each of the stage's lines.
  template <class Find> INLINE void load(Cursor& at, const Bits* slices, Find stretch) {
    Stage& stage = stages[at.stage];
    emptied[at.stage].await(at.round ^ 1);
    if (threadIdx.x % LOADERS == LOADERS - 1)
      copy_in_bulk(stage.slices, slices, sizeof stage.slices, filled[at.stage]);
#pragma unroll
    for (int first = 0; first < LINES; first += LOADERS / LANES_A_LINE) {
      const int line = first + threadIdx.x % LOADERS / LANES_A_LINE;
      stretch(line).fetch(stage.lines[0] + line * LINE_PITCH, line < LINES);
    }
    filled[at.stage].arrive_after_copies();
    if (RAGGED) filled[at.stage].arrive();  // For the plain stores.
    at.advance();
  }

  // A tile's steps. The tensor cores read fragments for as long as their products are under way,
  // so two sets take turns, and `pick` fills one while the other is in use.
  template <class Pick> INLINE void multiply(Cursor& at, int steps, Sums& sums, Pick pick) {
    const auto take = [&](int step) {
      const Stage& stage = stages[at.stage];
      filled[at.stage].await(at.round);
      Fragments fragments;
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
      await_mmas<1>();
      if (step > 0) release(at.previous());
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
    release(at.previous());
  }

  // Each thread answers for its own reads. The other block of a pair writes only the slices here.
  INLINE void release(int stage) {
    emptied[stage].arrive();
    if (CLUSTER == 2 && threadIdx.x % 32 == 0) arrive_in(~blockIdx.x % 2, emptied[stage]);
  }
};

// The first of this thread's two rows of a tile. The other is 8 further on.
INLINE int own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
