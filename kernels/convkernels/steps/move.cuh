// Moves one strided array to another, bound by memory bandwidth. move.py lays out the route.
//
// A thread takes a block of up to 64 elements: it loads vectors that are contiguous in the source
// and stores vectors that are contiguous in the target. Where those run along different axes the
// block is transposed in registers, and a warp covers a tile that fills whole sectors on each side.

using Index = Either<WIDE, int64, int>;

#include "packed.cuh"
#include "walk.cuh"

// The tracks. Bounds come last: first those outside which nothing is written, then those outside
// which zero is.
constexpr int SOURCE = 0, TARGET = 1, CHANNEL = 2, BOUND = 3, TRACKS = BOUND + BOUNDS;
constexpr int LOADS = ELEMENTS / LOAD_WIDTH, STORES = ELEMENTS / STORE_WIDTH;

struct Route {
  Walk<RANK, TRACKS> walk;
  Place<TRACKS> start, limit, loads[LOADS], stores[STORES];
  Index channels[STORE_WIDTH];
};

template <int COUNT>
INLINE bool inside(const Route& route, const Place<TRACKS>& block, const Place<TRACKS>& vector) {
  using Unsigned = Either<WIDE, uint64, uint32>;
  bool all = true;
#pragma unroll
  for (int t = BOUND; t < BOUND + COUNT; ++t)
    all &= Unsigned(route.start.on[t] + block.on[t] + vector.on[t]) < Unsigned(route.limit.on[t]);
  return all;
}

// Blocks are powers of two, so the two orders differ by a permutation of an index's bits.
INLINE int loaded_as(int stored) {
  int loaded = 0;
#pragma unroll
  for (int bit = 0; bit < BIT_WEIGHTS.size; ++bit) loaded += (stored >> bit & 1) * BIT_WEIGHTS[bit];
  return loaded;
}

// `convert(value, channel, target offset)` gives what is rounded and stored.
template <class Convert>
INLINE void move(const Source* source, Result* target, const Route& route, Convert convert) {
  const Index first = Index(blockIdx.x) * (THREADS * REPEATS) + threadIdx.x;
  Place<TRACKS> blocks[REPEATS];
  Packed<Source, LOAD_WIDTH> loaded[REPEATS][LOADS] = {};
#pragma unroll
  for (int r = 0; r < REPEATS; ++r) {
    blocks[r] = route.walk(first + r * THREADS);
#pragma unroll
    for (int l = 0; l < LOADS; ++l)
      if ((first + r * THREADS < route.walk.count) & inside<BOUNDS>(route, blocks[r], route.loads[l]))
        loaded[r][l].load(source + (blocks[r].on[SOURCE] + route.loads[l].on[SOURCE]));
  }
#pragma unroll
  for (int r = 0; r < REPEATS; ++r) {
#pragma unroll
    for (int s = 0; s < STORES; ++s) {
      if (first + r * THREADS >= route.walk.count) continue;
      if (!inside<SKIP_BOUNDS>(route, blocks[r], route.stores[s])) continue;
      const Index offset = blocks[r].on[TARGET] + route.stores[s].on[TARGET];
      const Index channel = blocks[r].on[CHANNEL] + route.stores[s].on[CHANNEL];
      using Value = decltype(convert(Source{}, 0, offset));
      Vector<Value, STORE_WIDTH> values;
#pragma unroll
      for (int i = 0; i < STORE_WIDTH; ++i) {
        const int element = loaded_as(s * STORE_WIDTH + i);
        const Source value = loaded[r][element / LOAD_WIDTH][element % LOAD_WIDTH];
        values.at[i] = convert(value, channel + route.channels[i], offset + i);
      }
      if constexpr (same_type<Value, Result>) store_vector(target + offset, values);
      else store_vector(target + offset, narrow_all<Result>(values.at));
    }
  }
}
