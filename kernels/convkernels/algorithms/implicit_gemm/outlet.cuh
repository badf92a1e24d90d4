// Takes a tile of sums to the result through shared memory, where it lies in the result's own
// order, so that every store to device memory is as wide and as contiguous as the tensor allows.

#include "epilogue.cuh"

// An epilogue that reads a tensor waits for the second step, where its reads coalesce too.
constexpr bool LATE_EPILOGUE = RESIDUAL || FULL_BIAS;
using Staged = Either<LATE_EPILOGUE, Sum<Element>, Result>;

constexpr int PHASES_D = PHASES[0], PHASES_H = PHASES[1], PHASES_W = PHASES[2];
constexpr int OUT_D = Source::TILE_D * PHASES_D, OUT_H = Source::TILE_H * PHASES_H;
constexpr int OUT_W = Source::TILE_W * PHASES_W;
constexpr int STAGED_PIXEL = PLANAR_RESULT ? 1 : STAGED_PITCH;
constexpr int STAGED_COLUMN = PLANAR_RESULT ? STAGED_PITCH : 1;

// Where a warp's first sum belongs.
struct Outlet {
  Staged* staged;
  int pixel, second, column;  // within the block; its second strip is so many pixels further on
  int group, channel;         // within the layer, and within that group
  Epilogue epilogue;
};

template <int PHASE> INLINE int staged_place(int pixel, int column) {
  if constexpr (PHASES_D * PHASES_H * PHASES_W > 1) {
    Digits digits{uint32(pixel)};
    const int w = digits.next<Source::TILE_W>() * PHASES_W + PHASE % PHASES_W;
    const int h = digits.next<Source::TILE_H>() * PHASES_H + PHASE / PHASES_W % PHASES_H;
    pixel = ((digits.rest * PHASES_D + PHASE / PHASES_W / PHASES_H) * OUT_H + h) * OUT_W + w;
  }
  return pixel * STAGED_PIXEL + column * STAGED_COLUMN;
}

// A lane's two neighbouring channels, of column tile `j`.
INLINE Vector<Staged, 2> finish_pair(const Outlet& outlet, const Sum<Element>* sums, int j) {
  const int group_start = min(outlet.group, Source::GROUPS - 1) * RESULT_CHANNELS;
  Either<LATE_EPILOGUE, Sum<Element>, Real> values[2];
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const int channel = outlet.channel + threadIdx.x % 4 * 2 + 8 * j + e;
    if constexpr (LATE_EPILOGUE) values[e] = sums[e];
    else values[e] = outlet.epilogue(sums[e], group_start + min(channel, RESULT_CHANNELS - 1), 0);
  }
  return narrow_all<Staged>(values);
}

template <int PHASE>
INLINE void stage(const Outlet& outlet, const Sum<Element> (&sums)[ROW_TILES][COLUMN_TILES][4]) {
  constexpr bool OVERHANG = WARP_ROWS * ROW_TILES * 16 > PIXELS;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i) {
    const int pixel = outlet.pixel + TILES_APART * i;
    if constexpr (STORES_MATRICES) {
      if (OVERHANG && pixel >= PIXELS) break;
      const int eight = pixel + lane / 8 % 2 * outlet.second;
      const int column = outlet.column + lane / 16 * 8;
      const int place = PLANAR_RESULT ? staged_place<PHASE>(eight, column + lane % 8)
                                      : staged_place<PHASE>(eight + lane % 8, column);
      const auto word = [&](int j, int half) {
        const Vector<Staged, 2> pair = finish_pair(outlet, sums[i][j] + 2 * half, j);
        uint32 bits;
        memcpy(&bits, &pair, sizeof bits);
        return bits;
      };
#pragma unroll
      for (int j = 0; j < COLUMN_TILES; j += 2) {
        const uint32 row = shared_address(outlet.staged) + 2 * place + 16 * j * STAGED_COLUMN;
        if (j + 1 == COLUMN_TILES) store_matrices<PLANAR_RESULT>(row, {word(j, 0), word(j, 1)});
        else store_matrices<PLANAR_RESULT>(row, {word(j, 0), word(j, 1),
                                                 word(j + 1, 0), word(j + 1, 1)});
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = pixel + outlet.second * half + lane / 4;
        if (OVERHANG && own >= PIXELS) break;
        Staged* const first =
            outlet.staged + staged_place<PHASE>(own, outlet.column + lane % 4 * 2);
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; ++j) {
          const Vector<Staged, 2> pair = finish_pair(outlet, sums[i][j] + 2 * half, j);
          Staged* const target = first + 8 * j * STAGED_COLUMN;
          if constexpr (PLANAR_RESULT) target[0] = pair.at[0], target[STAGED_COLUMN] = pair.at[1];
          else *reinterpret_cast<Vector<Staged, 2>*>(target) = pair;
        }
      }
    }
  }
}

template <class T, int N> INLINE Vector<T, N> unpacked(const Packed<T, N>& packed) {
  Vector<T, N> vector;
  memcpy(&vector, &packed.words, sizeof vector);
  return vector;
}

constexpr int DRAIN_COLUMNS = BLOCK_COLUMNS < RESULT_CHANNELS ? BLOCK_COLUMNS : RESULT_CHANNELS;
constexpr int PIXEL_VECTOR = PLANAR_RESULT ? RESULT_VECTOR : 1;
constexpr int TASK_COLUMNS = PLANAR_RESULT ? DRAIN_RUN : RESULT_VECTOR;
constexpr int TASK_ROWS = PLANAR_RESULT ? 1 : DRAIN_RUN;
constexpr int DRAIN_TASKS = Source::EXTENT_N * OUT_D * OUT_H / TASK_ROWS * OUT_W / PIXEL_VECTOR *
                            BLOCK_GROUPS * DRAIN_COLUMNS / TASK_COLUMNS;
constexpr int SIZE_D = RESULT_SIZE[0], SIZE_H = RESULT_SIZE[1], SIZE_W = RESULT_SIZE[2];
constexpr Offset CHANNEL_STRIDE = RESULT_STRIDE[1], STRIDE_H = RESULT_STRIDE[3];
// From one vector of a run to the next.
constexpr int64 RUN_STRIDE = PLANAR_RESULT ? CHANNEL_STRIDE : STRIDE_H;
constexpr int RUN_PITCH = PLANAR_RESULT ? STAGED_COLUMN : OUT_W * STAGED_PIXEL;

INLINE bool within(int index, int size, int tile) { return size % tile == 0 || index < size; }

// A thread works out a place once, and stores a vector there in each of DRAIN_RUN planes, or rows.
struct DrainTask {
  int place, column, channel, h;
  Offset offset;
  bool inside;

  INLINE DrainTask(int index, Corner corner, int first_channel) {
    constexpr Offset STRIDE_N = RESULT_STRIDE[0], STRIDE_D = RESULT_STRIDE[2];
    constexpr Offset STRIDE_W = RESULT_STRIDE[4];
    Digits digits{uint32(index)};
    int group, w, d;
    const auto take_pixel = [&] {
      w = digits.next<OUT_W / PIXEL_VECTOR>() * PIXEL_VECTOR;
      h = digits.next<OUT_H / TASK_ROWS>() * TASK_ROWS, d = digits.next<OUT_D>();
    };
    const auto take_channel = [&] {
      column = digits.next<DRAIN_COLUMNS / TASK_COLUMNS>() * TASK_COLUMNS;
      group = digits.next<BLOCK_GROUPS>();
    };
    if constexpr (PLANAR_RESULT) take_pixel(), take_channel();
    else take_channel(), take_pixel();
    int n = Source::EXTENT_N > 1 ? digits.rest : 0;
    place = (((n * OUT_D + d) * OUT_H + h) * OUT_W + w) * STAGED_PIXEL +
            (group * BLOCK_COLUMNS + column) * STAGED_COLUMN;

    n += corner.n * Source::EXTENT_N, d += corner.d * OUT_D, h += corner.h * OUT_H;
    w += corner.w * OUT_W, group += corner.group, column += first_channel;
    if constexpr (Source::WRAPPED) n = uint32(w) / SIZE_W, w -= n * SIZE_W;
    inside = Source::WRAPPED
        ? n < Source::BATCH
        : within(n, Source::BATCH, Source::EXTENT_N) && within(w, SIZE_W, OUT_W);
    inside &= index < DRAIN_TASKS && within(d, SIZE_D, OUT_D) &&
              within(group, Source::GROUPS, BLOCK_GROUPS);
    channel = group * RESULT_CHANNELS + column;
    offset = n * STRIDE_N + channel * CHANNEL_STRIDE + d * STRIDE_D + h * STRIDE_H + w * STRIDE_W;
  }

  INLINE bool wants(int c) const {
    return inside && within(column + c * PLANAR_RESULT, RESULT_CHANNELS, DRAIN_COLUMNS) &&
           within(h + c * !PLANAR_RESULT, SIZE_H, OUT_H);
  }
};

// What the epilogue reads of other tensors, for one vector.
struct Addends {
  Packed<Bias, RESULT_VECTOR> bias;
  Packed<Result, RESULT_VECTOR> residual;
};

INLINE void drain(Result* result, const Staged* staged, Corner corner, int first_channel,
                  const Epilogue& epilogue) {
  constexpr int DRAINERS = RELIEF ? LOADERS : WORKERS;
  // The addends of several tasks are on their way at once.
  constexpr int TOGETHER = LATE_EPILOGUE && DRAIN_RUN < 4 ? 4 / DRAIN_RUN : 1;
  constexpr int UNROLL = !LATE_EPILOGUE && DRAIN_RUN < 4 ? 4 / DRAIN_RUN : 1;
#pragma unroll UNROLL
  for (int first = RELIEF ? mover() : opaque(threadIdx.x); first < DRAIN_TASKS;
       first += TOGETHER * DRAINERS) {
    Addends addends[TOGETHER][DRAIN_RUN];
#pragma unroll
    for (int i = 0; LATE_EPILOGUE && i < TOGETHER * DRAIN_RUN; ++i) {
      const DrainTask task(first + i / DRAIN_RUN * DRAINERS, corner, first_channel);
      const int c = i % DRAIN_RUN;
      Addends& own = addends[i / DRAIN_RUN][c];
      own = {};
      if (!task.wants(c)) continue;
      if (FULL_BIAS) own.bias.load(epilogue.bias + task.offset + c * RUN_STRIDE);
      if (RESIDUAL) own.residual.load(epilogue.residual + task.offset + c * RUN_STRIDE);
    }
#pragma unroll
    for (int t = 0; t < TOGETHER; ++t) {
      const DrainTask task(first + t * DRAINERS, corner, first_channel);
      if (!task.inside) continue;
      Packed<Staged, RESULT_VECTOR> values[DRAIN_RUN];
#pragma unroll
      for (int c = 0; c < DRAIN_RUN; ++c) values[c].load(staged + task.place + c * RUN_PITCH);
#pragma unroll
      for (int c = 0; c < DRAIN_RUN; ++c) {
        if (!task.wants(c)) continue;
        Result* const target = result + task.offset + c * RUN_STRIDE;
        if constexpr (LATE_EPILOGUE) {
          const auto bias = unpacked(addends[t][c].bias);
          const auto residual = unpacked(addends[t][c].residual);
          const Epilogue near{FULL_BIAS ? bias.at : epilogue.bias, residual.at, epilogue.scales};
          Real finished[RESULT_VECTOR];
#pragma unroll
          for (int e = 0; e < RESULT_VECTOR; ++e)
            finished[e] = near(values[c][e], task.channel + (PLANAR_RESULT ? c : e), e);
          store_vector(target, narrow_all<Result>(finished));
        } else {
          store_vector(reinterpret_cast<Staged*>(target), unpacked(values[c]));
        }
      }
    }
  }
}
