// Brings one tile's pixels, halo included, from any layout into shared memory, as units.
//
// Padding, channels past a group's end and samples past the batch become zeros. There are four
// ways in, and patch.py picks one:
//   copy    cp.async, where channels are contiguous and aligned, down RUN rows at a time;
//   lines   cp.async of channels-first pixels with no halo along the width: they stay in a line
//           for each channel, which ldmatrix transposes or a warpgroup reads as it is;
//   gather  through registers, VECTOR pixels of a unit's channels at a time, transposing;
//   fold    through registers, with the window's whole row as one pixel's channels, so that three
//           channels and seven taps fill three units and not seven.
// `fetch` only starts loads and `deposit` stores them, so arithmetic fits between the two.

#include "units.cuh"

// A tile's number along each axis, and its first group and unit.
struct Corner { int n, d, h, w, group, unit; };

// `Numbers` is patch.py's Patch.
template <class Numbers> struct Patch {
  static constexpr Numbers at{};
  static constexpr int BATCH = at[0], DEPTH = at[1], HEIGHT = at[2], WIDTH = at[3];
  static constexpr int GROUPS = at[4], CHANNELS = at[5];
  static constexpr Offset STRIDE_N = at[6], STRIDE_C = at[7];
  static constexpr Offset STRIDE_D = at[8], STRIDE_H = at[9], STRIDE_W = at[10];
  static constexpr int EXTENT_N = at[11], EXTENT_D = at[12], EXTENT_H = at[13], EXTENT_W = at[14];
  static constexpr int TILE_D = at[15], TILE_H = at[16], TILE_W = at[17];
  static constexpr int STEP_D = at[18], STEP_H = at[19], STEP_W = at[20];
  static constexpr int SKIP_D = at[21], SKIP_H = at[22], SKIP_W = at[23];
  static constexpr int ORIGIN_D = at[24], ORIGIN_H = at[25], ORIGIN_W = at[26];
  static constexpr int BLOCK_GROUPS = at[27], UNITS = at[28], FOLD = at[29], FOLD_GAP = at[30];
  static constexpr int ROW = at[31], PIXEL_PITCH = at[32], UNIT_PITCH = at[33];
  static constexpr int COPY_BYTES = at[34], VECTOR = at[35], UNIT_LANES = at[36], HELD = at[37];
  static constexpr int WRAPPED = at[38], PANEL = at[39], FOLD_VECTOR = at[40], LINE_PITCH = at[41];
  static constexpr int RUN = at[42];

  static constexpr int ROWS = EXTENT_N * EXTENT_D * EXTENT_H, ALL_UNITS = BLOCK_GROUPS * UNITS;
  // Vectors are aligned in the tensor, so the first may start before the patch.
  static constexpr int LEAD = (ORIGIN_W % VECTOR + VECTOR) % VECTOR;
  static constexpr int VECTORS = ceil_div(LEAD + EXTENT_W, VECTOR);
  static constexpr bool LINES = LINE_PITCH > 0;
  static constexpr int PIECES = COPY_BYTES && !LINES ? 16 / COPY_BYTES : 1;
  static constexpr int TASK_UNITS = FOLD > 1 ? UNITS : 1;
  static constexpr int DOWN = ceil_div(EXTENT_H, RUN), TASK_ROWS = ROWS / EXTENT_H * DOWN;
  static constexpr int ROW_PITCH = LINES ? ROW / PER_UNIT : ROW * PIXEL_PITCH;
  static constexpr int TASKS = TASK_ROWS * VECTORS * ALL_UNITS / TASK_UNITS * PIECES;

  // A folded row is read as RUNS runs of memory, each of RUN_LOADS vectors: a run for each
  // channel, or one for all where they are interleaved.
  static constexpr int INTERLEAVED = FOLD_VECTOR > 1 && STRIDE_C == 1 ? CHANNELS : 1;
  static constexpr int RUNS = CHANNELS / INTERLEAVED;
  static constexpr int BACK = FOLD_VECTOR > 1 && FOLD_GAP < 0 ? FOLD - 1 : 0;
  static constexpr int RUN_LEAD =
      ((ORIGIN_W - BACK) * INTERLEAVED % FOLD_VECTOR + FOLD_VECTOR) % FOLD_VECTOR;
  static constexpr int RUN_LOADS = ceil_div(RUN_LEAD + FOLD * INTERLEAVED, FOLD_VECTOR);

  // HELD tasks a thread.
  struct Fetched { Run<VECTOR * FOLD_VECTOR> runs[HELD][FOLD > 1 ? RUNS * RUN_LOADS : PER_UNIT]; };

  // Where the window of the tile's `pixel`th pixel starts, in units.
  static INLINE int window(uint32 pixel) {
    if constexpr (ROW != TILE_W || ROWS != EXTENT_N * TILE_D * TILE_H) {
      Digits digits{pixel};
      const int w = digits.next<TILE_W>(), h = digits.next<TILE_H>(), d = digits.next<TILE_D>();
      pixel = ((digits.rest * EXTENT_D + d * STEP_D) * EXTENT_H + h * STEP_H) * ROW + w;
    }
    return LINES ? pixel % 8 * LINE_PITCH + pixel / 8 : pixel * PIXEL_PITCH;
  }

  static INLINE void copy(Unit* shared, const Element* tensor, Corner corner) {
    if constexpr (LINES) {
#pragma unroll 1
      for (int index = mover(); index < TASKS; index += MOVERS) {
        const Task task(index);
        const Source source(task, corner);
        const bool wanted = source.valid() && uint32(source.w) < WIDTH;
        const Element* from = tensor + (source.offset + source.channel * STRIDE_C);
        const uint32 pixel = task.row * ROW + task.w, along = pixel / PER_UNIT;
        const int first = task.unit * UNIT_PITCH + along / PANEL * PIXEL_PITCH + along % PANEL;
#pragma unroll
        for (int c = 0; c < PER_UNIT; ++c) {
          const bool valid = wanted && source.channel + (CHANNELS % PER_UNIT ? c : 0) < CHANNELS;
          uint32* const words = shared[swizzled<PANEL>(first + c * LINE_PITCH)].at;
          copy_async<COPY_BYTES>(words + pixel % PER_UNIT / PER_WORD, from + c * STRIDE_C, valid);
        }
      }
    } else if constexpr (COPY_BYTES > 0) {
      constexpr int UNROLL = RUN > 2 ? 1 : 2;
#pragma unroll UNROLL
      for (int index = mover(); index < TASKS; index += MOVERS) {
        const Task task(index);
        const Source source(task, corner);
        const int channel = source.channel + task.piece * (PER_UNIT / PIECES);
        const bool wanted = uint32(source.w) < WIDTH && channel < CHANNELS;
        const Element* from = tensor + (source.offset + channel);
#pragma unroll
        for (int down = 0; down < RUN; ++down) {
          if (down == EXTENT_H % RUN && down && task.row % EXTENT_H + down == EXTENT_H) break;
          char* target = reinterpret_cast<char*>(shared + task.place(task.w, down));
          copy_async<COPY_BYTES>(target + task.piece * COPY_BYTES,
                                 from + int64(down * SKIP_H) * STRIDE_H,
                                 wanted && source.valid(down));
        }
      }
    }
  }

  static INLINE void fetch(Fetched& fetched, const Element* tensor, Corner corner, int first = 0) {
    if constexpr (COPY_BYTES == 0) {
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const int index = first + i * MOVERS + mover();
        const Source source(Task(index), corner);
        const Element* from = tensor + (source.offset + source.channel * STRIDE_C);
        const bool wanted = index < TASKS && source.valid();
        if constexpr (FOLD > 1) {
          fetch_row(fetched.runs[i], from, source.w, wanted);
        } else {
#pragma unroll
          for (int c = 0; c < PER_UNIT; ++c) {
            // Units are whole where the channels fill them, and then one test serves all elements.
            const int probe = source.channel + (CHANNELS % PER_UNIT ? c : 0);
            const bool valid = wanted && uint32(source.w) < WIDTH && probe < CHANNELS;
            fetched.runs[i][c].read(from + c * STRIDE_C, valid);
          }
        }
      }
    }
  }

  // Stores what `fetch` started, and moves the rest of the patch.
  static INLINE void deposit(Unit* shared, Fetched& fetched, const Element* tensor, Corner corner) {
    if constexpr (COPY_BYTES == 0) {
#pragma unroll 1
      for (int first = 0;; fetch(fetched, tensor, corner, first)) {
        store(shared, fetched, first);
        if ((first += HELD * MOVERS) >= TASKS) break;
      }
    }
  }

 private:
  // What one thread moves at a time. The order keeps both memories' accesses free of conflicts.
  struct Task {
    int index, piece, unit, w, row;

    INLINE explicit Task(int index) : index(index) {
      Digits digits{uint32(index)};
      piece = digits.next<PIECES>();
      unit = digits.next<UNIT_LANES>();
      w = digits.next<VECTORS>() * VECTOR - LEAD;
      if constexpr (UNIT_LANES * TASK_UNITS == ALL_UNITS) {
        row = digits.rest;
      } else {
        row = digits.next<TASK_ROWS>();
        unit += digits.rest * UNIT_LANES;
      }
      unit *= TASK_UNITS;
      if constexpr (RUN > 1) row = uint32(row) / DOWN * EXTENT_H + uint32(row) % DOWN * RUN;
    }

    // Columns are dealt out by their remainder, so that a strided tap reads neighbours.
    INLINE int place(uint32 column, int down = 0) const {
      const int dealt = column % STEP_W * (ROW / STEP_W) + column / STEP_W;
      const int first = (row * ROW + dealt) * PIXEL_PITCH + uint32(unit) / PANEL * UNIT_PITCH +
                        uint32(unit) % PANEL;
      // The swizzle repeats every eight pixels.
      if constexpr (ROW % 8 == 0) return swizzled<PANEL>(first) + down * ROW_PITCH;
      else return swizzled<PANEL>(first + down * ROW_PITCH);
    }
  };

  struct Source {
    Offset offset;
    int h, w, channel;
    bool in_plane;

    INLINE Source(Task task, Corner corner) {
      Digits digits{uint32(task.row)};
      h = (corner.h * TILE_H * STEP_H + digits.next<EXTENT_H>()) * SKIP_H + ORIGIN_H;
      const int d = (corner.d * TILE_D * STEP_D + digits.next<EXTENT_D>()) * SKIP_D + ORIGIN_D;
      int n = corner.n * EXTENT_N + (EXTENT_N > 1 ? digits.rest : 0);
      const int group = corner.group + (BLOCK_GROUPS > 1 ? uint32(task.unit) / UNITS : 0);
      w = (corner.w * TILE_W * STEP_W + task.w) * SKIP_W + ORIGIN_W;
      if constexpr (WRAPPED) n = uint32(w) / WIDTH, w -= n * WIDTH;
      channel = FOLD > 1 ? 0 : (corner.unit + uint32(task.unit) % UNITS) * PER_UNIT;
      in_plane = uint32(d) < DEPTH && ((!WRAPPED && BATCH % EXTENT_N == 0) || n < BATCH) &&
                 (GROUPS % BLOCK_GROUPS == 0 || group < GROUPS);
      offset = n * STRIDE_N + d * STRIDE_D + h * STRIDE_H + w * STRIDE_W +
               Offset(group) * CHANNELS * STRIDE_C;
    }

    // Whether the row so far further `down` exists.
    INLINE bool valid(int down = 0) const { return in_plane && uint32(h + down * SKIP_H) < HEIGHT; }
  };

  template <class Runs>
  static INLINE void fetch_row(Runs& runs, const Element* from, int w, bool wanted) {
#pragma unroll
    for (int i = 0; i < RUNS * RUN_LOADS; ++i) {
      const int load = i % RUN_LOADS, first = load * FOLD_VECTOR - RUN_LEAD - BACK * INTERLEAVED;
      // No vector crosses the end of a row, so its first element's pixel speaks for all.
      const int pixel = FOLD_VECTOR == 1
          ? load * FOLD_GAP
          : (first - (first < 0 ? INTERLEAVED - 1 : 0)) / INTERLEAVED;
      const Offset along = FOLD_VECTOR == 1 ? pixel * STRIDE_W : first;
      runs[i].read(from + (i / RUN_LOADS * STRIDE_C + along), wanted && uint32(w + pixel) < WIDTH);
    }
  }

  template <class Runs> static INLINE Held folded(const Runs& runs, int element) {
    const int tap = element / CHANNELS, c = element % CHANNELS;
    const int place = RUN_LEAD + (BACK ? BACK - tap : tap) * INTERLEAVED + c % INTERLEAVED;
    if (tap >= FOLD) return {};
    return element_of(runs[c / INTERLEAVED * RUN_LOADS + place / FOLD_VECTOR], place % FOLD_VECTOR);
  }

  static INLINE void store(Unit* shared, const Fetched& fetched, int first) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const Task task(first + i * MOVERS + mover());
      const auto& runs = fetched.runs[i];
#pragma unroll
      for (int k = 0; k < VECTOR * TASK_UNITS; ++k) {
        const int v = k % VECTOR, unit = k / VECTOR;
        const bool inside = VECTORS * VECTOR == EXTENT_W || uint32(task.w + v) < EXTENT_W;
        if (task.index < TASKS && inside)
          shared[task.place(task.w + v) + unit * UNIT_PITCH] = pack([&](int e) {
            if constexpr (FOLD > 1) return folded(runs, unit * PER_UNIT + e);
            else return element_of(runs[e], v);
          });
      }
    }
  }
};
