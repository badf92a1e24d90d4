// How the warps that copy hand stages to those that multiply, within a block or a cluster of them.

#include "gate.cuh"

// Neighbouring blocks in a cluster of CLUSTER run at the same time, and reach each other's memory.
#define CLUSTERED __cluster_dims__(CLUSTER, 1, 1)

INLINE uint32 address_in_block(const void* shared, uint32 block) {
  uint32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address) : "r"(shared_address(shared)), "r"(block));
  return address;
}

INLINE void sync_cluster() {
  if constexpr (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// At this gate's like in a block of the cluster.
INLINE void arrive_in(int block, Gate& gate) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
               :: "r"(address_in_block(&gate, block)) : "memory");
}

// Starts the copy engine on aligned, contiguous bytes, and arrives once they are there. The blocks
// of a cluster all want the same bytes, so each fetches a share for all.
INLINE void copy_in_bulk(void* shared, const void* global, int bytes, Gate& gate) {
  const int share = bytes / CLUSTER, first = blockIdx.x % CLUSTER * share;
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               :: "r"(shared_address(&gate)), "r"(bytes) : "memory");
#define BULK_COPY(FORM, BLOCKS)                                                           \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" FORM   \
               " [%0], [%1], %2, [%3]" BLOCKS ";"                                         \
               :: "r"(shared_address(shared) + first),                                    \
                  "l"(static_cast<const char*>(global) + first), "r"(share),              \
                  "r"(shared_address(&gate)), "h"((unsigned short)((1 << CLUSTER) - 1))   \
               : "memory")
  if constexpr (CLUSTER == 1) BULK_COPY("", "");
  else BULK_COPY(".multicast::cluster", ", %4");
}

// A stage, and the parity of the times that the stages have gone round.
struct Cursor {
  int stage, round;

  INLINE Cursor(uint32 steps) : stage(steps % STAGES), round(steps / STAGES % 2) {}
  INLINE int previous() const { return stage ? stage - 1 : STAGES - 1; }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, round ^= 1;
  }
};

// Waits until the last stages are empty: a block has to outlive its copies, and the calls of its
// neighbours at its gates.
INLINE void outlive(Gate (&emptied)[STAGES], Cursor at) {
  for (int i = 0; i < STAGES; ++i, at.advance()) emptied[at.stage].await(at.round ^ 1);
}

// Through a shuffle, so that the compiler knows it to be the same across a warp.
INLINE int own_warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }
