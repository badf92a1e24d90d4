// Which elements of the filter gradient a warp of filter.cu holds.
//
// A warp's piece is made of fragments of 16 rows by 8 columns, four sums to a lane. Rows come in
// octets, eight channels of x for one tap. Columns are channels of y, for each of `stack` taps.

struct Piece { uint32 first_octet, chunk, block_column, column, first_group, group, walker, team; };

// filter.py's `_pieces`. Constants to filter.cu, and an argument to walkers.cu.
struct Pieces {
  uint32 tap_blocks, chunks, column_blocks, group_blocks;
  uint32 warp_rows, warp_columns, block_groups;
  uint32 row_tiles, stack, column_tiles;
  uint32 octets, taps, window_width, fold;
  uint32 groups, merged, x_channels, y_channels;  // channels are of one group, before merging
  int bias_place;                                 // in the stack, or -1
  int stride_k, stride_c, stride_tap;

  // Blocks that read the same pixels are neighbours, so they meet in L2.
  INLINE Piece of(uint32 block, uint32 warp) const {
    Piece piece;
    const uint32 tap_block = take(block, tap_blocks);
    piece.first_octet = (tap_block * warp_rows + take(warp, warp_rows)) * row_tiles * 2;
    piece.chunk = take(block, chunks);
    piece.block_column = take(block, column_blocks) * warp_columns * column_tiles * 8;
    piece.column = take(warp, warp_columns) * column_tiles * 8;
    piece.first_group = take(block, group_blocks) * block_groups;
    piece.group = take(warp, block_groups);
    piece.walker = block, piece.team = warp;
    return piece;
  }

  // The last octet of all, where the taps leave it free, holds ones: its sums are the bias's.
  INLINE bool has_ones(Piece piece) const {
    return bias_place >= 0 && piece.chunk == 0 &&
           piece.first_octet == (tap_blocks * warp_rows - 1) * row_tiles * 2;
  }

  // Writes sum `e` of a lane's four, of the fragment in row `i` and column `j`.
  INLINE void emit(Result* gradient, Bias* bias, float sum, Piece piece, uint32 i, uint32 j,
                   uint32 lane, uint32 e) const {
    const uint32 group = piece.first_group + piece.group, width = merged * y_channels;
    const uint32 column =
        piece.block_column + piece.column + take(j, column_tiles) * 8 + lane % 4 * 2 + e % 2;
    if (group >= groups || column >= width) return;
    const int k = group * width + column;
    if (has_ones(piece) && i == row_tiles - 1 && e >= 2 && lane < 4 && j == bias_place)
      bias[k] = narrow<Bias>(sum);

    uint32 tap = piece.first_octet + 2 * i + e / 2;
    // Of merged groups only the diagonal is wanted.
    uint32 element = (piece.chunk * octets + take(tap, octets)) * 8 + lane / 4;
    if (merged > 1) element -= column / y_channels * x_channels;
    if (tap >= taps || element >= x_channels * fold) return;
    const int c = fold > 1 ? take(element, x_channels) : element;
    const uint32 across = take(tap, window_width);
    // The further down y is read, the further up the window a sum belongs.
    tap = ((tap * stack + stack - 1 - j) * window_width + across) * fold + (fold > 1 ? element : 0);
    gradient[k * stride_k + c * stride_c + int(tap) * stride_tap] = narrow<Result>(sum);
  }

  // Splits off the lowest digit.
  static INLINE uint32 take(uint32& number, uint32 base) {
    const uint32 digit = number % base;
    number /= base;
    return digit;
  }
};

using Quad = Vector<float, 4>;
