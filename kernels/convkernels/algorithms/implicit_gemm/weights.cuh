// Brings a block's share of the filter into shared memory as units of summed channels.
//
// Strides say which of the filter's two channel axes is summed over, and undo a flip. Groups too
// narrow for a unit are merged into one, with zeros off the diagonal.

#include "units.cuh"

constexpr int WEIGHT_TASKS = BLOCK_GROUPS * BLOCK_COLUMNS * TAPS * UNITS;

// One unit of the filter. WEIGHT_ORDER makes neighbouring threads read neighbouring addresses.
struct WeightTask {
  static constexpr int COLUMN_STEP = WEIGHT_ORDER[0], TAP_STEP = WEIGHT_ORDER[1];
  static constexpr int UNIT_STEP = WEIGHT_ORDER[2];
  static constexpr int SUMMED = Source::CHANNELS / MERGE, KEPT = RESULT_CHANNELS / MERGE;
  int place, first;
  Offset offset;
  bool valid;

  INLINE WeightTask(uint32 index, int first_group, int first_column, int first_unit) {
    const int column = index / COLUMN_STEP % BLOCK_COLUMNS, tap = index / TAP_STEP % TAPS;
    const int unit = index / UNIT_STEP % UNITS, group = index / (BLOCK_COLUMNS * TAPS * UNITS);
    const uint32 kept = first_column + column, member = MERGE > 1 ? kept / KEPT : 0;
    place = (group * BLOCK_COLUMNS + column) * COLUMN_PITCH + (tap * UNITS + unit) * WEIGHT_PITCH;
    first = (first_unit + unit) * PER_UNIT - member * SUMMED;
    valid = index < WEIGHT_TASKS && kept < RESULT_CHANNELS && first_group + group < Source::GROUPS;
    offset = Offset((first_group + group) * MERGE + member) * WEIGHT_GROUP_STRIDE +
             Offset(kept - member * KEPT) * WEIGHT_KEPT_STRIDE +
             Offset(tap * Source::FOLD) * WEIGHT_TAP_STRIDE;
  }
};

// COUNT threads take part.
template <int COUNT>
INLINE void load_weights(Unit* shared, const Element* filter, int thread, int group, int column, int unit) {
  constexpr int SUMMED = WeightTask::SUMMED;
  if constexpr (COPY_WEIGHTS) {
#pragma unroll 2
    for (int index = thread; index < WEIGHT_TASKS; index += COUNT) {
      const WeightTask task(index, group, column, unit);
      const bool valid = task.valid && uint32(task.first) < SUMMED;
      copy_async<16>(shared + task.place, valid ? filter + (task.offset + task.first) : filter, valid);
    }
  } else {
    constexpr int ROUNDS = ceil_div(WEIGHT_TASKS, COUNT), MOST = 48 / PER_UNIT;
    constexpr int HELD = ceil_div(ROUNDS, ceil_div(ROUNDS, MOST));
#pragma unroll 1
    for (int start = thread; start < WEIGHT_TASKS; start += HELD * COUNT) {
      Run<1> runs[HELD][PER_UNIT];
      int places[HELD];
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const WeightTask task(start + i * COUNT, group, column, unit);
        places[i] = task.place;
#pragma unroll
        for (int e = 0; e < PER_UNIT; ++e) {
          const int element = task.first + e;
          const int tap = Source::FOLD > 1 ? uint32(element) / SUMMED : 0;
          const Offset within = Offset(element - tap * SUMMED) * WEIGHT_SUMMED_STRIDE +
                                Offset(tap) * WEIGHT_TAP_STRIDE;
          const int probe = SUMMED % PER_UNIT ? element : task.first;
          const bool valid = task.valid && uint32(probe) < SUMMED * Source::FOLD;
          runs[i][e].read(filter + (task.offset + within), valid);
        }
      }
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (start + i * COUNT < WEIGHT_TASKS) shared[places[i]] = pack(runs[i]);
    }
  }
}
