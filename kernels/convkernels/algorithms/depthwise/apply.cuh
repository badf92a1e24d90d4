// The kernel for the forward op and the data gradient, whose tiles are the result's sums. A .cu
// file includes this after its kind of tile, and defines the two functions declared here.

#include "epilogue.cuh"

using Tiled = BOX(Result, TILED);

// One box's work for one seat.
struct Task {
  Seat seat;
  Point corner;
  Source from;
  Tiled to;
  const T *source, *w;
  Result* result;
  char *source_copy, *result_copy;
  // The lane's, FILTER_PITCH words in all. That is none if they are too large to be staged.
  const uint32* filters;
  Epilogue epilogue;

  // A tile is summed in FAN_IN * CHUNKS steps.
  INLINE static Chunk chunk(uint32 step) { return Chunk::of(FAN_IN > 1 ? step % CHUNKS : step); }

  INLINE const T* under(const Point& origin, const Patch& patch, uint32 step) const {
    const int channel = seat.channel / FAN_OUT * FAN_IN + (FAN_IN > 1 ? step / CHUNKS : 0);
    return from.element(source, source_copy, patch.first(origin.at[BATCH], channel));
  }

  // Writes N sums that are neighbours in memory, at a position counted from `origin`.
  template <int N>
  INLINE void write(const Point& origin, int i, int j, const float* sums) const {
    const int row = i * Height::SPACING, column = j * Width::SPACING;
    const Offset offset = Tiled::offset(origin) + Offset(row) * TILED_STRIDE[HEIGHT] +
                          Offset(column) * TILED_STRIDE[WIDTH];
    float values[N];
#pragma unroll
    for (int k = 0; k < N; ++k)
      values[k] = epilogue(sums[k], origin.at[CHANNEL] + k % VECTOR, offset + k);
    Result* const first = to.element(result, result_copy, origin);
    *reinterpret_cast<Vector<Result, N>*>(first + row * Tiled::step(HEIGHT) +
                                          column * Tiled::step(WIDTH)) = narrow_all<Result>(values);
  }
};

INLINE void stage_filters(const T* w, uint32* filters, int first_channel);
INLINE void apply_filters(const Task& task);

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    depthwise_apply(const T* __restrict__ source, const T* __restrict__ w,
                    Result* __restrict__ result, EPILOGUE_PARAMETERS) {
  const Seat seat = Seat::of(threadIdx.x / SEAT_THREADS);
  char* const result_copy = shared_memory<char>() + STAGES * Source::SHARED_BYTES;
  uint32* const filters = reinterpret_cast<uint32*>(result_copy + Tiled::SHARED_BYTES);
  const int first_source = seat.first_channel / FAN_OUT * FAN_IN;

  const auto fetch = [&](uint32 box, char* stage) {
    source_box(box_corner(box, 0), first_source).fetch(source, stage);
  };
  const auto prepare = [&] {
    if constexpr (FILTER_PITCH) stage_filters(w, filters, seat.first_channel);
  };
  for_each_box<Source::SHARED_BYTES>(seat, fetch, prepare, [&](uint32 box, char* stage) {
    const Point corner = box_corner(box, seat.first_channel);
    const Task task{seat,
                    corner,
                    source_box(corner, first_source),
                    Tiled::at(corner),
                    source,
                    w,
                    result,
                    stage,
                    result_copy,
                    filters + seat.lane * FILTER_PITCH,
                    {bias, residual, scales}};
    if (seat.group == 0 && seat.has_channel()) apply_filters(task);
    if constexpr (TILED_STAGED) {
      __syncthreads();
      task.to.store(result, result_copy);
      if constexpr (STAGES == 0) __syncthreads();
    }
  });
}
