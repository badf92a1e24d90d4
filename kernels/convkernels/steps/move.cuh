// Moves one strided array to another, bound by memory bandwidth. move.py lays out the route.
//
// A thread takes a block of up to 64 elements: it loads vectors that are contiguous in the source
// and stores vectors that are contiguous in the target. Where those run along different axes the
// block is transposed in registers, and a warp covers a tile that fills whole sectors on each side.
// realign.cuh takes over where the target's rows do not start on sector boundaries.
//
// A launch can take several routes, so the constants that describe one are tuples.

using Index = Either<WIDE, int64, int>;

#include "packed.cuh"
#include "walk.cuh"

// The tracks. Bounds come last: first those outside which nothing is written, then those outside
// which zero is.
constexpr int SOURCE = 0, TARGET = 1, CHANNEL = 2, BOUND = 3;
constexpr int BLOCK_BITS = 6;

// Kernels before and after this one go through memory upwards. Going downwards, it finds the end
// of its source still in L2, and leaves the start of its target there.
INLINE int block_number() { return gridDim.x - 1 - blockIdx.x; }

template <class Value, int N>
INLINE void store_rounded(Result* address, const Vector<Value, N>& values) {
  if constexpr (same_type<Value, Result>) store_vector(address, values);
  else store_vector(address, narrow_all<Result>(values.at));
}

template <int PART> struct InRegisters {
  static constexpr int TRACKS = BOUND + BOUNDS[PART], REPEAT = REPEATS[PART];
  static constexpr int LOAD_WIDTH = LOAD_WIDTHS[PART], LOADS = ELEMENTS[PART] / LOAD_WIDTH;
  static constexpr int STORE_WIDTH = STORE_WIDTHS[PART], STORES = ELEMENTS[PART] / STORE_WIDTH;

  Walk<RANKS[PART], TRACKS> walk;
  Place<TRACKS> start, limit, loads[LOADS], stores[STORES];
  Index channels[STORE_WIDTH];

  template <int COUNT>
  INLINE bool inside(const Place<TRACKS>& block, const Place<TRACKS>& vector) const {
    using Unsigned = Either<WIDE, uint64, uint32>;
    bool all = true;
#pragma unroll
    for (int t = BOUND; t < BOUND + COUNT; ++t)
      all &= Unsigned(start.on[t] + block.on[t] + vector.on[t]) < Unsigned(limit.on[t]);
    return all;
  }

  // Blocks are powers of two, so the two orders differ by a permutation of an index's bits.
  static INLINE int loaded_as(int stored) {
    int loaded = 0;
#pragma unroll
    for (int bit = 0; bit < BLOCK_BITS; ++bit)
      loaded += (stored >> bit & 1) * BIT_WEIGHTS[PART * BLOCK_BITS + bit];
    return loaded;
  }

  // `convert(value, channel, target offset)` gives what is rounded and stored.
  template <class Convert>
  INLINE void move(const Source* source, Result* target, int number, Convert convert) const {
    const Index first = Index(number) * (THREADS * REPEAT) + threadIdx.x;
    Place<TRACKS> blocks[REPEAT];
    Packed<Source, LOAD_WIDTH> loaded[REPEAT][LOADS] = {};
#pragma unroll
    for (int r = 0; r < REPEAT; ++r) {
      blocks[r] = walk(first + r * THREADS);
#pragma unroll
      for (int l = 0; l < LOADS; ++l)
        if ((first + r * THREADS < walk.count) & inside<BOUNDS[PART]>(blocks[r], loads[l]))
          loaded[r][l].load(source + (blocks[r].on[SOURCE] + loads[l].on[SOURCE]));
    }
#pragma unroll
    for (int r = 0; r < REPEAT; ++r) {
#pragma unroll
      for (int s = 0; s < STORES; ++s) {
        if (first + r * THREADS >= walk.count) continue;
        if (!inside<SKIP_BOUNDS[PART]>(blocks[r], stores[s])) continue;
        const Index offset = blocks[r].on[TARGET] + stores[s].on[TARGET];
        const Index channel = blocks[r].on[CHANNEL] + stores[s].on[CHANNEL];
        using Value = decltype(convert(Source{}, 0, offset));
        Vector<Value, STORE_WIDTH> values;
#pragma unroll
        for (int i = 0; i < STORE_WIDTH; ++i) {
          const int element = loaded_as(s * STORE_WIDTH + i);
          const Source value = loaded[r][element / LOAD_WIDTH][element % LOAD_WIDTH];
          values.at[i] = convert(value, channel + channels[i], offset + i);
        }
        store_rounded(target + offset, values);
      }
    }
  }
};

#include "realign.cuh"

template <int PART> using Route = Either<REALIGNED[PART], Realignment<PART>, InRegisters<PART>>;
