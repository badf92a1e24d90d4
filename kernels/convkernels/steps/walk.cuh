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
        if constexpr (sizeof(Index) == 8) rest = index / axes[a].size;
        else rest = uint64(uint32(index)) * uint32(axes[a].multiplier) >> axes[a].shift;
      }
#pragma unroll
      for (int t = 0; t < TRACKS; ++t) place.on[t] += (index - rest * axes[a].size) * axes[a].step[t];
      index = rest;
    }
    return place;
  }
};

// N elements as the words that one access moves. They are unpacked only where they are used: next
// to a conditional load, unpacking would make it wait before the next load could start.
template <class T, int N> struct Packed {
  static constexpr int BYTES = sizeof(T) * N;
  using Access = Either<BYTES == 1, unsigned char,
                        Either<BYTES == 2, unsigned short, Vector<uint32, (BYTES + 3) / 4>>>;
  Vector<uint32, (BYTES + 3) / 4> words;

  INLINE void load(const T* address) {
    if constexpr (BYTES < 4) words.at[0] = *reinterpret_cast<const Access*>(address);
    else words = *reinterpret_cast<const Access*>(address);
  }

  INLINE T operator[](int index) const {
    const uint32 bits = words.at[index * sizeof(T) / 4] >> index * sizeof(T) % 4 * 8;
    T element;
    memcpy(&element, &bits, sizeof element);
    return element;
  }
};

template <class T, int N> INLINE void store_vector(T* address, const Vector<T, N>& vector) {
  typename Packed<T, N>::Access access;
  memcpy(&access, &vector, sizeof vector);
  *reinterpret_cast<decltype(access)*>(address) = access;
}
