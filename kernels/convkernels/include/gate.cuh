// A barrier in shared memory, at which some threads arrive and others wait.

#include "hardware.cuh"

// Hopper can put a waiting warp to sleep.
#if __CUDA_ARCH__ >= 900
#define GATE_WAIT "mbarrier.try_wait"
#else
#define GATE_WAIT "mbarrier.test_wait"
#endif

struct Gate {
  uint64 state;

  INLINE void expect(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;"
                 :: "r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
  }

  // Arrives later, once all the copies that this thread has started are done.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                 :: "r"(shared_address(this)) : "memory");
  }

  // Until the round of this parity is complete; round -1 is from the start. A wait of many seconds
  // can only be a fault, so it ends the kernel.
  INLINE void await(int parity) {
    for (uint32 tries = 0;; ++tries) {
      uint32 open;
      asm volatile("{ .reg .pred p; " GATE_WAIT ".parity.shared.b64 p, [%1], %2; "
                   "selp.u32 %0, 1, 0, p; }"
                   : "=r"(open) : "r"(shared_address(this)), "r"(parity) : "memory");
      if (open) return;
      if (tries == 1 << 26) break;
    }
    // After a __trap, ptxas would not use the registers that `take_registers` adds.
    asm volatile("brkpt;");
  }
};
