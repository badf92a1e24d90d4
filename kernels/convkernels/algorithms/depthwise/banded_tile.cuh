// Tiles on the tensor cores, for 16-bit tensors.
//
// The unit is an octet: 8 columns of a channel, or with a VECTOR of channels 4 columns of two, so
// that where it can a register holds two neighbours in memory. A row of the window is a banded
// matrix from the source's octets to one of the result's: a stride makes the band steeper, and a
// dilation puts zeros into it. A warp takes 16 tiles, which are the rows of its matrix products,
// and reads each source row once for all the tile rows that it meets. The band's zeros cost little:
// the bound is shared memory, which delivers an octet of 8 tiles a cycle.

#include "sweep.cuh"

constexpr int SEAT_THREADS = 32, WARP_TILES = 16;
// A thread has a register's worth of each octet, and a lane's channels make WORDS octets.
constexpr bool PAIRED = VECTOR > 1;
constexpr int OCTET_CHANNELS = PAIRED ? 2 : 1, OWN_COLUMNS = 2 / OCTET_CHANNELS;
constexpr int WORDS = VECTOR / OCTET_CHANNELS;
constexpr int OCTET_COLUMNS = 4 * OWN_COLUMNS, OCTETS = Width::TILE / OCTET_COLUMNS;
// Channels-first, pairs of columns are read from an even column on.
constexpr int ODD_START = CHANNELS_LAST ? 0 : Width::LEAST & 1;
constexpr int SKIP = SOURCE_GRAIN > 1 ? ODD_START : 0;
// From an octet's first column to its last, in the source.
constexpr int SLOPE = (OCTET_COLUMNS - 1) * Width::UP;
// The source columns that an octet of the tile meets, and the pairs of octets that they fill.
constexpr int BAND = ODD_START + SLOPE + (Width::UNROLL - 1) * Width::DILATION + 1;
constexpr int STRIPS = ceil_div(BAND, 2 * OCTET_COLUMNS);
constexpr int SOURCE_OCTETS = (OCTETS - 1) * Width::UP + 2 * STRIPS;

using Words = Vector<uint32, WORDS>;

INLINE int quad() { return threadIdx.x % 32 / 4; }
INLINE int own_column() { return threadIdx.x % 4 * OWN_COLUMNS; }
constexpr int LAST_OWN_COLUMN = OCTET_COLUMNS - OWN_COLUMNS;

// Whether the tiled tensor has the column that lies `shift` after a thread's first in a tile.
INLINE bool holds_column(const Point& origin, int shift) {
  return LAST_ORIGINS[2] + LAST_OWN_COLUMN + shift < TILED_SIZE[WIDTH] ||
         origin.at[WIDTH] + own_column() + shift < TILED_SIZE[WIDTH];
}

// The two of the warp's tiles that a thread has a share of.
struct Tiles {
  Point origins[2];
  bool exist[2];
};

template <class Work>
INLINE void for_each_tiles(const Seat& seat, const Point& corner, Work work) {
#pragma unroll 1
  for (uint32 start = seat.slot * WARP_TILES; start < BOX_SPOTS; start += SLOTS * WARP_TILES) {
    Tiles tiles;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tiles.exist[half] = find_tile(seat, corner, start + 8 * half + quad(), tiles.origins[half]);
    work(tiles);
  }
}

// A thread's share of an octet, with zeros for its columns that are not valid.
template <int GRAIN, class Tensor>
INLINE Words read_octet(const T* from, bool first_valid, bool last_valid) {
  Words words{};
  if constexpr (GRAIN < OWN_COLUMNS) {
    const T* const last = from + Tensor::step(WIDTH);
    words.at[0] = (first_valid ? from->bits : 0u) | (last_valid ? last->bits : 0u) << 16;
  } else if (first_valid) {
    words = *reinterpret_cast<const Words*>(from);
  }
  return words;
}

// A thread's share of the source rows under one of its tiles.
struct Rows {
  const T* first;
  Height rows;
  bool valid[SOURCE_OCTETS][OWN_COLUMNS];

  INLINE Rows(const T* under, const Patch& patch, bool exists)
      : first(under + (own_column() - SKIP) * Source::step(WIDTH)), rows(patch.rows) {
#pragma unroll
    for (int i = 0; i < OWN_COLUMNS * SOURCE_OCTETS; ++i) {
      const int least = i / OWN_COLUMNS * OCTET_COLUMNS - SKIP + i % OWN_COLUMNS;
      const int greatest = least + LAST_OWN_COLUMN, column = least + own_column();
      const bool inside = (Width::LEAST + least >= 0 && Width::GREATEST + greatest < Width::SIZE) ||
                          uint32(patch.columns.first + column) < Width::SIZE;
      // Columns past the span meet only the band's zeros, but the box may not have them.
      const bool spanned = greatest < Width::SPAN || column < Width::SPAN;
      valid[i / OWN_COLUMNS][i % OWN_COLUMNS] = exists && patch.lands() && inside && spanned;
    }
  }

  INLINE static constexpr bool empty(int octet) {
    const int start = octet * OCTET_COLUMNS - SKIP;
    return start >= Width::SPAN || Width::GREATEST + start + OCTET_COLUMNS <= 0 ||
           Width::LEAST + start >= Width::SIZE;
  }

  INLINE Words read(int row, int octet) const {
    const bool inside = !empty(octet) && rows.inside(row);
    return read_octet<SOURCE_GRAIN, Source>(first + row * Height::SPACING * Source::step(HEIGHT) +
                                                octet * OCTET_COLUMNS * Source::step(WIDTH),
                                            inside && valid[octet][0],
                                            inside && valid[octet][OWN_COLUMNS - 1]);
  }
};

// A product's operands must lie in consecutive registers. If one is needed in another place too, or
// is a constant, the assembler copies it for every product anew. These give a value of its own
// instead, for one instruction that it cannot see through: gridDim.z is always 1.
INLINE uint32 left_copy(uint32 word) { return word & -gridDim.z; }
INLINE uint32 right_copy(uint32 word) { return word * gridDim.z; }
INLINE uint32 zero_beside(uint32 word) { return word & (gridDim.z - 1); }

// Left to itself, the assembler starts all of a tile's reads before its first product, and spills
// if they are many. A branch before each row stops it, and spares the rows in the padding. But rows
// then cannot overlap, which a narrow band needs more.
constexpr bool ROW_BRANCHES = STAGES > 0 && BAND >= 16 && Height::SPAN * SOURCE_OCTETS > 64;

// For each source row in turn this calls begin(row), and then for all its products
// product(tile row, octet, tap row, strip, word, the strip of 16 tiles, or its TRANSPOSE).
template <bool TRANSPOSE, class Begin, class Product>
INLINE void sweep(const Rows& low, const Rows& high, Begin begin, Product product) {
#pragma unroll
  for (int row = 0; row < Height::SPAN; ++row) {
    begin(row);
    if (Height::never_inside(row)) continue;
    if (ROW_BRANCHES && !__any_sync(~0u, low.rows.inside(row) || high.rows.inside(row))) continue;
    Words octets[SOURCE_OCTETS][2];
#pragma unroll
    for (int i = 0; i < 2 * SOURCE_OCTETS; ++i) {
      Words& words = octets[i / 2][i % 2] = (i % 2 ? high : low).read(row, i / 2);
#pragma unroll
      for (int word = 0; word < WORDS; ++word)
        if (TRANSPOSE && !Rows::empty(i / 2)) words.at[word] = transpose_matrix(words.at[word]);
    }
#pragma unroll
    for (int k = 0; k < STRIPS * OCTETS * WORDS; ++k) {
      const int word = k % WORDS, octet = k / WORDS % OCTETS, strip = k / WORDS / OCTETS;
      const int left = octet * Width::UP + 2 * strip, right = left + 1;
      if (Rows::empty(left) && Rows::empty(right)) continue;
      constexpr bool INTERLEAVED = WORDS > 1 && !TRANSPOSE;
      // With an even stride, an octet is always on the same side of its strips.
      constexpr bool BOTH_SIDES = OCTETS > 1 && Width::UP % 2;
      uint32 matrix[4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32 a = octets[left][half].at[word], b = octets[right][half].at[word];
        matrix[TRANSPOSE ? 2 * half : half] = Rows::empty(left) ? zero_beside(b)
                                              : INTERLEAVED     ? left_copy(a)
                                                                : a;
        matrix[TRANSPOSE ? 2 * half + 1 : half + 2] = Rows::empty(right)          ? zero_beside(a)
                                                      : INTERLEAVED || BOTH_SIDES ? right_copy(b)
                                                                                  : b;
      }
#pragma unroll
      for (int i = 0; i < Height::TILE; ++i)
        if (Height::tap(i, row) >= 0) product(i, octet, Height::tap(i, row), strip, word, matrix);
    }
  }
}
