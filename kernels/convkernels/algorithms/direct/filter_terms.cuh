// The terms of one tap of the filter gradient, and two ways for a tile to add them up.

#include "../../steps/packed.cuh"
#include "geometry.cuh"
#include "hardware.cuh"

constexpr int GROUP = 3, Y_CHANNEL = 4, X_CHANNEL = 5;  // tracks, after the tap's three
constexpr int TILE = Y_TILE * X_TILE;
// A lane can have millions of terms, so it sums them in runs and then sums the runs.
constexpr int TERMS_A_RUN = 512;

struct Layer {
  Walk<9, 6> tiles;
  Axis axes[3];
  Strides x, y, w;
  Index x_steps[3];  // for one step in y
  Index batch, x_per_group, y_per_group, side;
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

  INLINE Index offset(Index outer, const Index (&along)[3]) const {
    return sample * outer + at[0] * along[0] + at[1] * along[1] + at[2] * along[2];
  }
};

// The samples and positions at which a tile's tap lands. x and y point at its group's first.
struct Terms {
  const Element *x, *y;
  int box[3];
  Index count;

  INLINE Terms(const Element* x_, const Element* y_, const Layer& layer, const Index (&place)[6])
      : x(x_ + place[GROUP] * layer.x_per_group * layer.x.channels.one),
        y(y_ + place[GROUP] * layer.y_per_group * layer.y.channels.one),
        count(layer.batch) {
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const Axis& axis = layer.axes[a];
      const Index start = place[a] * axis.dilation - axis.pad;
      const Range range = landing(start, axis.stride, axis.y, 0, axis.x - 1);
      count *= box[a] = range.count;
      if (!count) return;
      x += (start + range.first * axis.stride) * layer.x.along[a];
      y += range.first * layer.y.along[a];
    }
  }
};

// A tile's channels of one operand. Those past the group's end repeat its last, and are not stored.
template <int N> struct Operand {
  const Element* channels[N];

  INLINE Operand(const Element* origin, Index per_group, Index first, Index step) {
#pragma unroll
    for (int i = 0; i < N; ++i) channels[i] = origin + min(first + i, per_group - 1) * step;
  }

  INLINE float operator()(int i, Index offset) const { return widen(channels[i][offset]); }
};

// Each lane loads its own terms. Bound by loads from L2.
INLINE void sum_alone(float (&totals)[TILE], const Terms& terms, const Layer& layer,
                      const Index (&place)[6], int lane, int lanes) {
  constexpr int IN_FLIGHT = TILE == 1 ? 4 : WIDE ? 1 : 2;
  const Operand<X_TILE> xs(terms.x, layer.x_per_group, place[X_CHANNEL], layer.x.channels.one);
  const Operand<Y_TILE> ys(terms.y, layer.y_per_group, place[Y_CHANNEL], layer.y.channels.one);
  Digits term(lane, terms.box);
  const Digits step(lanes, terms.box);
  for (Index left = (terms.count - lane + lanes - 1) / lanes; left > 0; left -= TERMS_A_RUN) {
    float sums[TILE] = {};
    const int run = min(left, Index(TERMS_A_RUN));
#pragma unroll IN_FLIGHT
    for (int t = 0; t < run; ++t) {
      const Index in_x = term.offset(layer.x.outer, layer.x_steps);
      const Index in_y = term.offset(layer.y.outer, layer.y.along);
#pragma unroll
      for (int i = 0; i < TILE; ++i) sums[i] += ys(i / X_TILE, in_y) * xs(i % X_TILE, in_x);
      term.add(step, terms.box);
    }
#pragma unroll
    for (int i = 0; i < TILE; ++i) totals[i] += sums[i];
  }
}

using Quad = Vector<float, 4>;

// Carries eight channels of one term after another to shared memory, WIDTH channels a load.
struct Courier {
  const Element* first;
  Index step;
  int existing;
  Packed<Element, WIDTH> held[8 / WIDTH];

  INLINE Courier(const Element* origin, Index per_group, Index channel, Index step)
      : first(origin + min(channel, per_group - 1) * step),
        step(step),
        existing(min(per_group - channel, Index(8))) {}

  INLINE void fetch(bool exists, Index offset) {
#pragma unroll
    for (int i = 0; i < 8; i += WIDTH) {
      held[i / WIDTH] = {};
      if (exists & i < existing) held[i / WIDTH].load(first + offset + i * step);
    }
  }

  INLINE void deliver(Quad* slot, int pitch) const {
    Quad quads[2];
#pragma unroll
    for (int i = 0; i < 8; ++i) quads[i / 4].at[i % 4] = widen(held[i / WIDTH][i % WIDTH]);
    slot[0] = quads[0];
    slot[pitch] = quads[1];
  }
};

// The block's 4x4 tiles make a square of `side` channels, and share each chunk of terms through
// shared memory while the next is on its way. Bound by loads from shared memory. Past the last
// term both factors are zero, so no Inf spreads.
INLINE void sum_together(float (&totals)[TILE], const Terms& terms, const Layer& layer,
                         const Index (&place)[6], int thread, int lane) {
  const int side = layer.side, parts = side / 8, chunk = THREADS / parts, a_lane = side / 2;
  const int part = ALONG_CHANNELS ? thread % parts : thread / chunk;
  const int row = ALONG_CHANNELS ? thread / parts : thread % chunk;
  const int x_in = place[X_CHANNEL] & side - 1, y_in = place[Y_CHANNEL] & side - 1;
  Courier xs(terms.x, layer.x_per_group, place[X_CHANNEL] - x_in + 8 * part, layer.x.channels.one);
  Courier ys(terms.y, layer.y_per_group, place[Y_CHANNEL] - y_in + 8 * part, layer.y.channels.one);
  Digits term(row, terms.box);
  const Digits step(chunk, terms.box);

  // [two buffers][x or y][quad of channels][term]. The odd pitch spreads quads over the banks.
  const int pitch = chunk + 1, operand = side / 4 * pitch;
  float sums[TILE] = {};
  int turn = 0;
  for (Index left = terms.count; left > -chunk; left -= chunk, ++turn) {
    const bool exists = row < left;
    xs.fetch(exists, exists ? term.offset(layer.x.outer, layer.x_steps) : 0);
    ys.fetch(exists, exists ? term.offset(layer.y.outer, layer.y.along) : 0);
    term.add(step, terms.box);

    const Quad* arrived = shared_memory<Quad>() + (~turn & 1) * 2 * operand + lane * a_lane;
    const Quad *x = arrived + x_in / 4 * pitch, *y = arrived + operand + y_in / 4 * pitch;
#pragma unroll 1
    for (int t = turn ? 0 : a_lane; t < a_lane; t += 4) {
#pragma unroll
      for (int u = 0; u < 4; ++u) {
        const Quad a = y[t + u], b = x[t + u];
#pragma unroll
        for (int i = 0; i < TILE; ++i) sums[i] += a.at[i / 4] * b.at[i % 4];
      }
    }
    if (turn % (TERMS_A_RUN / 32) == 0 || left <= 0) {
#pragma unroll
      for (int i = 0; i < TILE; ++i) totals[i] += sums[i], sums[i] = 0;
    }

    Quad* slot = shared_memory<Quad>() + (turn & 1) * 2 * operand + 2 * part * pitch + row;
    xs.deliver(slot, pitch);
    ys.deliver(slot + operand, pitch);
    __syncthreads();
  }
}
