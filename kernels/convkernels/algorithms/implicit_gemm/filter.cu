// The filter gradient on tensor cores: (tap, x channel) pairs are the rows of a matrix product, y's
// channels its columns, and pixels are summed over.
//
// A persistent block keeps a piece of the gradient in registers and walks over tiles of pixels,
// reading x's patch once for all taps. Rows come in octets, eight channels of one tap. Warps share
// out rows, columns, groups and, where the piece is small, the tile's pixels. Each walker writes
// sums of its own, which a second kernel adds in a fixed order, so the result is reproducible.
//
// Narrow layers are bound by device memory, wider ones by ldmatrix and by the partial sums.

#include "pipeline.cuh"

using Image = Patch<decltype(IMAGE)>;
using Features = Patch<decltype(FEATURES)>;
constexpr int BLOCK_GROUPS = Image::BLOCK_GROUPS, OCTET_UNITS = 8 / PER_UNIT;
constexpr int OCTETS = Image::UNITS / OCTET_UNITS, PANEL = Features::PANEL;
constexpr int PIXELS = Image::EXTENT_N * Image::TILE_D * Image::TILE_H * Image::TILE_W;
constexpr int WINDOW_D = WINDOW[0], WINDOW_H = WINDOW[1], WINDOW_W = WINDOW[2];
constexpr int TAPS = WINDOW_D * WINDOW_H * WINDOW_W;
constexpr int BLOCK_COLUMNS = WARP_COLUMNS * COLUMN_TILES * 8;
constexpr int TEAM = BLOCK_GROUPS * WARP_ROWS * WARP_COLUMNS, TEAMS = WORKERS / 32 / TEAM;

// The bias gradient is one more tile of rows: ones times y.
using Sums = float[ROW_TILES + BIAS_ROW][COLUMN_TILES][4];

using Octets = int[ROW_TILES][2];

// Where an octet lies from the start of a window, in units.
INLINE int octet_place(int octet) {
  constexpr int GAP_D = GAPS[0], GAP_H = GAPS[1], GAP_W = GAPS[2];
  Digits digits{uint32(min(octet, TAPS * OCTETS - 1))};
  const int unit = digits.next<OCTETS>() * OCTET_UNITS;
  const uint32 w = digits.next<WINDOW_W>() * GAP_W, h = digits.next<WINDOW_H>() * GAP_H;
  const int row = digits.rest * GAP_D * Image::EXTENT_H + h;
  const int dealt = w % Image::STEP_W * (Image::ROW / Image::STEP_W) + w / Image::STEP_W;
  return (row * Image::ROW + dealt) * Image::PIXEL_PITCH + unit * Image::UNIT_PITCH;
}

INLINE void accumulate(Sums& sums, const uint32 (&a)[ROW_TILES][4],
                       const uint32 (&b)[COLUMN_TILES][2], bool bias) {
  constexpr uint32 ONES = same_type<Element, float32>   ? 0x3f800000
                          : same_type<Element, float16> ? 0x3c003c00 : 0x3f803f80;
  const uint32 ones[4] = {ONES, ONES, ONES, ONES};
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) mma<Element>(sums[i][j], a[i], b[j]);
  if (!bias) return;
#pragma unroll
  for (int j = 0; j < COLUMN_TILES; ++j)
    mma<Element>(sums[ROW_TILES - 1 + BIAS_ROW][j], ones, b[j]);
}

// The rows of 16 pixels, from `first` on. `octets` are the places of each row tile's two octets.
INLINE void read_rows(uint32 (&a)[ROW_TILES][4], const Unit* image, const Octets& octets,
                      int first) {
  const int lane = threadIdx.x % 32;
  const uint32 window =
      shared_address(image) + 16 * Image::window(first + lane / 16 * 8 + lane % 8);
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i)
    load_matrices<!Image::LINES>(a[i], window + 16 * octets[i][0]);
}

// Adds a warp's next BATCH steps of 16 pixels. Only warpgroups take more than one at a time.
template <class Tile>
INLINE void multiply(Tile& sums, const Unit* image, const Unit* features, const Octets& octets,
                     int first, bool bias) {
  const int lane = threadIdx.x % 32;
  uint32 a[ROW_TILES][4], b[COLUMN_TILES][2];
  if constexpr (WARPGROUPS) {
    uint32 rows[BATCH][ROW_TILES][4];
#pragma unroll
    for (int step = 0; step < BATCH; ++step)
      read_rows(rows[step], image, octets, first + 16 * TEAMS * step);
    open_mmas();
#pragma unroll
    for (int step = 0; step < BATCH; ++step) {
      const uint32 start = matrix_start(shared_address(features));
      const uint32 pixel = first + 16 * TEAMS * step;
      const uint32 along = pixel / 8 / PANEL * Features::PIXEL_PITCH + pixel / 8 % PANEL;
      const uint64 columns = Features::LINES
          ? panel_descriptor<PANEL>(start + along, 1)
          : panel_descriptor<PANEL>(start + pixel * PANEL, Features::UNIT_PITCH);
#pragma unroll
      for (int i = 0; i < ROW_TILES; ++i)
        start_mma<Element, !Features::LINES>(sums[i], rows[step][i], columns);
    }
    close_mmas();
    await_mmas<1>();
  } else if constexpr (sizeof(Element) == 2) {
    const uint32 row = shared_address(features) + 16 * Features::window(first + lane % 16);
    read_columns<!Features::LINES>(b, row, Features::UNIT_PITCH);
    read_rows(a, image, octets, first);
    accumulate(sums, a, b, bias);
  } else {
    // ldmatrix cannot transpose 32-bit elements, so each lane reads its own.
    const int unit = lane / 16, word = lane / 4 % 4;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int pixel = first + 4 * quarter + lane % 4, k = quarter % 2;
      const Unit* window = image + Image::window(pixel) + unit * Image::UNIT_PITCH;
      const Unit* columns = features + pixel * Features::PIXEL_PITCH + unit * Features::UNIT_PITCH;
#pragma unroll
      for (int i = 0; i < 2 * ROW_TILES; ++i)
        a[i / 2][2 * k + i % 2] = window[octets[i / 2][i % 2]].at[word];
#pragma unroll
      for (int j = 0; j < COLUMN_TILES; ++j)
        b[j][k] = columns[2 * j * Features::UNIT_PITCH].at[word];
      if (k == 0) continue;
#pragma unroll
      for (int i = 0; i < ROW_TILES; ++i) round_operand(a[i]);
#pragma unroll
      for (int j = 0; j < COLUMN_TILES; ++j) round_operand(b[j]);
      accumulate(sums, a, b, bias);
    }
  }
}

// Writes one sum: channel `row` of an octet, by channel `first + offset` of y's group.
INLINE void emit(Partial* partials, float sum, int group, int octet, int row, int first,
                 int offset) {
  constexpr int ROWS = Image::CHANNELS / MERGE, COLUMNS = Features::CHANNELS / MERGE;
  constexpr Offset STRIDE_K = PARTIAL_STRIDE[0], STRIDE_C = PARTIAL_STRIDE[1];
  constexpr Offset STRIDE_TAP = PARTIAL_STRIDE[2];
  const uint32 member = MERGE > 1 ? uint32(first + offset) / COLUMNS : 0;
  const uint32 tap = uint32(octet) / OCTETS;
  // Of merged groups only the diagonal is wanted.
  const uint32 element = row + uint32(octet) % OCTETS * 8 - member * ROWS;
  const int folded = Image::FOLD > 1 ? element / ROWS : 0;
  Partial* const line = partials + ((group * Features::CHANNELS + first) * STRIDE_K +
                                    int(element - folded * ROWS) * STRIDE_C +
                                    int(tap * Image::FOLD + folded) * STRIDE_TAP);
  const bool wanted =
      Features::CHANNELS % BLOCK_COLUMNS == 0 || first + offset < Features::CHANNELS;
  if (wanted && tap < TAPS && element < ROWS * Image::FOLD)
    line[offset * STRIDE_K] = narrow<Partial>(sum);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
implicit_gemm_filter(const Element* __restrict__ x, const Element* __restrict__ y,
                     Partial* __restrict__ partials, BiasPartial* __restrict__ bias_partials,
                     const int tiles, const int walkers, const int64 walker_stride) {
  constexpr int BLOCK_OCTETS = WARP_ROWS * ROW_TILES * 2;
  constexpr int TAP_BLOCKS = ceil_div(TAPS * OCTETS, BLOCK_OCTETS);
  constexpr int CHUNKS = ceil_div(Image::CHANNELS * Image::FOLD, OCTETS * 8);
  constexpr int COLUMN_BLOCKS = ceil_div(Features::CHANNELS, BLOCK_COLUMNS);
  constexpr int GROUP_BLOCKS = ceil_div(Image::GROUPS, BLOCK_GROUPS);
  Unit* shared = shared_memory<Unit>();
  if constexpr (PANEL > 1) shared += -shared_address(shared) % 1024 / 16;

  // Blocks that read the same pixels are neighbours, so they meet in L2.
  Digits block{blockIdx.x};
  const int tap_block = block.next<TAP_BLOCKS>(), chunk = block.next<CHUNKS>();
  const int first_column = block.next<COLUMN_BLOCKS>() * BLOCK_COLUMNS;
  const int first_group = block.next<GROUP_BLOCKS>() * BLOCK_GROUPS, walker = block.rest;
  const int lane = threadIdx.x % 32;
  Digits warp{__shfl_sync(~0u, threadIdx.x / 32, 0)};
  const int first_octet = tap_block * BLOCK_OCTETS + warp.next<WARP_ROWS>() * ROW_TILES * 2;
  const int column = warp.next<WARP_COLUMNS>() * COLUMN_TILES * 8;
  const int group = warp.next<BLOCK_GROUPS>();
  const int team = TEAMS > 1 ? warp.rest : 0;
  const bool bias = BIAS_ROW && first_octet == 0 && chunk == 0;

  Octets octets;
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
    for (int half = 0; half < 2; ++half)
      octets[i][half] =
          octet_place(first_octet + 2 * i + (sizeof(Element) == 2 ? lane / 8 % 2 : half)) +
          group * Image::UNITS * Image::UNIT_PITCH;
  const int columns_at = FEATURES_AT + (group * Features::UNITS + column / PER_UNIT) /
                                           (Features::LINES ? 1 : PANEL) * Features::UNIT_PITCH;

  const auto x_corner = [&](int item) {
    return corner_of(walker + item * walkers, first_group, chunk * Image::UNITS);
  };
  const auto y_corner = [&](int item) {
    return corner_of(walker + item * walkers, first_group, first_column / PER_UNIT);
  };
  Image::Fetched x_fetched;
  Features::Fetched y_fetched;
  Sums sums;
  const bool worker = run_pipeline(
      shared, uint32(tiles - walker + walkers - 1) / walkers, [&] { clear(sums); },
      [&](int item, Unit* stage) {
        Image::copy(stage, x, x_corner(item));
        Features::copy(stage + FEATURES_AT, y, y_corner(item));
      },
      [&](int item) {
        Image::fetch(x_fetched, x, x_corner(item));
        Features::fetch(y_fetched, y, y_corner(item));
      },
      [&](int item, Unit* stage) {
        Image::deposit(stage, x_fetched, x, x_corner(item));
        Features::deposit(stage + FEATURES_AT, y_fetched, y, y_corner(item));
      },
      [&](int, Unit* stage) {
#pragma unroll 1
        for (int start = 16 * team; start < PIXELS; start += 16 * TEAMS * UNROLL) {
          if constexpr (WARPGROUPS) pin(sums);
#pragma unroll
          for (int step = 0; step < UNROLL; step += BATCH) {
            const int first = start + 16 * TEAMS * step;
            if (PIXELS % (16 * TEAMS * UNROLL) == 0 || first < PIXELS)
              multiply(sums, stage, stage + columns_at, octets, first, bias);
          }
          if constexpr (WARPGROUPS) await_mmas<0>(), pin(sums);
        }
      });
  if (!worker) return;

  // Teams add their sums up in shared memory, ROUND row tiles at a time, and take turns to write.
  auto* exchange = reinterpret_cast<Vector<float, 4>*>(shared) + threadIdx.x % (32 * TEAM);
  const auto slot = [&](int owner, int i, int j) -> Vector<float, 4>& {
    return exchange[((i % ROUND * COLUMN_TILES + j) * TEAMS + owner) * TEAM * 32];
  };
  partials += walker * walker_stride;
#pragma unroll
  for (int i = 0; i < ROW_TILES + BIAS_ROW; ++i) {
    if (TEAMS > 1 && i % ROUND == 0) {
      sync_workers();
#pragma unroll
      for (int k = i; k < i + ROUND && k < ROW_TILES + BIAS_ROW; ++k)
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; ++j)
          slot(team, k, j) = {{sums[k][j][0], sums[k][j][1], sums[k][j][2], sums[k][j][3]}};
      sync_workers();
    }
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
      if ((i * COLUMN_TILES + j) % TEAMS != team || first_group + group >= Image::GROUPS) continue;
      Vector<float, 4> total{{sums[i][j][0], sums[i][j][1], sums[i][j][2], sums[i][j][3]}};
      if constexpr (TEAMS > 1) {
        total = slot(0, i, j);
#pragma unroll
        for (int owner = 1; owner < TEAMS; ++owner) {
          const Vector<float, 4> more = slot(owner, i, j);
#pragma unroll
          for (int e = 0; e < 4; ++e) total.at[e] += more.at[e];
        }
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int first = first_column + column + lane % 4 * 2, own = first + 8 * j + e % 2;
        if (i < ROW_TILES)
          emit(partials, total.at[e], first_group + group, first_octet + 2 * i + e / 2,
               chunk * OCTETS * 8 + lane / 4, first, 8 * j + e % 2);
        else if (bias && e < 2 && lane < 4 && own < Features::CHANNELS)
          bias_partials[walker * walker_stride + (first_group + group) * Features::CHANNELS + own] =
              narrow<BiasPartial>(total.at[e]);
      }
    }
  }
}
