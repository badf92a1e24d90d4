// Computes the filter gradient. Bound by loads from L2: nothing is staged.
//
// A tile is Y_TILE by X_TILE channels of one tap. Its terms are the samples and positions at which
// that tap lands, dealt in turn to up to a block's worth of lanes, whose sums meet in a fixed tree.
// threadIdx.x runs along the tiles if ALONG_CHANNELS, and else along the lanes.

#include "geometry.cuh"

constexpr int GROUP = 3, Y_CHANNEL = 4, X_CHANNEL = 5;  // tracks, after the tap's three
constexpr int TILE = Y_TILE * X_TILE;
// A lane can have millions of terms, so it sums them in runs and then sums the runs.
constexpr int TERMS_A_RUN = 512, IN_FLIGHT = TILE == 1 ? 4 : WIDE ? 1 : 2;

struct Layer {
  Walk<6, 6> tiles;
  Axis axes[3];
  Strides x, y, w;
  Index x_steps[3];  // for one step in y
  Index batch, x_per_group, y_per_group;
};

// A term's number as a sample and a position in the box where the tap lands.
struct Digits {
  int sample, at[3];

  INLINE Digits(uint32 number, const int (&box)[3]) {
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      at[a] = number % box[a];
      number /= box[a];
    }
    sample = number;
  }

  INLINE void add(const Digits& other, const int (&box)[3]) {
    bool carry = false;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      at[a] += other.at[a] + carry;
      carry = at[a] >= box[a];
      if (carry) at[a] -= box[a];
    }
    sample += other.sample + carry;
  }
};

// A tile's channels of one operand. Those past the group's end repeat its last, and are not stored.
template <int N> struct Operand {
  const Element* channels[N];

  INLINE Operand(const Element* origin, Index group, Index per_group, Index first, Index step) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      channels[i] = origin + (group * per_group + min(first + i, per_group - 1)) * step;
  }

  INLINE float operator()(int i, Index offset) const { return widen(channels[i][offset]); }
};

INLINE void sum_lane(float (&totals)[TILE], const Element* x, const Element* y, const Layer& layer,
                     const Index (&place)[6], int lane, int lanes) {
  int box[3];
  Index terms = layer.batch;
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = layer.axes[a];
    const Index start = place[a] * axis.dilation - axis.pad;
    const auto [first, count] = landing(start, axis.stride, axis.y, 0, axis.x - 1);
    if (!count) return;
    terms *= box[a] = count;
    x += (start + first * axis.stride) * layer.x.along[a];
    y += first * layer.y.along[a];
  }
  const Index group = place[GROUP];
  const Operand<X_TILE> xs(x, group, layer.x_per_group, place[X_CHANNEL], layer.x.channels.one);
  const Operand<Y_TILE> ys(y, group, layer.y_per_group, place[Y_CHANNEL], layer.y.channels.one);

  Digits term(lane, box);
  const Digits step(lanes, box);
  for (Index left = (terms - lane + lanes - 1) / lanes; left > 0; left -= TERMS_A_RUN) {
    float sums[TILE] = {};
    const int run = min(left, Index(TERMS_A_RUN));
#pragma unroll IN_FLIGHT
    for (int t = 0; t < run; ++t) {
      Index in_x = term.sample * layer.x.outer, in_y = term.sample * layer.y.outer;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        in_x += term.at[a] * layer.x_steps[a];
        in_y += term.at[a] * layer.y.along[a];
      }
#pragma unroll
      for (int i = 0; i < TILE; ++i) sums[i] += ys(i / X_TILE, in_y) * xs(i % X_TILE, in_x);
      term.add(step, box);
    }
#pragma unroll
    for (int i = 0; i < TILE; ++i) totals[i] += sums[i];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    direct_filter(const Element* __restrict__ x, const Element* __restrict__ y,
                  Result* __restrict__ w, const Layer layer) {
  __shared__ float meeting[TILE][THREADS];
  const int lanes = ALONG_CHANNELS ? blockDim.y : blockDim.x;
  const int lane = ALONG_CHANNELS ? threadIdx.y : threadIdx.x;
  const int slot = ALONG_CHANNELS ? threadIdx.x : threadIdx.y;
  const Index tile = Index(blockIdx.x) * (THREADS / lanes) + slot;
  const bool active = tile < layer.tiles.count;
  const auto [place] = layer.tiles(active ? tile : 0);

  float totals[TILE] = {};
  if (active) sum_lane(totals, x, y, layer, place, lane, lanes);

  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int apart = ALONG_CHANNELS ? blockDim.x : 1;
#pragma unroll
  for (int i = 0; i < TILE; ++i) meeting[i][thread] = totals[i];
  for (int half = lanes / 2; half > 0; half /= 2) {
    __syncthreads();
    if (lane >= half) continue;
#pragma unroll
    for (int i = 0; i < TILE; ++i) meeting[i][thread] += meeting[i][thread + half * apart];
  }

  if (!active || lane > 0) return;
  w += place[GROUP] * layer.y_per_group * layer.w.outer;
#pragma unroll
  for (int a = 0; a < 3; ++a) w += place[a] * layer.w.along[a];
#pragma unroll 1
  for (int i = 0; i < TILE; ++i) {
    const Index k = place[Y_CHANNEL] + i / X_TILE, c = place[X_CHANNEL] + i % X_TILE;
    if (k < layer.y_per_group && c < layer.x_per_group)
      w[k * layer.w.outer + c * layer.w.channels.one] = narrow<Result>(meeting[i][thread]);
  }
}
