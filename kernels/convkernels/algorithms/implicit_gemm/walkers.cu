// Adds up, in a fixed order, the fragments that filter.cu's walkers left, and takes each sum to its
// place. Bound by the latency of L2, where they still lie.
//
// threadIdx.x runs along a walker's sums, and threadIdx.y shares out the walkers.

#include "early.cuh"
#include "places.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
sum_walkers(const Quad* partials, const Places* places, Result* gradient, Bias* bias,
            const int walkers) {
  await_earlier_kernels();
  __shared__ Quad meeting[MAX_THREADS];
  const uint32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const uint64 apart = gridDim.x * blockDim.x;
  Places own{};
  if (threadIdx.y == 0) own = places[index];
  Quad total{};
#pragma unroll 1
  for (int first = threadIdx.y; first < walkers; first += IN_FLIGHT * blockDim.y) {
    Quad terms[IN_FLIGHT] = {};
#pragma unroll
    for (int t = 0; t < IN_FLIGHT; ++t) {
      const int walker = first + t * blockDim.y;
      if (walker < walkers) terms[t] = partials[walker * apart + index];
    }
#pragma unroll
    for (int t = 0; t < IN_FLIGHT; ++t) add(total, terms[t]);
  }
  meeting[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0) return;
#pragma unroll 4
  for (int row = 1; row < blockDim.y; ++row) add(total, meeting[row * blockDim.x + threadIdx.x]);
#pragma unroll
  for (int e = 0; e < 4; ++e) emit(gradient, bias, own.at[e], total.at[e]);
}
