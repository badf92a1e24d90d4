// The loop of a persistent block: while one item is multiplied, the next ones are on their way.

#include "patch.cuh"

// The corner of tile number `tile`. TILES counts them along depth, height and width.
INLINE Corner corner_of(int tile, int group, int unit) {
  constexpr int ALONG_D = TILES[0], ALONG_H = TILES[1], ALONG_W = TILES[2];
  Digits digits{uint32(tile)};
  const int w = digits.next<ALONG_W>(), h = digits.next<ALONG_H>(), d = digits.next<ALONG_D>();
  return {int(digits.rest), d, h, w, group, unit};
}

// For each item: `copy` it asynchronously STAGES - 1 items ahead, or `fetch` it into registers
// (one item ahead if AHEAD) and `deposit` it; then `consume` it. A stage is STAGE_UNITS long.
// Workers `prepare` while the first item travels. There is at least one item. With RELIEF, the
// loaders `finish` each item while the workers consume the next.
template <bool MOVES, bool WORKS, class Prepare, class Copy, class Fetch, class Deposit,
          class Consume, class Finish>
INLINE void play_part(Unit* stages, int items, Prepare prepare, Copy copy, Fetch fetch,
                      Deposit deposit, Consume consume, Finish finish) {
  constexpr int LEAD = STAGES > 1 ? STAGES - 1 : 1;
  const auto start_copy = [&](uint32 item) {
    if (item < items) copy(item, stages + item % STAGES * STAGE_UNITS);
    commit_copies();
  };
  if constexpr (MOVES) {
    fetch(0);
#pragma unroll 1
    for (int item = 0; item < LEAD; ++item) start_copy(item);
  }
  if constexpr (WORKS) prepare();
  if constexpr (!MOVES) {
    commit_copies();
    await_copies<0>();
    if constexpr (WARPGROUPS) publish_to_mma();
  }
#pragma unroll 1
  for (int item = 0;;) {
    Unit* const stage = stages + uint32(item) % STAGES * STAGE_UNITS;
    if constexpr (MOVES) {
      if (!RELIEF || item < items) deposit(item, stage);
      await_copies<LEAD - 1>();
      if constexpr (WARPGROUPS) publish_to_mma();
      if (AHEAD && item + 1 < items) fetch(item + 1);
    }
    barrier<0, THREADS>();
    if constexpr (MOVES && STAGES > 1) start_copy(item + LEAD);
    if constexpr (WORKS) consume(item, stage);
    else if (RELIEF && item > 0) finish(item - 1);
    if (++item == items + (RELIEF && !WORKS)) break;
    if constexpr (MOVES && !AHEAD) fetch(item);
    if constexpr (STAGES == 1) {
      barrier<0, THREADS>();
      start_copy(item);
    }
  }
  if constexpr (RELIEF && WORKS) barrier<0, THREADS>();
}

// Returns whether this thread is a worker.
template <class... Steps> INLINE bool run_pipeline(Unit* stages, int items, Steps... steps) {
  // The shuffle tells the compiler that a warp goes one way as a whole.
  if (LOADERS && __shfl_sync(~0u, threadIdx.x, 0) >= WORKERS) {
    if constexpr (WORKER_REGISTERS > 0) give_up_registers<LOADER_REGISTERS>();
    play_part<true, false>(stages, items, steps...);
    return false;
  }
  if constexpr (WORKER_REGISTERS > 0) take_registers<WORKER_REGISTERS>();
  play_part<!LOADERS, true>(stages, items, steps...);
  return true;
}
