// Adds up, for each element of x, the columns of every window that covers it. One thread an
// element, in x's memory order. It reads each column once and is bound by those reads.

#include "epilogue.cuh"

// Y, WINDOW, STRIDE, DILATION and PAD are for depth, height and width. SHAPE and X_STRIDES have
// x's logical axes, and ORDER lists those from fastest to slowest. COLUMN_STRIDES are for group,
// sample, three of position, channel and three of tap.

// Calls `visit` with what each tap that covers `position` adds to the offset in the columns.
template <int AXIS, class Visit> INLINE void covering(int position, Visit visit) {
  constexpr int64 STEP = STRIDE[AXIS], LAST = (Y[AXIS] - 1) * STEP;
  const int64 padded = int64(position) + PAD[AXIS];
  if (padded < 0) return;
  // With no dilation, only every STRIDE-th tap can.
  constexpr bool DENSE = DILATION[AXIS] == 1;
  for (int64 tap = DENSE ? padded % STEP : 0; tap < WINDOW[AXIS]; tap += DENSE ? STEP : 1) {
    const int64 start = padded - tap * DILATION[AXIS];
    if (start >= 0 && start <= LAST && start % STEP == 0)
      visit(start / STEP * COLUMN_STRIDES[2 + AXIS] + tap * COLUMN_STRIDES[6 + AXIS]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fold(const Column* __restrict__ columns, Result* __restrict__ x, EPILOGUE_PARAMETERS) {
  uint64 rest = uint64(blockIdx.x) * THREADS + threadIdx.x;
  int at[5];
  int64 offset = 0;
#pragma unroll
  for (int i = 0; i < 5; ++i) {
    at[ORDER[i]] = rest % SHAPE[ORDER[i]];
    rest /= SHAPE[ORDER[i]];
    offset += int64(at[ORDER[i]]) * X_STRIDES[ORDER[i]];
  }
  if (rest > 0) return;
  columns += int64(at[1] / PER_GROUP) * COLUMN_STRIDES[0] + int64(at[0]) * COLUMN_STRIDES[1] +
             int64(at[1] % PER_GROUP) * COLUMN_STRIDES[5];
  Sum<Column> sum = 0;
  covering<0>(at[2], [&](int64 depth) {
    covering<1>(at[3], [&](int64 height) {
      covering<2>(at[4], [&](int64 width) { sum += widen(columns[depth + height + width]); });
    });
  });
  x[offset] = narrow<Result>(Epilogue{bias, residual, scales}(sum, at[1], offset));
}
