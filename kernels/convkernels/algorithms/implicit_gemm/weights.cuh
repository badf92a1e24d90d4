// Brings a block's share of the filter into shared memory as units of summed channels.
//
// Strides say which of the filter's two channel axes is summed over, and undo a flip. Groups too
// narrow for a unit are merged into one, with zeros off the diagonal.
//
// Where the kept channels are the contiguous ones, each block of 8 by 8 is copied as it lies,
// TURNED, and the tensor cores' loads transpose it.

#include "units.cuh"

constexpr int CHUNK_TASKS = BLOCK_GROUPS * BLOCK_COLUMNS * TAPS * UNITS;

// Which weights a block wants.
struct Share { int group, column, chunk; };

// One unit of the filter. WEIGHT_ORDER makes neighbouring threads read neighbouring addresses.
struct WeightTask {
  static constexpr int COLUMN_STEP = WEIGHT_ORDER[0], TAP_STEP = WEIGHT_ORDER[1];
  static constexpr int UNIT_STEP = WEIGHT_ORDER[2];
  static constexpr int SUMMED = Source::CHANNELS / MERGE, KEPT = RESULT_CHANNELS / MERGE;
  int place, first;
  Offset offset;
  bool valid;

  INLINE WeightTask(uint32 index, Share share) {
    const int column = index / COLUMN_STEP % BLOCK_COLUMNS, tap = index / TAP_STEP % TAPS;
    const int unit = index / UNIT_STEP % UNITS;
    const int group = index / (BLOCK_COLUMNS * TAPS * UNITS) % BLOCK_GROUPS;
    const int chunk = STREAM || CHUNKS == 1 ? 0 : index / CHUNK_TASKS;
    const uint32 kept = share.column + (TURNED ? column / 8 * 8 : column);
    const uint32 member = MERGE > 1 ? kept / KEPT : 0;
    place = chunk * WEIGHT_UNITS + (group * BLOCK_COLUMNS + column) * COLUMN_PITCH +
            (tap * UNITS + unit) * WEIGHT_PITCH;
    first = ((share.chunk + chunk) * UNITS + unit) * PER_UNIT - member * SUMMED;
    if constexpr (TURNED) first += column % 8;
    valid = kept < RESULT_CHANNELS && share.group + group < Source::GROUPS;
    offset = Offset((share.group + group) * MERGE + member) * WEIGHT_GROUP_STRIDE +
             Offset(kept - member * KEPT) * WEIGHT_KEPT_STRIDE +
             Offset(tap * Source::FOLD) * WEIGHT_TAP_STRIDE;
  }
};

// One chunk if they STREAM, else all. COUNT threads take part.
template <int COUNT>
INLINE void load_weights(Unit* shared, const Element* filter, int thread, Share share) {
  constexpr int SUMMED = WeightTask::SUMMED, AT_ONCE = STREAM ? 1 : CHUNKS;
  constexpr int TASKS = AT_ONCE * CHUNK_TASKS;
  if constexpr (RELAID) {
    // An earlier kernel has laid out each share just as it will lie here.
    const int block = share.group / BLOCK_GROUPS * COLUMN_BLOCKS + share.column / BLOCK_COLUMNS;
    const Unit* from = reinterpret_cast<const Unit*>(filter) +
                       Offset(block * CHUNKS + share.chunk) * WEIGHT_UNITS;
#pragma unroll 4
    for (int index = thread; index < AT_ONCE * WEIGHT_UNITS; index += COUNT)
      copy_async<16>(shared + index, from + index);
  } else if constexpr (COPY_WEIGHTS) {
#pragma unroll 2
    for (int index = thread; index < TASKS; index += COUNT) {
      const WeightTask task(index, share);
      const bool valid = task.valid && uint32(task.first) < SUMMED;
      const Element* from = filter + (task.offset + Offset(task.first) * WEIGHT_SUMMED_STRIDE);
      copy_async<16, true>(shared + task.place, from, valid);
    }
  } else {
    constexpr int ROUNDS = ceil_div(TASKS, COUNT), MOST = 48 / PER_UNIT;
    constexpr int HELD = ceil_div(ROUNDS, ceil_div(ROUNDS, MOST));
#pragma unroll 1
    for (int start = thread; start < TASKS; start += HELD * COUNT) {
      Run<1> runs[HELD][PER_UNIT];
      int places[HELD];
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const WeightTask task(start + i * COUNT, share);
        const Element* from = filter + (task.offset + Offset(task.first) * WEIGHT_SUMMED_STRIDE);
        places[i] = task.place;
#pragma unroll
        for (int e = 0; e < PER_UNIT; ++e) {
          const int tap = Source::FOLD > 1 ? uint32(task.first + e) / SUMMED : 0;
          const Offset within = Offset(e - tap * SUMMED) * WEIGHT_SUMMED_STRIDE +
                                Offset(tap) * WEIGHT_TAP_STRIDE;
          const int probe = task.first + (SUMMED % PER_UNIT ? e : 0);
          const bool wanted = task.valid && start + i * COUNT < TASKS;
          runs[i][e].read(from + within, wanted && uint32(probe) < SUMMED * Source::FOLD);
        }
      }
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (start + i * COUNT < TASKS)
          shared[places[i]] = pack([&](int e) { return element_of(runs[i][e], 0); });
    }
  }
}
