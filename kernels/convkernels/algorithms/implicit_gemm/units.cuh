// Shared memory is addressed in units: 16 bytes of consecutive channels, one row of an ldmatrix.

#include "../../steps/packed.cuh"
#include "warpgroup.cuh"

using Offset = Either<WIDE, int64, int>;
using Unit = Vector<uint32, 4>;
constexpr int PER_UNIT = 16 / sizeof(Element), PER_WORD = 4 / sizeof(Element);

// A block has WORKERS threads that multiply, and may have LOADERS more that only fill the stages.
constexpr int THREADS = WORKERS + LOADERS, MOVERS = LOADERS ? LOADERS : WORKERS;
INLINE int mover() { return opaque(threadIdx.x) - (THREADS - MOVERS); }

// Takes a mixed-radix number apart, fastest digit first.
struct Digits {
  uint32 rest;

  template <int BASE> INLINE int next() {
    const int digit = rest % BASE;
    rest /= BASE;
    return digit;
  }
};

// Consecutive elements on their way through registers, or zeros. Nothing touches them between the
// load and `pack`, so that many loads are in flight at once.
template <int COUNT> struct Run : Packed<Element, COUNT> {
  INLINE void read(const Element* source, bool valid) {
    this->words = {};
    if (valid) this->load(source);
  }
};

// An element: the word that holds it, and which of that word's it is.
struct Held { uint32 word; int slot; };

template <int COUNT> INLINE Held element_of(const Run<COUNT>& run, int index) {
  return {run.words.at[index / PER_WORD], index % PER_WORD};
}

// A unit of the elements `element(0)` and on.
template <class Pick> INLINE Unit pack(Pick element) {
  const auto pair = [&](int first) {
    const Held low = element(first), high = element(first + 1);
    const int halves = 0x5410 + 0x22 * low.slot + 0x2200 * high.slot;
    const int bytes = 0x40 + low.slot + 0x10 * high.slot;
    return __byte_perm(low.word, high.word, PER_WORD == 2 ? halves : bytes);
  };
  Unit unit;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (PER_WORD == 1) unit.at[i] = element(i).word;
    else if constexpr (PER_WORD == 2) unit.at[i] = pair(2 * i);
    else unit.at[i] = __byte_perm(pair(4 * i), pair(4 * i + 2), 0x5410);
  }
  return unit;
}

template <class T, int ROWS, int COLUMNS> INLINE void clear(T (&sums)[ROWS][COLUMNS][4]) {
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS * 4; ++i) sums[i / 4 / COLUMNS][i / 4 % COLUMNS][i % 4] = 0;
}

// The column tiles of a step, `pitch` units apart. `row` is this lane's, of the first tile.
template <bool TRANSPOSE, int TILES>
INLINE void read_columns(uint32 (&b)[TILES][2], uint32 row, int pitch) {
#pragma unroll
  for (int j = 0; j + 1 < TILES; j += 2) {
    uint32 two[4];
    load_matrices<TRANSPOSE>(two, row + (threadIdx.x & 16) * pitch + 16 * j * pitch);
    b[j][0] = two[0], b[j][1] = two[1], b[j + 1][0] = two[2], b[j + 1][1] = two[3];
  }
  if constexpr (TILES % 2) load_matrices<TRANSPOSE>(b[TILES - 1], row + 16 * (TILES - 1) * pitch);
}

template <int N> INLINE void round_operand(uint32 (&words)[N]) {
  if constexpr (same_type<Element, float32>) {
#pragma unroll
    for (int i = 0; i < N; ++i) words[i] = round_for_tf32(words[i]);
  }
}
