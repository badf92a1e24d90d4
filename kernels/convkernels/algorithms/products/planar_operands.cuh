// The operands of planar.cu, in global and in shared memory, and the tiles that they are cut into.

#include "handover.cuh"
#include "panels.cuh"

constexpr int LOADERS = 128, TEAM = WARPGROUPS / TEAMS, ROW_TILES = ROWS / 64 / TEAM;
constexpr int STAGE_BYTES = (ROWS + COLUMNS) * LINE_BYTES, OUTLET_BYTES = 16 * LINE_BYTES;
constexpr int TILES = TILES_DOWN * TILES_ACROSS * PIECES;

// `LENGTH` is a sample's share of the run. A result has only the first `STORED` of it in memory.
template <class Fields> struct Operand {
  static constexpr int LINES = Fields{}[0], LENGTH = Fields{}[1], STORED = Fields{}[2];
  static constexpr int RUN = Fields{}[3] * LENGTH, WIDTH = Fields{}[4];
  static constexpr int64 PITCH = Fields{}[5], SAMPLE_STRIDE = Fields{}[6];

  static INLINE int64 offset(int line, uint32 along) {
    if constexpr (RUN == LENGTH) return line * PITCH + along;
    else return line * PITCH + along / LENGTH * SAMPLE_STRIDE + along % LENGTH;
  }
};

using A = Operand<decltype(A_FIELDS)>;
using B = Operand<decltype(B_FIELDS)>;
using C = Operand<decltype(C_FIELDS)>;

struct Tile {
  int row, column, piece;

  // Neighbouring clusters share their columns, which are the large operand.
  INLINE Tile(uint32 index)
      : row(index / CLUSTER % TILES_DOWN * ROWS),
        column(index / CLUSTER / TILES_DOWN % TILES_ACROSS * COLUMNS),
        piece(index / CLUSTER / TILES_DOWN / TILES_ACROSS + index % CLUSTER) {}
};

struct Shared {
  char stages[STAGES][STAGE_BYTES];
  Gate filled[STAGES], emptied[STAGES], turn[TEAMS];
  alignas(LINE_BYTES) char outlets[4 * WARPGROUPS][OUTLET_BYTES];
};
