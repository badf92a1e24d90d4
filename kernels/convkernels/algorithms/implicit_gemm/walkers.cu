// Adds up, in a fixed order, the fragments that filter.cu's walkers left, and sorts the sums into
// the gradient. Bound by the latency of L2, where they still lie.
//
// threadIdx.x runs along a walker's sums, and threadIdx.y shares out the walkers.

#include "pieces.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
sum_walkers(const Quad* __restrict__ partials, Result* __restrict__ gradient,
            Bias* __restrict__ bias, const int walkers, const Pieces pieces) {
  __shared__ Quad meeting[MAX_THREADS];
  uint32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const uint64 apart = gridDim.x * blockDim.x;
  Quad total{};
  for (int first = threadIdx.y; first < walkers; first += IN_FLIGHT * blockDim.y) {
    Quad terms[IN_FLIGHT] = {};
#pragma unroll
    for (int t = 0; t < IN_FLIGHT; ++t) {
      const int walker = first + t * blockDim.y;
      if (walker < walkers) terms[t] = partials[walker * apart + index];
    }
#pragma unroll
    for (int i = 0; i < 4 * IN_FLIGHT; ++i) total.at[i % 4] += terms[i / 4].at[i % 4];
  }
  meeting[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y >= 4) return;

  const uint32 lane = Pieces::take(index, 32);
  const uint32 j = Pieces::take(index, pieces.stack * pieces.column_tiles);
  const uint32 i = Pieces::take(index, pieces.row_tiles);
  const uint32 warp =
      Pieces::take(index, pieces.warp_rows * pieces.warp_columns * pieces.block_groups);
  const Piece piece = pieces.of(index, warp);
#pragma unroll 1
  for (int e = threadIdx.y; e < 4; e += blockDim.y) {
    float sum = 0;
#pragma unroll 8
    for (int row = 0; row < blockDim.y; ++row) sum += meeting[row * blockDim.x + threadIdx.x].at[e];
    pieces.emit(gradient, bias, sum, piece, i, j, lane, e);
  }
}
