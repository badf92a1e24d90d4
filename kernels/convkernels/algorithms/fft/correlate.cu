// c[g, i, j, f] = sum over r of a[g, i, r, f] * conj(b[g, j, r, f]) / length, on spectra.
//
// Threads run along the frequency f, which is contiguous, and each holds a TILE_I x TILE_J tile of
// sums in registers. Blocks that share a range of frequencies are neighbours, so what one loads the
// next finds in L2. Bound by memory for few rows, and by L2 bandwidth for many.

struct alignas(8) Complex { float real, imaginary; };
struct Strides { int64 group, row, column; };
struct Shape { int64 groups, rows, columns, terms, frequencies, length; Strides a, b, c; };

extern "C" __global__ void __launch_bounds__(THREADS)
    correlate(const Complex* __restrict__ a, const Complex* __restrict__ b, Complex* __restrict__ c,
              const Shape shape) {
  const uint32 down = ceil_div(shape.rows, TILE_I), across = ceil_div(shape.columns, TILE_J);
  const uint32 tile = blockIdx.x % (down * across), rest = blockIdx.x / (down * across);
  const int64 row = tile % down * TILE_I, column = tile / down * TILE_J;
  const int64 group = rest % uint32(shape.groups);
  const int64 frequency = int64(rest / uint32(shape.groups)) * THREADS + threadIdx.x;
  if (frequency >= shape.frequencies) return;
  a += group * shape.a.group + row * shape.a.row + frequency;
  b += group * shape.b.group + column * shape.b.row + frequency;
  c += group * shape.c.group + row * shape.c.row + column * shape.c.column + frequency;

  Complex sums[TILE_I][TILE_J] = {};
#pragma unroll 2
  for (int64 r = 0; r < shape.terms; ++r, a += shape.a.column, b += shape.b.column) {
    Complex left[TILE_I], right[TILE_J];
#pragma unroll
    for (int i = 0; i < TILE_I; ++i) left[i] = a[row + i < shape.rows ? i * shape.a.row : 0];
#pragma unroll
    for (int j = 0; j < TILE_J; ++j) right[j] = b[column + j < shape.columns ? j * shape.b.row : 0];
#pragma unroll
    for (int i = 0; i < TILE_I; ++i)
#pragma unroll
      for (int j = 0; j < TILE_J; ++j) {
        Complex& sum = sums[i][j];
        sum.real = fmaf(left[i].real, right[j].real, sum.real);
        sum.real = fmaf(left[i].imaginary, right[j].imaginary, sum.real);
        sum.imaginary = fmaf(left[i].imaginary, right[j].real, sum.imaginary);
        sum.imaginary = fmaf(-left[i].real, right[j].imaginary, sum.imaginary);
      }
  }

  const float scale = 1.f / shape.length;
#pragma unroll
  for (int i = 0; i < TILE_I; ++i)
#pragma unroll
    for (int j = 0; j < TILE_J; ++j)
      if (row + i < shape.rows && column + j < shape.columns)
        c[i * shape.c.row + j * shape.c.column] = {sums[i][j].real * scale,
                                                   sums[i][j].imaginary * scale};
}
