extern "C" __global__ void stall(int64 limit_ns) {
  int64 start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < limit_ns);
}
