// What both direct kernels know of tensors and axes. geometry.py packs it.

using Index = Either<WIDE, int64, int>;

#include "../../steps/walk.cuh"

// An axis of channels, which NCHW4 stores in fours.
struct Channels {
  Index four, one;
  INLINE Index operator()(Index c) const { return (c >> 2) * four + (c & 3) * one; }
};

struct Strides {
  Index outer;  // between samples, or between a filter's y channels
  Channels channels;
  Index along[3];
};

struct Axis { Index x, y, window, stride, dilation, pad; };

// Most divisors are 1, and a division takes some twenty instructions.
INLINE Index divide(Index number, Index by) { return by == 1 ? number : number / by; }

struct Range { Index first, count; };

// The i in [0, limit) for which start + i * step lies in [low, high]. The step is positive.
INLINE Range landing(Index start, Index step, Index limit, Index low, Index high) {
  const Index first = start < low ? divide(low - start + step - 1, step) : 0;
  const Index end = start > high ? 0 : min(limit, divide(high - start, step) + 1);
  return {first, max(end - first, Index(0))};
}
