// What all the kernels share: a tile of one tensor is held in registers, while the window sweeps
// the rows of the source tensor under it.
//
// Along each axis, position i of the tiled tensor meets tap t at the source's position
//
//     (i * UP + t * DILATION + OFFSET) / DOWN,    where that is whole and in range.
//
// UP is the stride, except in a data gradient, where DOWN is and the taps are reversed. Tiles start
// at multiples of DOWN, so the compiler knows which taps land, and the others cost nothing.
//
// A chunk of the window is unrolled, and chunks are looped over. A block keeps to its channels and
// takes every `splits`-th box of positions. schedule.py works out the constants.

#include "box.cuh"

using Source = BOX(T, SOURCE);

INLINE constexpr int floor_div(int a, int b) { return (a - (a < 0 ? b - 1 : 0)) / b; }

template <int AXIS>
struct Sweep {
  static constexpr int A = AXIS - DEPTH;
  static constexpr int SIZE = SOURCE_SIZE[AXIS], TILE = TILES[A], UNROLL = UNROLLS[A];
  static constexpr int UP = UPS[A], DOWN = DOWNS[A], DILATION = DILATIONS[A], OFFSET = OFFSETS[A];
  // A tile's positions lie this far apart, so that a dilated window reuses what it reads.
  // Its taps then lie TAP_STEP SPACINGs apart.
  static constexpr int SPACING = SPACINGS[A], TAP_STEP = DILATION / SPACING;
  static constexpr int WINDOW = WINDOWS[A], CHUNKS = ceil_div(WINDOW, UNROLL);
  // One position and one tap at a time: whether it lands is found out as the kernel runs.
  static constexpr bool ROLLED = TILE == 1 && UNROLL == 1;
  static constexpr int PHASE = ROLLED ? 0 : OFFSET - floor_div(OFFSET, DOWN) * DOWN;
  // From a chunk's first term on a tile to its last, before the division by DOWN.
  static constexpr int REACH = (TILE - 1) * SPACING * UP + (UNROLL - 1) * DILATION;
  // The source positions under a tile, SPACING apart, and the least and greatest first of them.
  static constexpr int SPAN = (REACH + PHASE) / DOWN / SPACING + 1;
  static constexpr int LEAST = floor_div(OFFSET, DOWN);
  static constexpr int GREATEST =
      floor_div(LAST_ORIGINS[A] * UP + (CHUNKS - 1) * UNROLL * DILATION + OFFSET, DOWN);
  // The most chunks that can meet the source on one tile: not all, if the window is the longer.
  static constexpr int VISITS = CHUNK_VISITS[A];

  int first;
  bool lands;

  INLINE Sweep(int origin, int chunk) {
    const int start = origin * UP + chunk * UNROLL * DILATION + OFFSET;
    first = floor_div(start, DOWN);
    // With one tap, `lands` is the same all through a tile's loop, and NVRTC 13.0 can crash if it
    // sees that.
    if constexpr (ROLLED && DOWN > 1 && WINDOW == 1) first = opaque(first);
    lands = !ROLLED || first * DOWN == start;
  }

  // The chunk of a tile's `visit`-th visit.
  INLINE static uint32 visited(int origin, uint32 visit) {
    if constexpr (VISITS == CHUNKS) return visit;
    // Not a clamp of the quotient: CUDA 13.0 fuses that with a later test for the last chunk into
    // one instruction, whose predicate is wrong on Hopper.
    constexpr int STEP = UNROLL * DILATION;
    const uint32 skipped = uint32(max(STEP - 1 - (origin * UP + OFFSET + REACH), 0)) / STEP;
    return min(skipped, uint32(CHUNKS - VISITS)) + visit;
  }

  // The source position, from `first` and in SPACINGs, where a position meets a tap; -1 if none.
  INLINE static constexpr int meets(int position, int tap) {
    const int fine = position * UP + tap * TAP_STEP + PHASE;
    return fine % DOWN ? -1 : fine / DOWN;
  }

  // The tap with which a position meets a source position; -1 if none.
  INLINE static constexpr int tap(int position, int source) {
    const int fine = source * DOWN - position * UP - PHASE;
    return fine < 0 || fine % TAP_STEP || fine / TAP_STEP >= UNROLL ? -1 : fine / TAP_STEP;
  }

  INLINE static constexpr bool never_inside(int source) {
    return GREATEST + source * SPACING < 0 || LEAST + source * SPACING >= SIZE;
  }

  INLINE bool inside(int source) const {
    const int shift = source * SPACING;
    return (LEAST + shift >= 0 || first >= -shift) &&
           (GREATEST + shift < SIZE || first < SIZE - shift);
  }

  // Where the tile starts that is the `spot`-th of its box.
  INLINE static int origin(uint32 spot) {
    // Positions on which the same taps land come together, so that a warp does not diverge.
    constexpr uint32 ALIKE = SPOTS[A + 1] / DOWN;
    if constexpr (ROLLED && DOWN > 1 && SPOTS[A + 1] % DOWN == 0)
      return spot % ALIKE * DOWN + spot / ALIKE;
    return SPOTS[A + 1] <= SPACING ? spot : spot / SPACING * (TILE * SPACING) + spot % SPACING;
  }

  // Whether a tile that starts inside the tiled tensor has this position inside it too.
  INLINE static bool holds(int origin, int position) {
    const int shift = position * SPACING;
    return LAST_ORIGINS[A] + shift < TILED_SIZE[AXIS] || origin < TILED_SIZE[AXIS] - shift;
  }
};

using Depth = Sweep<DEPTH>;
using Height = Sweep<HEIGHT>;
using Width = Sweep<WIDTH>;

constexpr int CHUNKS = Depth::CHUNKS * Height::CHUNKS * Width::CHUNKS;
constexpr int LANES = BLOCK_CHANNELS / VECTOR;
constexpr int BOX_SPOTS = SPOTS[0] * SPOTS[1] * SPOTS[2] * SPOTS[3];
constexpr uint32 CHANNEL_BLOCKS = ceil_div(CHANNELS, BLOCK_CHANNELS);

struct Chunk {
  uint32 depth, row, column;

  INLINE static Chunk of(uint32 index) {
    const uint32 rows = index / Width::CHUNKS;
    return {Depth::CHUNKS > 1 ? rows / Height::CHUNKS : 0, rows % Height::CHUNKS,
            index % Width::CHUNKS};
  }

  INLINE uint32 index() const { return (depth * Height::CHUNKS + row) * Width::CHUNKS + column; }
};

// A seat, which is a thread or a warp, keeps to VECTOR channels, its lane, and shares their tiles
// with SLOTS - 1 others. Neighbouring seats work on neighbouring memory.
struct Seat {
  int first_channel, lane, channel, slot, group;
  uint32 split, splits;

  INLINE static Seat of(uint32 index) {
    const int first_channel = blockIdx.x % CHANNEL_BLOCKS * BLOCK_CHANNELS;
    const int lane = (CHANNELS_LAST ? index : index / SLOTS) % LANES;
    const int slot = (CHANNELS_LAST ? index / LANES : index) % SLOTS;
    return {first_channel,
            lane,
            first_channel + lane * VECTOR,
            slot,
            int(index / (LANES * SLOTS)),
            blockIdx.x / CHANNEL_BLOCKS,
            gridDim.x / CHANNEL_BLOCKS};
  }

  INLINE bool has_channel() const { return CHANNELS % BLOCK_CHANNELS == 0 || channel < CHANNELS; }
};

INLINE Point box_corner(uint32 box, int channel) {
  Point corner;
  corner.at[CHANNEL] = channel;
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    corner.at[i ? i + 1 : BATCH] = box % BOXES[i] * BOX_SIZE[i];
    box /= BOXES[i];
  }
  return corner;
}

INLINE Source source_box(Point corner, int channel) {
  corner.at[CHANNEL] = channel;
  corner.at[DEPTH] = Depth(corner.at[DEPTH], 0).first;
  corner.at[HEIGHT] = Height(corner.at[HEIGHT], 0).first;
  corner.at[WIDTH] = Width(corner.at[WIDTH], 0).first;
  return Source::inside(corner);
}

// Calls fetch(box, stage) ahead of work(box, stage) for each of this block's boxes. prepare() runs
// once, while the first is on its way.
template <int STAGE_BYTES, class Fetch, class Prepare, class Work>
INLINE void for_each_box(const Seat& seat, Fetch fetch, Prepare prepare, Work work) {
  constexpr uint32 COUNT = uint32(BOXES[0]) * BOXES[1] * BOXES[2] * BOXES[3];
  constexpr int RING = STAGES > 1 ? STAGES : 1, AHEAD = RING > 1 ? RING - 1 : 1;
  char* const stages = shared_memory<char>();
  const auto start = [&](uint32 box, int stage) {
    if constexpr (STAGES > 0)
      if (box < COUNT) fetch(box, stages + stage * STAGE_BYTES);
    commit_copies();
  };
  if constexpr (STAGES > 0)
    for (int i = 0; i < AHEAD; ++i) start(seat.split + i * seat.splits, i);
  prepare();
  if constexpr (STAGES == 0) __syncthreads();
  int stage = 0;
#pragma unroll 1
  for (uint32 box = seat.split; box < COUNT; box += seat.splits, stage = (stage + 1) % RING) {
    if constexpr (STAGES > 0) {
      await_copies<AHEAD - 1>();
      __syncthreads();
    }
    if constexpr (STAGES > 1) start(box + AHEAD * seat.splits, (stage + AHEAD) % RING);
    work(box, stages + stage * STAGE_BYTES);
    if (STAGES == 1 && box + seat.splits < COUNT) {
      __syncthreads();
      start(box + seat.splits, 0);
    }
  }
}

// Finds a box's `index`-th tile, and returns whether there is one. Tiles are counted along axis
// LEAD first, which banks.py picks to keep a warp's reads in different banks.
INLINE bool find_tile(const Seat& seat, const Point& corner, uint32 index, Point& origin) {
  uint32 spot[4], rest = index / SPOTS[LEAD];
  spot[LEAD] = index % SPOTS[LEAD];
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    if (i == LEAD) continue;
    spot[i] = rest % SPOTS[i];
    rest /= SPOTS[i];
  }
  origin = {{corner.at[BATCH] + int(spot[0]), seat.channel,
             corner.at[DEPTH] + Depth::origin(spot[1]), corner.at[HEIGHT] + Height::origin(spot[2]),
             corner.at[WIDTH] + Width::origin(spot[3])}};
  bool exists = index < BOX_SPOTS;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int axis = i ? i + 1 : BATCH;
    if (TILED_SIZE[axis] % BOX_SIZE[i]) exists &= origin.at[axis] < TILED_SIZE[axis];
  }
  return exists;
}

// A chunk of the window over a tile.
struct Patch {
  Depth plane;
  Height rows;
  Width columns;

  INLINE Patch(const Point& origin, const Chunk& chunk)
      : plane(origin.at[DEPTH], chunk.depth),
        rows(origin.at[HEIGHT], chunk.row),
        columns(origin.at[WIDTH], chunk.column) {}

  INLINE bool lands() const {
    return plane.lands && plane.inside(0) && rows.lands && columns.lands;
  }

  // The source's element under the first position's first tap. It may lie in the padding.
  INLINE Point first(int sample, int channel) const {
    return {{sample, channel, plane.first, rows.first, columns.first}};
  }
};

// Where a pair of channels has a tap in w, with taps counted as sweeps count them.
INLINE Offset filter_offset(uint32 pair, int depth, int row, int column) {
  if constexpr (REVERSED)
    depth = Depth::WINDOW - 1 - depth, row = Height::WINDOW - 1 - row,
    column = Width::WINDOW - 1 - column;
  return Offset(pair / X_PER_GROUP) * W_STRIDE[0] + Offset(pair % X_PER_GROUP) * W_STRIDE[1] +
         Offset(depth) * W_STRIDE[2] + Offset(row) * W_STRIDE[3] + Offset(column) * W_STRIDE[4];
}
