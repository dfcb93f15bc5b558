// Stands in for a collective that waits for a peer: it runs until the host says so, or time is up.
extern "C" __global__ void spin(const volatile int* stop, long long nanoseconds) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (!*stop && now - start < nanoseconds);
}
