// Barriers in shared memory, by which the warps that copy hand stages to those that multiply.

#include "hardware.cuh"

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
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; "
                   "selp.u32 %0, 1, 0, p; }"
                   : "=r"(open) : "r"(shared_address(this)), "r"(parity) : "memory");
      if (open) return;
      if (tries == 1 << 26) __trap();
    }
  }
};
