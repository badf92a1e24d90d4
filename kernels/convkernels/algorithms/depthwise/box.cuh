// A box is the part of a tensor that a block works on at one time. boxes.py lays it out.
//
// A box moves between global and shared memory in aligned pieces of 16 bytes, whatever the sizes:
// its copy has every element at the same address modulo 16 as the tensor has, so the pieces that
// cover a contiguous run of it line up on both sides. There is no zero padding in it.

#include "hardware.cuh"

enum { BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, AXES };

struct Point {
  int at[AXES];
};

// The axes from the slowest in memory to the fastest.
INLINE constexpr int axis_at(int place) {
  return !CHANNELS_LAST || place == 0 ? place : place == AXES - 1 ? CHANNEL : place + 1;
}

using Offset = Either<WIDE_OFFSETS, int64, int>;

// Size and Stride describe the tensor, Extent and Pitch the box's copy. The axes from place RUN on
// are contiguous in both. ALIGNED: every run starts and ends on 16 bytes. Unless STAGED, the box
// is read where it lies.
template <class T, class Size, class Stride, class Extent, class Pitch, int RUN, bool ALIGNED,
          int BYTES, bool STAGED>
struct Box {
  using Step = Either<STAGED, int, Offset>;
  static constexpr int SHARED_BYTES = STAGED ? BYTES : 0;
  static constexpr int PIECE = 16 / sizeof(T);
  static constexpr int RUN_AXIS = axis_at(RUN);
  static constexpr int RUN_STEP = Pitch{}[RUN_AXIS];
  static constexpr int PIECES =
      ceil_div(Extent{}[RUN_AXIS] * RUN_STEP + (ALIGNED ? 0 : PIECE - 1), PIECE);

  Point corner;
  int64 corner_offset;

  INLINE static constexpr Step step(int axis) { return STAGED ? Pitch{}[axis] : Stride{}[axis]; }

  template <class Index = Offset>
  INLINE static Index offset(const Point& point) {
    Index total = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) total += Index(point.at[axis]) * Index(Stride{}[axis]);
    return total;
  }

  INLINE static Box at(const Point& corner) { return {corner, offset<int64>(corner)}; }

  // The box nearest to `corner` that lies inside the tensor, so that its copy checks no bounds.
  INLINE static Box inside(Point corner) {
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis)
      corner.at[axis] = max(0, min(corner.at[axis], Size{}[axis] - Extent{}[axis]));
    return at(corner);
  }

  template <class U>
  INLINE U* element(U* tensor, char* shared, const Point& point) const {
    if constexpr (!STAGED) return tensor + offset(point);
    int index = skew(tensor + corner_offset);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis)
      index += (point.at[axis] - corner.at[axis]) * Pitch{}[axis];
    return reinterpret_cast<U*>(shared) + index;
  }

  // Starts the copy to shared memory, for a box made by `inside`.
  INLINE void fetch(const T* tensor, char* shared) const {
    // One thread walks along this axis with constant offsets, and pays for indexing only once.
    constexpr int WALK = axis_at(2), LENGTH = Extent{}[RUN_AXIS] * RUN_STEP;
    constexpr int64 STRIDE = Stride{}[WALK];
    constexpr bool WALKS = RUN > 2 && STRIDE % PIECE == 0 && Extent{}[WALK] <= 80;
    constexpr int STEPS = WALKS ? Extent{}[WALK] : 1;
    // A piece may reach past its run, but never past either end of the tensor.
    constexpr int64 LAST = reach(Size{}) + 1 - PIECE, LAST_CORNER = LAST - 1 - reach(Extent{});
    const bool at_an_end = !ALIGNED && (corner_offset < PIECE || corner_offset > LAST_CORNER);

    const auto walk = [&](const T* from, T* to, int at, const Point&) {
      if (!ALIGNED && at >= LENGTH) return;
      if (!at_an_end || (from >= tensor && from - tensor + (STEPS - 1) * STRIDE <= LAST)) {
#pragma unroll
        for (int i = 0; i < STEPS; ++i) copy_async<16>(to + i * Pitch{}[WALK], from + i * STRIDE);
        return;
      }
#pragma unroll 1
      for (int i = 0; i < STEPS; ++i, to += Pitch{}[WALK], from += STRIDE) {
        const int64 position = from - tensor;
        const int inside = PIECE + min(LAST - max(position, 0LL), 0LL);
        if (position >= 0 && position <= LAST) copy_async<16>(to, from);
        else copy_part(to, from, min(position, 0LL), inside);
      }
    };
    for_each_piece<WALKS ? WALK : -1>(tensor, shared, walk);
  }

  // Copies the part of the box that lies inside the tensor out of shared memory.
  INLINE void store(T* tensor, char* shared) const {
    const int length = count(RUN_AXIS) * RUN_STEP;
    for_each_piece<-1>(tensor, shared, [&](T* to, const T* from, int at, const Point& run) {
      bool exists = at < length;
#pragma unroll
      for (int place = 0; place < RUN; ++place)
        exists &= run.at[axis_at(place)] < count(axis_at(place));
      if (!exists) return;
      if (ALIGNED || (at >= 0 && at + PIECE <= length))
        *reinterpret_cast<Vector<uint32, 4>*>(to) =
            *reinterpret_cast<const Vector<uint32, 4>*>(from);
      else copy_part(to, from, at, length);
    });
  }

 private:
  INLINE static int skew(const T* address) {
    return ALIGNED ? 0 : uint32(uint64(address)) % 16 / sizeof(T);
  }

  INLINE int count(int axis) const {
    if (Size{}[axis] % Extent{}[axis] == 0) return Extent{}[axis];
    return min(Extent{}[axis], Size{}[axis] - corner.at[axis]);
  }

  template <class Shape>
  INLINE static constexpr int64 reach(Shape shape) {
    int64 total = 0;
    for (int axis = 0; axis < AXES; ++axis) total += int64(shape[axis] - 1) * Stride{}[axis];
    return total;
  }

  INLINE static constexpr int runs(int skipped_axis) {
    int total = 1;
    for (int place = 0; place < RUN; ++place)
      if (axis_at(place) != skipped_axis) total *= Extent{}[axis_at(place)];
    return total;
  }

  // The elements of a piece that starts `at` elements into a run, as far as they are in the run.
  INLINE static void copy_part(T* to, const T* from, int at, int length) {
    Vector<T, PIECE> values;
#pragma unroll
    for (int i = 0; i < PIECE; ++i)
      if (uint32(at + i) < length) values.at[i] = from[i];
#pragma unroll
    for (int i = 0; i < PIECE; ++i)
      if (uint32(at + i) < length) to[i] = values.at[i];
  }

  // Calls move(global, shared, position in the run, the run's place in the box).
  template <int SKIPPED_AXIS, class U, class Move>
  INLINE void for_each_piece(U* tensor, char* shared, Move move) const {
    constexpr uint32 UNITS = runs(SKIPPED_AXIS) * PIECES;
    U* const first = tensor + corner_offset;
    T* const copy = reinterpret_cast<T*>(shared) + skew(first);
#pragma unroll(SKIPPED_AXIS < 0 ? 2 : 1)
    for (uint32 start = 0; start < UNITS; start += THREADS) {
      const uint32 unit = start + threadIdx.x;
      if (UNITS % THREADS && unit >= UNITS) break;
      Point run{};
      uint32 rest = unit / PIECES;
      int index = 0;
#pragma unroll
      for (int place = RUN - 1; place >= 0; --place) {
        const int axis = axis_at(place);
        if (axis == SKIPPED_AXIS) continue;
        run.at[axis] = place ? rest % Extent{}[axis] : Extent{}[axis] > 1 ? rest : 0;
        rest /= Extent{}[axis];
        index += run.at[axis] * Pitch{}[axis];
      }
      U* const global = first + offset(run);
      const int at = int(unit % PIECES) * PIECE - skew(global);
      move(global + at, copy + index + at, at, run);
    }
  }
};

// The box whose constants start with NAME.
#define BOX(T, NAME)                                                              \
  Box<T, decltype(NAME##_SIZE), decltype(NAME##_STRIDE), decltype(NAME##_EXTENT), \
      decltype(NAME##_PITCH), NAME##_RUN, NAME##_ALIGNED, NAME##_BYTES, NAME##_STAGED>
