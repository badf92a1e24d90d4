// What surrounds a timed run.

// Holds the stream until the host has queued the whole run and says so, or for limit_ns.
extern "C" __global__ void hold(const volatile int64* released, int64 limit_ns) {
  const auto now_ns = [] {
    int64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  };
  const int64 deadline = now_ns() + limit_ns;
  while (!*released && now_ns() < deadline) {}
}

// Evicts the L2 by reading zeros. Writing would leave dirty lines for the timed run to write back.
extern "C" __global__ void evict(Vector<uint32, 4>* zeros, int64 size) {
  uint32 any = 0;
  const int64 step = int64(gridDim.x) * blockDim.x;
#pragma unroll 4
  for (int64 i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += step) {
    const Vector<uint32, 4> words = zeros[i];
    any |= words.at[0] | words.at[1] | words.at[2] | words.at[3];
  }
  if (any) zeros->at[0] = 0;  // Keeps the loads alive.
}
