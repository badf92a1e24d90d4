// A transposition into rows that do not start on sector boundaries: odd planes, three channels.
// realign.py lays it out. L2 is slow to take parts of sectors, so a block's tile passes through
// shared memory and leaves in whole ones.
//
// A tile is a run of positions of several rows. Each row's share starts at the sector boundary
// before the run, so a halo of one sector is loaded too. Short rows that adjoin are taken whole,
// and stored as one.

constexpr int POSITION = 3, ROW = 4, SLOT = 5;  // further tracks

template <int PART> struct Realignment {
  static constexpr int LOAD_WIDTH = LOAD_WIDTHS[PART], STORE_WIDTH = 16 / sizeof(Result);
  static constexpr int IN_FLIGHT = LOAD_WIDTH * sizeof(Source) < 16 ? 10 : 5;

  Walk<RANKS[PART], 6> tiles;
  Walk<3, 6> loads;
  Walk<2, 6> stores, elements;
  Place<6> start;
  Index length, rows, joined_rows, halo;

  // Elements since the last multiple of BYTES.
  template <int BYTES> static INLINE int past(const Result* address) {
    return uint32(uint64(address)) % BYTES / sizeof(Result);
  }

  template <class Convert>
  INLINE void move(const Source* source, Result* target, int number, Convert convert) const {
    __shared__ Vector<Source, 16> stage[STAGE_BYTES / 16 / sizeof(Source)];
    Place<6> tile = tiles(number);
#pragma unroll
    for (int t = 0; t < 6; ++t) tile.on[t] += start.on[t];
    // Slots are aligned wherever their targets are.
    Source* const slots = reinterpret_cast<Source*>(stage) + past<16>(target + tile.on[TARGET]);

#pragma unroll 1
    for (int first = threadIdx.x; first < loads.count; first += THREADS * IN_FLIGHT) {
      Packed<Source, LOAD_WIDTH> loaded[IN_FLIGHT] = {};
      int places[IN_FLIGHT];
#pragma unroll
      for (int l = 0; l < IN_FLIGHT; ++l) {
        const auto [at] = loads(min(first + l * THREADS, int(loads.count) - 1));
        const Index position = tile.on[POSITION] + at[POSITION];
        const bool exists = first + l * THREADS < loads.count & position >= 0 & position < length &
                            tile.on[ROW] + at[ROW] < rows;
        places[l] = exists ? at[SLOT] : -1;
        if (exists) loaded[l].load(source + (tile.on[SOURCE] + at[SOURCE]));
      }
      const int pitch = elements.axes[0].size;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT * LOAD_WIDTH; ++i) {
        const int l = i / LOAD_WIDTH, row = i % LOAD_WIDTH;
        if (places[l] >= 0) slots[places[l] + row * pitch] = loaded[l][row];
      }
    }
    __syncthreads();

#pragma unroll 1
    for (int store = threadIdx.x; store < stores.count; store += THREADS) {
      const Place<6> at = stores(store);
      const Index row = tile.on[TARGET] + at.on[TARGET];
      const int first = halo + at.on[POSITION] - past<32>(target + row);
      const Index begin = -tile.on[POSITION];
      const Index end = begin + min(joined_rows, rows - tile.on[ROW] - at.on[ROW]) * length;
      const Source* const staged = slots + int(at.on[SLOT]);
      const auto converted = [&](Source value, int i) {
        return convert(value, tile.on[CHANNEL] + at.on[CHANNEL] + elements(i).on[CHANNEL], row + i);
      };
      if (first >= begin && first + STORE_WIDTH <= end) {
        Packed<Source, STORE_WIDTH> values;
        values.load(staged + first);
        Vector<decltype(converted(Source{}, 0)), STORE_WIDTH> results;
#pragma unroll
        for (int i = 0; i < STORE_WIDTH; ++i) results.at[i] = converted(values[i], first + i);
        store_rounded(target + (row + first), results);
      } else {
#pragma unroll 1
        for (int i = max(Index(first), begin); i < min(Index(first + STORE_WIDTH), end); ++i)
          target[row + i] = narrow<Result>(converted(staged[i], i));
      }
    }
  }
};
