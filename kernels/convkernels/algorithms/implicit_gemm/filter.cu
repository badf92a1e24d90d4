// The filter gradient on tensor cores: (tap, x channel) pairs are the rows of a matrix product, y's
// channels its columns, and pixels are summed over.
//
// A persistent block keeps a piece of the gradient in registers and walks over tiles of pixels,
// reading x's patch once for all taps. Warps share out rows, columns, groups and, where the piece
// is small, the tile's pixels. Each walker writes sums of its own, which walkers.cu adds up.
//
// With STACK above 1, the taps down the window move y instead of x, and so count as columns. The
// product is then nearer a square, and passes through ldmatrix about half as often.
//
// Narrow layers are bound by device memory, wider ones by ldmatrix and by the partial sums.

#include "pipeline.cuh"

using Image = Patch<decltype(IMAGE)>;
using Features = Patch<decltype(FEATURES)>;
// One matrix instruction sums a STEP of pixels.
constexpr int OCTET_UNITS = 8 / PER_UNIT, STEP = 2 * PER_UNIT;
constexpr int OCTETS = Image::UNITS / OCTET_UNITS, PANEL = Features::PANEL;
constexpr int PIXELS = Image::EXTENT_N * Image::TILE_D * Image::TILE_H * Image::TILE_W;
constexpr int WINDOW_D = WINDOW[0], WINDOW_H = WINDOW[1], WINDOW_W = WINDOW[2];
constexpr int TAPS = WINDOW_D * WINDOW_H * WINDOW_W;
constexpr int TEAM = Image::BLOCK_GROUPS * WARP_ROWS * WARP_COLUMNS, TEAMS = WORKERS / 32 / TEAM;

#include "pieces.cuh"

using Sums = float[ROW_TILES][ALL_COLUMNS][4];
using Rows = uint32[ROW_TILES][4];
using Columns = uint32[COLUMN_TILES][2];
using Octets = int[ROW_TILES][2];

// Where an octet lies from the start of a window, in units.
INLINE int octet_place(int octet) {
  constexpr int GAP_D = GAPS[0], GAP_H = GAPS[1], GAP_W = GAPS[2];
  Digits digits{uint32(min(octet, TAPS * OCTETS - 1))};
  const int unit = digits.next<OCTETS>() * OCTET_UNITS;
  const uint32 w = digits.next<WINDOW_W>() * GAP_W, h = digits.next<WINDOW_H>() * GAP_H;
  const int row = digits.rest * GAP_D * Image::EXTENT_H + h;
  const int dealt = w % Image::STEP_W * (Image::ROW / Image::STEP_W) + w / Image::STEP_W;
  return row * Image::ROW_PITCH + dealt * Image::PIXEL_PITCH + unit * Image::UNIT_PITCH;
}

// Puts the bias gradient's ones in the place of the last octet.
INLINE void put_ones(Rows& a, bool ones) {
  constexpr uint32 ONES = same_type<Element, float32>   ? 0x3f800000
                          : same_type<Element, float16> ? 0x3c003c00 : 0x3f803f80;
  if (ones) a[ROW_TILES - 1][1] = a[ROW_TILES - 1][3] = ONES;
}

// Adds the products for one `place` in the stack.
INLINE void accumulate(Sums& sums, const Rows& a, const Columns& b, int place) {
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j)
      mma<Element>(sums[i][place * COLUMN_TILES + j], a[i], b[j]);
}

// ldmatrix cannot transpose 32-bit elements, so each lane reads its own, of two pixels. Every other
// pixel lies in other banks, but a warpgroup has to take them in the order of y's lines.
template <class Tensor> INLINE const uint32* own_word(const Unit* patch, int first, int which) {
  const int lane = threadIdx.x % 32;
  const int pixel = first + (WARPGROUPS ? 4 * which + lane % 4 : lane % 4 * 2 + which);
  return patch[Tensor::window(pixel) + lane / 16 * Tensor::UNIT_PITCH].at + lane / 4 % 4;
}

// The rows of a step, from pixel `first` on. `octets` are the places of each row tile's two octets.
INLINE void read_rows(Rows& a, const Unit* image, const Octets& octets, int first) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i) {
    if constexpr (sizeof(Element) == 2) {
      const int window = Image::window(first + lane / 16 * 8 + lane % 8);
      load_matrices<!Image::LINES>(a[i], shared_address(image) + 16 * window + 16 * octets[i][0]);
    } else {
#pragma unroll
      for (int k = 0; k < 4; ++k)
        a[i][k] = own_word<Image>(image, first, k / 2)[4 * octets[i][k % 2]];
      round_operand(a[i]);
    }
  }
}

// The columns of a step, for one `place` in the stack.
INLINE void read_features(Columns& b, const Unit* features, int first, int place) {
  const int down = place * STACK_GAP * Features::ROW_PITCH;
  if constexpr (sizeof(Element) == 2) {
    const uint32 row = shared_address(features) + 16 * Features::window(first + threadIdx.x % 16);
    read_columns<!Features::LINES>(b, row + 16 * down, Features::UNIT_PITCH);
  } else {
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
#pragma unroll
      for (int k = 0; k < 2; ++k)
        b[j][k] = own_word<Features>(features, first, k)[4 * (down + 2 * j * Features::UNIT_PITCH)];
      round_operand(b[j]);
    }
  }
}

// Starts a warpgroup's products for a step. Each instruction takes SPANNED places of the stack.
template <class Tile>
INLINE void start_step(Tile& sums, const Rows& a, const Unit* features, uint32 first) {
  constexpr int PLANE = Features::TILE_H * Features::TILE_W;
  constexpr int HALO = (Features::EXTENT_H - Features::TILE_H) * Features::TILE_W;
  constexpr int DOWN = STACK_GAP * Features::TILE_W;
  const uint32 pixel = first + (PLANE < PIXELS ? first / PLANE * HALO : 0);
  const uint32 along = Features::LINES
      ? pixel / PER_UNIT / PANEL * Features::PIXEL_PITCH + pixel / PER_UNIT % PANEL
      : pixel * PANEL;
  constexpr int APART =
      Features::LINES ? DOWN / PER_UNIT / PANEL * Features::PIXEL_PITCH : DOWN * PANEL;
  constexpr int ACROSS = Features::LINES ? 1 : SPANNED > 1 ? APART : Features::UNIT_PITCH;
  const uint32 start = matrix_start(shared_address(features)) + along;
#pragma unroll
  for (int place = 0; place < STACK; place += SPANNED)
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i)
      start_mma<Element, !Features::LINES>(
          reinterpret_cast<float (&)[SPANNED * COLUMN_TILES][4]>(sums[i][place * COLUMN_TILES]),
          a[i], panel_descriptor<PANEL>(start + place * APART, ACROSS));
}

// Adds a warp's next BATCH steps. Only warpgroups take more than one at a time.
template <class Tile>
INLINE void multiply(Tile& sums, const Unit* image, const Unit* features, const Octets& octets,
                     int first, bool ones) {
  Rows a[BATCH];
#pragma unroll
  for (int step = 0; step < BATCH; ++step) {
    read_rows(a[step], image, octets, first + STEP * TEAMS * step);
    put_ones(a[step], ones);
  }
  if constexpr (WARPGROUPS) {
    open_mmas();
#pragma unroll
    for (int step = 0; step < BATCH; ++step)
      start_step(sums, a[step], features, first + STEP * TEAMS * step);
    close_mmas();
    await_mmas<1>();
  } else {
#pragma unroll
    for (int place = 0; place < STACK; ++place) {
      Columns b;
      read_features(b, features, first, place);
      accumulate(sums, a[0], b, place);
    }
  }
}

// If the pixels are SPLIT, it writes `partials` and their `places`, and otherwise the gradients.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
implicit_gemm_filter(const Element* __restrict__ x, const Element* __restrict__ y,
                     Quad* __restrict__ partials, Places* __restrict__ places,
                     Result* __restrict__ gradient, Bias* __restrict__ bias, const int tiles,
                     const int walkers) {
  Unit* shared = shared_memory<Unit>();
  if constexpr (PANEL > 1) shared += -shared_address(shared) % 1024 / 16;

  const uint32 lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Piece piece({blockIdx.x}, {warp});
  const int team = piece.team;
  const bool ones = piece.has_ones();
  const auto first_quad = [&](uint64 block) {
    return (block * TEAM + warp % TEAM) * FRAGMENTS * 32 + lane;
  };
  // The walkers and teams that have the same piece share this out, while their first tiles travel.
  const auto note_places = [&] {
    constexpr int PIECES = TAP_BLOCKS * CHUNKS * COLUMN_BLOCKS * GROUP_BLOCKS;
#pragma unroll 1
    for (int f = piece.walker * TEAMS + team; f < FRAGMENTS; f += walkers * TEAMS)
      places[first_quad(blockIdx.x % PIECES) + f * 32] = {
          {piece.place(f, 0), piece.place(f, 1), piece.place(f, 2), piece.place(f, 3)}};
  };

  Octets octets;
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
    for (int half = 0; half < 2; ++half)
      octets[i][half] =
          octet_place(piece.first_octet + 2 * i + (sizeof(Element) == 2 ? lane / 8 % 2 : half)) +
          piece.group * Image::UNITS * Image::UNIT_PITCH;
  const int columns_at = FEATURES_AT + (piece.group * Features::UNITS + piece.column / PER_UNIT) /
                                           (Features::LINES ? 1 : PANEL) * Features::UNIT_PITCH;

  const auto corner = [&](int item, int unit) {
    return corner_of(piece.walker + item * walkers, piece.first_group, unit);
  };
  const int x_unit = piece.chunk * Image::UNITS, y_unit = piece.block_column / PER_UNIT;
  Image::Fetched x_fetched;
  Features::Fetched y_fetched;
  Sums sums;
  const bool worker = run_pipeline(
      shared, (tiles - piece.walker + walkers - 1) / walkers,
      [&] {
        if constexpr (SPLIT) note_places();
        clear(sums);
      },
      [&](int item, Unit* stage) {
        Image::copy(stage, x, corner(item, x_unit));
        Features::copy(stage + FEATURES_AT, y, corner(item, y_unit));
      },
      [&](int item) {
        Image::fetch(x_fetched, x, corner(item, x_unit));
        Features::fetch(y_fetched, y, corner(item, y_unit));
      },
      [&](int item, Unit* stage) {
        Image::deposit(stage, x_fetched, x, corner(item, x_unit));
        Features::deposit(stage + FEATURES_AT, y_fetched, y, corner(item, y_unit));
      },
      [&](int, Unit* stage) {
#pragma unroll 1
        for (int start = STEP * team; start < PIXELS; start += STEP * TEAMS * UNROLL) {
          if constexpr (WARPGROUPS) pin(sums);
#pragma unroll
          for (int step = 0; step < UNROLL; step += BATCH) {
            const int first = start + STEP * TEAMS * step;
            if (PIXELS % (STEP * TEAMS * UNROLL) == 0 || first < PIXELS)
              multiply(sums, stage, stage + columns_at, octets, first, ones);
          }
          if constexpr (WARPGROUPS) await_mmas<0>(), pin(sums);
        }
      },
      [](int) {});
  if (!worker) return;

  // Teams add their sums up in shared memory, ROUND fragments at a time, and take turns to write.
  Quad* const exchange = reinterpret_cast<Quad*>(shared) + threadIdx.x % (32 * TEAM);
  const auto slot = [&](int owner, int f) -> Quad& {
    return exchange[(f % ROUND * TEAMS + owner) * TEAM * 32];
  };
  const auto own = [&](int f) -> Quad {
    const auto& four = sums[f / ALL_COLUMNS][f % ALL_COLUMNS];
    return {{four[0], four[1], four[2], four[3]}};
  };
  const auto write = [&](Quad total, int f) {
    if constexpr (SPLIT) {
      partials[first_quad(blockIdx.x) + f * 32] = total;
    } else {
#pragma unroll
      for (int e = 0; e < 4; ++e) emit(gradient, bias, piece.place(f, e), total.at[e]);
    }
  };
#pragma unroll
  for (int first = 0; first < FRAGMENTS; first += ROUND) {
    const int end = min(first + ROUND, FRAGMENTS);
    if constexpr (TEAMS > 1) __syncthreads();
#pragma unroll
    for (int f = first; f < first + ROUND && f < FRAGMENTS; ++f) {
      if constexpr (TEAMS > 1) slot(team, f) = own(f);
      else write(own(f), f);
    }
    if constexpr (TEAMS > 1) {
      __syncthreads();
#pragma unroll 2
      for (int f = first + team; f < end; f += TEAMS) {
        Quad total = slot(0, f);
#pragma unroll
        for (int owner = 1; owner < TEAMS; ++owner) add(total, slot(owner, f));
        write(total, f);
      }
    }
  }
}
