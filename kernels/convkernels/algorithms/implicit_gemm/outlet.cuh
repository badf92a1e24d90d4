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

// Where a lane's first sum belongs.
struct Outlet {
  Staged* staged;
  int pixel, column;   // within the block
  int group, channel;  // within the layer, and within that group
  Epilogue epilogue;
};

template <int PHASE>
INLINE void stage(const Outlet& outlet, const Sum<Element> (&sums)[ROW_TILES][COLUMN_TILES][4]) {
  const auto& [staged, pixel, column, group, channel, epilogue] = outlet;
  constexpr int PHASE_W = PHASE % PHASES_W, PHASE_H = PHASE / PHASES_W % PHASES_H;
  constexpr int PHASE_D = PHASE / PHASES_W / PHASES_H;
  const int group_start = min(group, Source::GROUPS - 1) * RESULT_CHANNELS;
#pragma unroll
  for (int row = 0; row < 2 * ROW_TILES; ++row) {
    int place = pixel + 8 * row;
    if (WARP_ROWS * ROW_TILES * 16 > PIXELS && place >= PIXELS) continue;
    if constexpr (PHASES_D * PHASES_H * PHASES_W > 1) {
      Digits digits{uint32(place)};
      const int w = digits.next<Source::TILE_W>() * PHASES_W + PHASE_W;
      const int h = digits.next<Source::TILE_H>() * PHASES_H + PHASE_H;
      place = ((digits.rest * PHASES_D + PHASE_D) * OUT_H + h) * OUT_W + w;
    }
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
      Either<LATE_EPILOGUE, Sum<Element>, Real> values[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const auto sum = sums[row / 2][j][row % 2 * 2 + e];
        if constexpr (LATE_EPILOGUE) values[e] = sum;
        else values[e] = epilogue(sum, group_start + min(channel + 8 * j + e, RESULT_CHANNELS - 1), 0);
      }
      const Vector<Staged, 2> pair = narrow_all<Staged>(values);
      Staged* target = staged + place * STAGED_PIXEL + (column + 8 * j) * STAGED_COLUMN;
      if constexpr (PLANAR_RESULT) target[0] = pair.at[0], target[STAGED_COLUMN] = pair.at[1];
      else *reinterpret_cast<Vector<Staged, 2>*>(target) = pair;
    }
  }
}

INLINE void drain(Result* result, const Staged* staged, Corner corner, int first_channel,
                  const Epilogue& epilogue) {
  constexpr int SIZE_D = RESULT_SIZE[0], SIZE_H = RESULT_SIZE[1], SIZE_W = RESULT_SIZE[2];
  constexpr Offset STRIDE_N = RESULT_STRIDE[0], STRIDE_C = RESULT_STRIDE[1];
  constexpr Offset STRIDE_D = RESULT_STRIDE[2], STRIDE_H = RESULT_STRIDE[3];
  constexpr Offset STRIDE_W = RESULT_STRIDE[4];
  constexpr int COLUMNS = BLOCK_COLUMNS < RESULT_CHANNELS ? BLOCK_COLUMNS : RESULT_CHANNELS;
  constexpr int TASKS = Source::EXTENT_N * OUT_D * OUT_H * OUT_W * BLOCK_GROUPS * COLUMNS / RESULT_VECTOR;
#pragma unroll 4
  for (int index = opaque(threadIdx.x); index < TASKS; index += WORKERS) {
    Digits digits{uint32(index)};
    int column, group, w, h, d;
    const auto take_pixel = [&] {
      constexpr int VECTOR = PLANAR_RESULT ? RESULT_VECTOR : 1;
      w = digits.next<OUT_W / VECTOR>() * VECTOR, h = digits.next<OUT_H>(), d = digits.next<OUT_D>();
    };
    const auto take_channel = [&] {
      constexpr int VECTOR = PLANAR_RESULT ? 1 : RESULT_VECTOR;
      column = digits.next<COLUMNS / VECTOR>() * VECTOR, group = digits.next<BLOCK_GROUPS>();
    };
    if constexpr (PLANAR_RESULT) take_pixel(), take_channel();
    else take_channel(), take_pixel();
    int n = Source::EXTENT_N > 1 ? digits.rest : 0;
    const int place = (((n * OUT_D + d) * OUT_H + h) * OUT_W + w) * STAGED_PIXEL +
                      (group * BLOCK_COLUMNS + column) * STAGED_COLUMN;
    const auto values = *reinterpret_cast<const Vector<Staged, RESULT_VECTOR>*>(staged + place);

    n += corner.n * Source::EXTENT_N, d += corner.d * OUT_D, h += corner.h * OUT_H;
    w += corner.w * OUT_W, group += corner.group, column += first_channel;
    const auto within = [](int index, int size, int tile) { return size % tile == 0 || index < size; };
    if (!(within(n, Source::BATCH, Source::EXTENT_N) && within(d, SIZE_D, OUT_D) &&
          within(h, SIZE_H, OUT_H) && within(w, SIZE_W, OUT_W) &&
          within(group, Source::GROUPS, BLOCK_GROUPS) && within(column, RESULT_CHANNELS, COLUMNS)))
      continue;
    const int channel = group * RESULT_CHANNELS + column;
    const Offset offset = n * STRIDE_N + channel * STRIDE_C + d * STRIDE_D + h * STRIDE_H + w * STRIDE_W;
    auto& target = *reinterpret_cast<Vector<Result, RESULT_VECTOR>*>(result + offset);
    if constexpr (LATE_EPILOGUE) {
      Real finished[RESULT_VECTOR];
#pragma unroll
      for (int e = 0; e < RESULT_VECTOR; ++e)
        finished[e] = epilogue(values.at[e], channel + (PLANAR_RESULT ? 0 : e), offset + e);
      target = narrow_all<Result>(finished);
    } else {
      target = reinterpret_cast<const Vector<Result, RESULT_VECTOR>&>(values);
    }
  }
}
