// A tile in one thread's registers, and plain FMAs. Each source element is read and widened once
// for all the terms that it has in the tile.

#include "sweep.cuh"

constexpr int SEAT_THREADS = 1;

// Calls work(origin) for each of this thread's tiles in a box.
template <class Work>
INLINE void for_each_tile(const Seat& seat, const Point& corner, Work work) {
#pragma unroll 1
  for (uint32 start = 0; start < BOX_SPOTS; start += SLOTS) {
    Point origin;
    if (find_tile(seat, corner, start + seat.slot, origin)) work(origin);
  }
}

// N neighbouring elements in one access, or zeros.
template <int N>
INLINE void read(const T* from, bool valid, float* values) {
  if constexpr (sizeof(T) == 2 && N > 1) {
    Vector<uint32, N / 2> pairs{};
    if (valid) pairs = *reinterpret_cast<const Vector<uint32, N / 2>*>(from);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32 pair = pairs.at[i / 2];
      if (same_type<T, bfloat16>)
        values[i] = __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
      else values[i] = float16_to_float(i % 2 ? pair >> 16 : pair);
    }
  } else if constexpr (same_type<T, bfloat16>) {
    values[0] = valid ? widen(*from) : 0.f;
  } else {
    Vector<T, N> elements{};
    if (valid) elements = *reinterpret_cast<const Vector<T, N>*>(from);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = widen(elements.at[i]);
  }
}

// One chunk of the window over one tile. `source` points at the element under the first position's
// first tap. For each source row in turn this calls begin(row), and then, if the row exists,
// term(tile row, tile column, tap row, tap column, the source's VECTOR values) for all its terms.
template <class Begin, class Term>
INLINE void sweep(const T* source, const Patch& patch, Begin begin, Term term) {
  // Channels-first rows are read SOURCE_GRAIN columns at a time, from an aligned column on.
  constexpr int SKIP = Width::LEAST - floor_div(Width::LEAST, SOURCE_GRAIN) * SOURCE_GRAIN;
  constexpr int READS = ceil_div(SKIP + Width::SPAN, SOURCE_GRAIN);
  constexpr auto DOWN_A_ROW = Height::SPACING * Source::step(HEIGHT);
  constexpr auto ALONG_A_ROW = Width::SPACING * Source::step(WIDTH);
#pragma unroll
  for (int row = 0; row < Height::SPAN; ++row) {
    begin(row);
    if (Height::never_inside(row)) continue;
    // Reads from global memory must not wait for a branch, so a missing row is read as zeros.
    const bool exists = patch.rows.inside(row);
    if (STAGES > 0 && !exists) continue;
    float values[READS * SOURCE_GRAIN * VECTOR];
#pragma unroll
    for (int i = 0; i < READS; ++i) {
      const int column = i * SOURCE_GRAIN - SKIP;
      read<SOURCE_GRAIN * VECTOR>(source + row * DOWN_A_ROW + column * ALONG_A_ROW,
                                  exists && patch.columns.inside(column),
                                  values + i * SOURCE_GRAIN * VECTOR);
    }
#pragma unroll
    for (int i = 0; i < Height::TILE; ++i) {
      const int tap_row = Height::tap(i, row);
      if (tap_row < 0) continue;
#pragma unroll
      for (int tap = 0; tap < Width::UNROLL; ++tap) {
#pragma unroll
        for (int j = 0; j < Width::TILE; ++j) {
          const int column = Width::meets(j, tap);
          if (column >= 0 && !Width::never_inside(column))
            term(i, j, tap_row, tap, values + (SKIP + column) * VECTOR);
        }
      }
    }
  }
}
