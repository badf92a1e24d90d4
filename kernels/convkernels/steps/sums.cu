// Sums a strided array over some of its axes, in a fixed order. Bound by memory bandwidth.
//
// threadIdx.x runs along whichever of the kept and the summed axes is contiguous, WIDTH elements a
// thread. The lanes that share a sum meet in shared memory. Blocks along the grid's y axis each
// take a share of the terms and write a partial sum, which a second launch adds up.

using Index = Either<WIDE, int64, int>;

#include "early.cuh"
#include "packed.cuh"
#include "walk.cuh"

constexpr int SOURCE = 0, TARGET = 1, KEPT_WIDTH = ALONG_KEPT ? WIDTH : 1;
constexpr int IN_FLIGHT = WIDTH * sizeof(Source) < 8 ? 8 : 4;

struct Nests {
  Walk<KEPT_RANK, 2> kept;
  Walk<SUMMED_RANK, 2> summed;
  Index element_step, share_step;  // in the target
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    sums(const Source* source, Result* __restrict__ target, const Nests nests) {
  await_earlier_kernels();
  __shared__ float meeting[KEPT_WIDTH][MAX_THREADS];
  const int lanes = ALONG_KEPT ? blockDim.y : blockDim.x;
  const int lane = ALONG_KEPT ? threadIdx.y : threadIdx.x;
  const Index kept = ALONG_KEPT ? Index(blockIdx.x) * blockDim.x + threadIdx.x
                                : Index(blockIdx.x) * blockDim.y + threadIdx.y;
  const bool active = kept < nests.kept.count;
  const Place<2> place = nests.kept(active ? kept : 0);

  // A lane can have millions of terms, more than a running float adds up accurately.
  double totals[KEPT_WIDTH] = {};
  const Index stride = lanes * gridDim.y, count = active ? nests.summed.count : 0;
  for (Index first = blockIdx.y * lanes + lane; first < count; first += stride * IN_FLIGHT) {
    Packed<Source, WIDTH> terms[IN_FLIGHT] = {};
#pragma unroll
    for (int t = 0; t < IN_FLIGHT; ++t)
      if (first + t * stride < count)
        terms[t].load(source + (place.on[SOURCE] + nests.summed(first + t * stride).on[SOURCE]));
    float recent[KEPT_WIDTH] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT * WIDTH; ++i)
      recent[i % KEPT_WIDTH] += widen(terms[i / WIDTH][i % WIDTH]);
#pragma unroll
    for (int i = 0; i < KEPT_WIDTH; ++i) totals[i] += recent[i];
  }

  const int thread = threadIdx.y * blockDim.x + threadIdx.x, apart = ALONG_KEPT ? blockDim.x : 1;
  float values[KEPT_WIDTH];
#pragma unroll
  for (int i = 0; i < KEPT_WIDTH; ++i) meeting[i][thread] = values[i] = totals[i];
  for (int half = lanes / 2; half > 0; half /= 2) {
    __syncthreads();
    if (lane < half) {
#pragma unroll
      for (int i = 0; i < KEPT_WIDTH; ++i)
        meeting[i][thread] = values[i] += meeting[i][thread + half * apart];
    }
  }

  if (!active || lane > 0) return;
  Result* const first = target + (place.on[TARGET] + Index(blockIdx.y) * nests.share_step);
#pragma unroll
  for (int i = 0; i < KEPT_WIDTH; ++i) first[i * nests.element_step] = narrow<Result>(values[i]);
}
