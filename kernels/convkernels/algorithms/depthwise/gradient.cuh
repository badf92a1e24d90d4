// The kernel for the filter gradient, whose tiles are of y; x is the source. A .cu file includes
// this after its kind of tile and its `Sums`, and defines the two functions declared here.
//
// A seat owns one chunk of the window for its channels, and keeps those sums in registers over all
// its tiles in all its block's boxes. The block then adds up its slots in a fixed order, and writes
// a partial filter for its split. Each channel here is a pair of an x and a y channel.

using Tiled = BOX(T, TILED);

// Sums are counted by a chunk's taps, and after them comes that of y itself: the bias gradient.
constexpr int CHUNK_TAPS = Height::UNROLL * Width::UNROLL;
constexpr int SUMS = (CHUNK_TAPS + SUMS_Y) * VECTOR;

// One box's work for one seat.
struct Task {
  Seat seat;
  Chunk chunk;
  Point corner;
  Source x_box;
  Tiled y_box;
  const T *x, *y;
  char* stage;

  INLINE const T* under(const Point& origin, const Patch& patch) const {
    return x_box.element(x, stage, patch.first(origin.at[BATCH], seat.channel / Y_PER_GROUP));
  }

  INLINE const T* tile(Point origin) const {
    origin.at[CHANNEL] = seat.channel / X_PER_GROUP;
    return y_box.element(y, stage + Source::SHARED_BYTES, origin);
  }
};

#include "bias.cuh"

constexpr uint32 SEAT_PITCH = THREADS / SEAT_THREADS + 1;

INLINE void add_tiles(Sums& sums, const Task& task);
// Puts ROUND of the seat's sums, from the `first` on, at every SEAT_PITCH-th float.
INLINE void hand_in(const Sums& sums, int first, float* to);

// Calls write(group, lane, index, total) with each of the sums, added up over the block's slots.
// TEAM threads share the adding of each.
template <class Write>
INLINE void add_up_slots(const Sums& sums, Write write) {
  float* const shared = shared_memory<float>();
#pragma unroll
  for (int first = 0; first < SUMS; first += ROUND) {
    const uint32 count = min(ROUND, SUMS - first);
    __syncthreads();
    hand_in(sums, first, shared + threadIdx.x / SEAT_THREADS);
    __syncthreads();
#pragma unroll 1
    for (uint32 start = 0; start < count * GROUPS * LANES; start += THREADS / TEAM) {
      const uint32 job = start + threadIdx.x / TEAM, member = threadIdx.x % TEAM;
      const uint32 index = job % count, lane = job / count % LANES, group = job / count / LANES;
      const float* const from =
          shared + index * SEAT_PITCH + group * LANES * SLOTS + lane * (CHANNELS_LAST ? 1 : SLOTS);
      float total = 0;
      if (group < GROUPS) {
#pragma unroll 8
        for (uint32 slot = member; slot < SLOTS; slot += TEAM)
          total += from[slot * (CHANNELS_LAST ? LANES : 1)];
      }
#pragma unroll
      for (int distance = TEAM / 2; distance; distance /= 2)
        total += __shfl_xor_sync(~0u, total, distance);
      if (group < GROUPS && member == 0) write(group, lane, first + index, total);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    depthwise_gradient(const T* __restrict__ x, const T* __restrict__ y, Result* __restrict__ w,
                       Bias* __restrict__ grad_bias, int64 w_split_stride,
                       int64 bias_split_stride) {
  const Seat seat = Seat::of(threadIdx.x / SEAT_THREADS);
  const uint32 first_chunk = GROUPS < CHUNKS ? blockIdx.y * GROUPS : 0;
  const bool works = seat.group < GROUPS && first_chunk + seat.group < CHUNKS && seat.has_channel();
  const Chunk chunk = Chunk::of(first_chunk + seat.group);
  const int first_x = seat.first_channel / Y_PER_GROUP, first_y = seat.first_channel / X_PER_GROUP;
  Sums sums = {};
  BiasGradient bias(seat.first_channel);
  grad_bias += seat.split * bias_split_stride;

  const auto fetch = [&](uint32 box, char* stage) {
    const Point corner = box_corner(box, first_y);
    source_box(corner, first_x).fetch(x, stage);
    Tiled::inside(corner).fetch(y, stage + Source::SHARED_BYTES);
  };
  for_each_box<Source::SHARED_BYTES + Tiled::SHARED_BYTES>(
      seat, fetch, [] {},
      [&](uint32 box, char* stage) {
        const Point corner = box_corner(box, first_y);
        const Task task{seat, chunk, corner, source_box(corner, first_x), Tiled::inside(corner),
                        x,    y,     stage};
        if (works) add_tiles(sums, task);
        if constexpr (SHARES_BIAS) bias.take_share(task, grad_bias);
      });

  if constexpr (SHARES_BIAS && !FULL_BIAS) bias.write_sums(grad_bias);
  add_up_slots(sums, [&](uint32 group, uint32 lane, uint32 index, float total) {
    const uint32 pair = seat.first_channel + lane * VECTOR + index % VECTOR, tap = index / VECTOR;
    const Chunk owner = Chunk::of(first_chunk + group);
    const uint32 row = owner.row * Height::UNROLL + tap / Width::UNROLL;
    const uint32 column = owner.column * Width::UNROLL + tap % Width::UNROLL;
    if (pair >= CHANNELS || first_chunk + group >= CHUNKS) return;
    if (SUMS_Y && tap == CHUNK_TAPS) {
      if (first_chunk + group == 0 && pair % X_PER_GROUP == 0)
        grad_bias[pair / X_PER_GROUP] = narrow<Bias>(total);
    } else if (row < Height::WINDOW && column < Width::WINDOW) {
      w[seat.split * w_split_stride + filter_offset(pair, owner.depth, row, column)] =
          narrow<Result>(total);
    }
  });
}
