// A kernel whose file calls this is launched as soon as the blocks of the one before it in the
// stream have ended, without waiting for their writes. From sm_90 on that saves a microsecond.
//
// The call must come first. What earlier kernels wrote must not be read through a __restrict__
// pointer, since the compiler is free to move such a read above the call.

INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
