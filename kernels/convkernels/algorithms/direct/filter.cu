// Computes the filter gradient, with no sum that spans blocks.
//
// A tile is Y_TILE by X_TILE channels of one tap. Its terms are the samples and positions at which
// that tap lands, dealt to up to a block's worth of lanes, whose sums meet in a fixed tree.

#include "filter_terms.cuh"

// Whether threadIdx.x runs along the tiles, or along the lanes.
constexpr bool ALONG_TILES = ALONG_CHANNELS || STAGED;

extern "C" __global__ void __launch_bounds__(THREADS)
    direct_filter(const Element* __restrict__ x, const Element* __restrict__ y,
                  Result* __restrict__ w, const Layer layer) {
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int lanes = ALONG_TILES ? blockDim.y : blockDim.x;
  const int lane = ALONG_TILES ? threadIdx.y : threadIdx.x;
  const int slot = ALONG_TILES ? threadIdx.x : threadIdx.y;
  const Index tile = Index(blockIdx.x) * (THREADS / lanes) + slot;
  const bool active = tile < layer.tiles.count;
  const auto [place] = layer.tiles(active ? tile : 0);

  float totals[TILE] = {};
  const Terms terms(x, y, layer, place);
  if (active && terms.count) {
    if constexpr (STAGED) sum_together(totals, terms, layer, place, thread, lane);
    else sum_alone(totals, terms, layer, place, lane, lanes);
  }

  const auto meeting = shared_memory<float[THREADS]>();
  const int apart = ALONG_TILES ? blockDim.x : 1;
#pragma unroll
  for (int i = 0; i < TILE; ++i) meeting[i][thread] = totals[i];
  for (int half = lanes / 2; half > 0; half /= 2) {
    __syncthreads();
    if (lane >= half) continue;
#pragma unroll
    for (int i = 0; i < TILE; ++i) meeting[i][thread] += meeting[i][thread + half * apart];
  }

  if (!active || lane > 0) return;
  w += place[GROUP] * layer.y_per_group * layer.w.outer;
#pragma unroll
  for (int a = 0; a < 3; ++a) w += place[a] * layer.w.along[a];
#pragma unroll 1
  for (int i = 0; i < TILE; ++i) {
    const Index k = place[Y_CHANNEL] + i / X_TILE, c = place[X_CHANNEL] + i % X_TILE;
    if (k < layer.y_per_group && c < layer.x_per_group)
      w[k * layer.w.outer + c * layer.w.channels.one] = narrow<Result>(meeting[i][thread]);
  }
}
