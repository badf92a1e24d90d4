// Computes y from x, or x from y if BACKWARD. Bound by loads from L1: nothing is staged.
//
// A thread holds ROWS positions by COLUMNS channels of one group of the result. Its rows lie along
// one axis, spaced so that the same taps serve them all. It visits only the taps that land on the
// source for some row, and within a tap the source's channels, PACK at a time.

#include "../../steps/packed.cuh"
#include "geometry.cuh"
#include "epilogue.cuh"

constexpr int SAMPLE = 3, GROUP = 4, CHANNEL = 5;  // tracks, after the three spatial ones
// If LONG_SUM, the running sums restart this often, so that rounding errors stay small.
constexpr int TURNS_A_RUN = 256;

// The taps that reach one position of x are `period` apart, and their positions in y `back` apart.
struct Phase { Index divisor, period, back, inverse; };

struct Layer {
  Walk<8, 6> threads;
  Axis axes[3];
  Phase phases[3];
  Strides source, filter, result;
  Channels summed, kept;  // the filter's two axes of channels
  Index filter_group, source_per_group, result_per_group;
  // From row to row: the track, and on it the step and the end in the result and in the source.
  Index row_track, result_step, result_end, source_step, source_end, result_row, source_row;
};

// The terms along one axis: the first one's tap and source position, and the steps to the next.
struct Terms { Index count, tap, position, tap_step, position_step; };

// Positions from `low` on count as inside the source, because later rows of the tile are.
INLINE Terms terms_of_y(const Axis& axis, Index y, Index low) {
  const Index x = y * axis.stride - axis.pad;
  const Range taps = landing(x, axis.dilation, axis.window, low, axis.x - 1);
  return {taps.count, taps.first, x + taps.first * axis.dilation, 1, axis.dilation};
}

INLINE Terms terms_of_x(const Axis& axis, const Phase& phase, Index x, Index low) {
  const Index reach = x + axis.pad, reduced = divide(reach, phase.divisor);
  if (reduced * phase.divisor != reach) return {};
  // The least tap for which the stride divides reach - tap * dilation.
  Index tap = phase.period == 1 ? 0 : int64(reduced) * phase.inverse % phase.period;
  if (tap < 0) tap += phase.period;
  if (tap >= axis.window) return {};
  const Index y = divide(reach - tap * axis.dilation, axis.stride);
  const Index limit = divide(axis.window - 1 - tap, phase.period) + 1;
  const Range taps = landing(-y, phase.back, limit, 1 - axis.y, -low);
  return {taps.count, tap + taps.first * phase.period, y - taps.first * phase.back, phase.period,
          -phase.back};
}

template <bool CONTIGUOUS>
INLINE void load_pack(Sum<Element> (&values)[PACK], const Element* first, Index step) {
  Packed<Element, PACK> pack;
  if constexpr (CONTIGUOUS) pack.load(first);
#pragma unroll
  for (int i = 0; i < PACK; ++i) values[i] = widen(CONTIGUOUS ? pack[i] : first[i * step]);
}

struct Tile {
  Sum<Element> sums[ROWS][COLUMNS] = {}, earlier[ROWS][COLUMNS] = {};
  Index columns[COLUMNS];  // in the filter
  int turns = 0;

  // Adds one tap's terms. The first row's source is at `offset`, and at `row` on the rows' track.
  INLINE void add(const Layer& layer, const Element* source, Index offset, Index row,
                  const Element* filter) {
    // A row that the tap misses loads the first position instead, which costs less than a branch.
    bool lands[ROWS];
    Index rows[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const Index position = row + r * layer.source_step;
      lands[r] = position >= 0 && position < layer.source_end;
      rows[r] = lands[r] ? offset + r * layer.source_row : 0;
    }
#pragma unroll 1
    for (Index left = layer.source_per_group; left > 0; left -= PACK) {
      Sum<Element> values[ROWS][PACK], weights[COLUMNS][PACK];
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        load_pack<SOURCE_PACKED>(values[r], source + rows[r], layer.source.channels.one);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c)
        load_pack<FILTER_PACKED>(weights[c], filter + columns[c], layer.summed.one);
#pragma unroll
      for (int i = 0; i < PACK * ROWS * COLUMNS; ++i) {
        const int p = i / (ROWS * COLUMNS), r = i / COLUMNS % ROWS, c = i % COLUMNS;
        if (lands[r]) sums[r][c] += values[r][p] * weights[c][p];
      }
      source += layer.source.channels(PACK);
      filter += layer.summed(PACK);
      if (LONG_SUM && ++turns % TURNS_A_RUN == 0) restart();
    }
  }

  INLINE void restart() {
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) {
      earlier[i / COLUMNS][i % COLUMNS] += sums[i / COLUMNS][i % COLUMNS];
      sums[i / COLUMNS][i % COLUMNS] = 0;
    }
    turns = 0;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    direct_data(const Element* __restrict__ source, const Element* __restrict__ filter,
                Result* __restrict__ result, const Layer layer, EPILOGUE_PARAMETERS) {
  const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
  if (thread >= layer.threads.count) return;
  const auto [place] = layer.threads(thread);
  const Index sample = place[SAMPLE], group = place[GROUP], channel = place[CHANNEL];
  const auto on_row_track = [&](Index d, Index h, Index w) {
    return layer.row_track == 0 ? d : layer.row_track == 1 ? h : layer.row_track == 2 ? w : sample;
  };
  const Index row = on_row_track(place[0], place[1], place[2]);
  if (row >= layer.result_end || channel >= layer.result_per_group) return;

  Terms terms[3];
  Index offset = sample * layer.result.outer;
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const Index low = a == layer.row_track ? (1 - ROWS) * layer.source_step : 0;
    terms[a] = BACKWARD ? terms_of_x(layer.axes[a], layer.phases[a], place[a], low)
                        : terms_of_y(layer.axes[a], place[a], low);
    offset += place[a] * layer.result.along[a];
  }
  source += sample * layer.source.outer + layer.source.channels(group * layer.source_per_group);
  filter += group * layer.filter_group;

  // Columns past the group's end repeat its last channel, and are not stored.
  Tile tile;
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c)
    tile.columns[c] = layer.kept(min(channel + c, layer.result_per_group - 1));

  const auto next = [](Terms& t) { --t.count, t.tap += t.tap_step, t.position += t.position_step; };
  const auto dot = [](const Strides& strides, Index d, Index h, Index w) {
    return d * strides.along[0] + h * strides.along[1] + w * strides.along[2];
  };
#pragma unroll 1
  for (Terms d = terms[0]; d.count; next(d))
#pragma unroll 1
    for (Terms h = terms[1]; h.count; next(h))
#pragma unroll 1
      for (Terms w = terms[2]; w.count; next(w))
        tile.add(layer, source, dot(layer.source, d.position, h.position, w.position),
                 on_row_track(d.position, h.position, w.position),
                 filter + dot(layer.filter, d.tap, h.tap, w.tap));

  // Rows take turns in the first one's registers: an unrolled epilogue is slow to compile.
  if (LONG_SUM) tile.restart();
  auto& totals = LONG_SUM ? tile.earlier : tile.sums;
  const Epilogue epilogue{bias, residual, scales};
#pragma unroll 1
  for (int r = 0; r < ROWS && row + r * layer.result_step < layer.result_end; ++r) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      if (channel + c >= layer.result_per_group) break;
      const Index whole = group * layer.result_per_group + channel + c;
      const Index at = offset + r * layer.result_row + layer.result.channels(whole);
      result[at] = narrow<Result>(epilogue(totals[0][c], whole, at));
    }
#pragma unroll
    for (int i = 0; i < (ROWS - 1) * COLUMNS; ++i)
      totals[i / COLUMNS][i % COLUMNS] = totals[i / COLUMNS + 1][i % COLUMNS];
  }
}
