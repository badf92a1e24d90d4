// Vectors of narrow elements that are sure to move in one access.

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
