// A flat index as a position in an array whose shape is given at run time, so that one compiled
// kernel serves many shapes. walk.py packs it.

// Each track is a linear function of the coordinates, such as a tensor's offset.
template <int TRACKS> struct Place { Index on[TRACKS]; };

template <int RANK, int TRACKS> struct Walk {
  Index count;
  struct { Index size, multiplier, shift, step[TRACKS]; } axes[RANK];  // fastest first

  INLINE Place<TRACKS> operator()(Index index) const {
    Place<TRACKS> place = {};
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      Index rest = 0;
      if (a < RANK - 1) {
        if (sizeof(Index) == 8 && !axes[a].multiplier) rest = index / axes[a].size;
        else rest = uint64(uint32(index)) * uint32(axes[a].multiplier) >> axes[a].shift;
      }
#pragma unroll
      for (int t = 0; t < TRACKS; ++t)
        place.on[t] += (index - rest * axes[a].size) * axes[a].step[t];
      index = rest;
    }
    return place;
  }
};
