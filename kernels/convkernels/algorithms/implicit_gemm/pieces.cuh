// Which elements of the filter gradient a warp of filter.cu holds.
//
// A warp's piece is made of fragments of 16 rows by 8 columns, four sums to a lane. Rows come in
// octets, eight channels of x for one tap. Columns are channels of y, for each place in the stack.

#include "places.cuh"

constexpr int TAP_BLOCKS = BLOCKS[0], CHUNKS = BLOCKS[1], COLUMN_BLOCKS = BLOCKS[2];
constexpr int GROUP_BLOCKS = BLOCKS[3];
constexpr int ALL_COLUMNS = STACK * COLUMN_TILES, FRAGMENTS = ROW_TILES * ALL_COLUMNS;

struct Piece {
  uint32 first_octet, chunk, block_column, first_group, walker;
  uint32 column, group, team;  // within the block

  // Blocks that read the same pixels are neighbours, so they meet in L2.
  INLINE Piece(Digits block, Digits warp) {
    first_octet = (block.next<TAP_BLOCKS>() * WARP_ROWS + warp.next<WARP_ROWS>()) * ROW_TILES * 2;
    chunk = block.next<CHUNKS>();
    block_column = block.next<COLUMN_BLOCKS>() * WARP_COLUMNS * COLUMN_TILES * 8;
    column = warp.next<WARP_COLUMNS>() * COLUMN_TILES * 8;
    first_group = block.next<GROUP_BLOCKS>() * Image::BLOCK_GROUPS;
    group = warp.next<Image::BLOCK_GROUPS>();
    walker = block.rest, team = TEAMS > 1 ? warp.rest : 0;
  }

  // The last octet of all, where the taps leave it free, holds ones: its sums are the bias's.
  INLINE bool has_ones() const {
    constexpr int LAST_WARP = TAP_BLOCKS * WARP_ROWS - 1;
    return BIAS_PLACE >= 0 && chunk == 0 && first_octet == LAST_WARP * ROW_TILES * 2;
  }

  // Where sum `e` of this lane's four in a fragment belongs.
  INLINE int place(uint32 fragment, uint32 e) const {
    constexpr int ROWS = Image::CHANNELS / MERGE, COLUMNS = Features::CHANNELS / MERGE;
    constexpr int STRIDE_K = GRADIENT_STRIDE[0], STRIDE_C = GRADIENT_STRIDE[1];
    constexpr int STRIDE_TAP = GRADIENT_STRIDE[2];
    const uint32 lane = threadIdx.x % 32;
    Digits digits{fragment};
    const uint32 own =
        block_column + column + digits.next<COLUMN_TILES>() * 8 + lane % 4 * 2 + e % 2;
    const int stacked = digits.next<STACK>(), octet = 2 * digits.rest + e / 2;
    if (first_group + group >= Image::GROUPS || own >= Features::CHANNELS) return NOWHERE;
    const int k = (first_group + group) * Features::CHANNELS + own;
    if (has_ones() && octet == 2 * ROW_TILES - 1 && lane < 4 && stacked == BIAS_PLACE)
      return IN_BIAS + k;

    // Of merged groups only the diagonal is wanted.
    Digits taps{first_octet + octet};
    const uint32 element = (chunk * OCTETS + taps.next<OCTETS>()) * 8 + lane / 4 -
                           (MERGE > 1 ? own / COLUMNS * ROWS : 0);
    if (taps.rest >= TAPS || element >= ROWS * Image::FOLD) return NOWHERE;
    const int folded = Image::FOLD > 1 ? element / ROWS : 0, across = taps.next<WINDOW_W>();
    // The further down y is read, the further up the window a sum belongs.
    const int tap = (int(taps.rest) * STACK + STACK - 1 - stacked) * WINDOW_W + across;
    return k * STRIDE_K + int(element - folded * ROWS) * STRIDE_C +
           (tap * Image::FOLD + folded) * STRIDE_TAP;
  }
};
