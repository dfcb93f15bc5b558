// Tiny kernels for test_emulator.py. Each makes the mistake in its name if `is_faulty`, and
// otherwise copies `from` to `to`. A block has 64 threads, and each thread moves 16 bytes.
#include "ptx/floats.cuh"

struct Arguments {
  const uint4* from;
  int is_faulty;
  uint4* to;
};

#define PROBE(name) extern "C" __global__ void name(const Arguments a)

DEVICE uint4* slots() { return reinterpret_cast<uint4*>(shared_memory()); }

PROBE(no_store) {
  if (!a.is_faulty) a.to[threadIdx.x] = a.from[threadIdx.x];
}

PROBE(no_wait) {
  start_copy(shared_address(slots() + threadIdx.x), a.from + threadIdx.x, true);
  commit_copies();
  a.is_faulty ? wait_for_copies<1>() : wait_for_copies<0>();
  a.to[threadIdx.x] = slots()[threadIdx.x];
}

PROBE(no_barrier) {
  __shared__ uint4 exchanged[64];
  exchanged[threadIdx.x ^ 32] = a.from[threadIdx.x ^ 32];
  a.is_faulty ? __syncwarp() : __syncthreads();
  a.to[threadIdx.x] = exchanged[threadIdx.x];
}

PROBE(deadlock) {
  const bool strays = a.is_faulty && threadIdx.x == 5;
  strays ? __syncwarp() : __syncthreads();
  a.to[threadIdx.x] = a.from[threadIdx.x];
}

PROBE(divergence) {
  if (a.is_faulty && threadIdx.x == 5) __syncwarp();
  a.to[threadIdx.x] = a.from[32 * warp_index() + lane_index()];
}

PROBE(read_past_the_end) { a.to[threadIdx.x] = a.from[threadIdx.x + a.is_faulty]; }
PROBE(write_before_the_start) { (a.to - a.is_faulty)[threadIdx.x] = a.from[threadIdx.x]; }

PROBE(shared_overrun) {
  store_shared(shared_address(slots() + threadIdx.x + a.is_faulty), a.from[threadIdx.x]);
  a.to[threadIdx.x] = slots()[threadIdx.x];
}

PROBE(misalignment) {
  const char* const first = reinterpret_cast<const char*>(a.from) - 8 * a.is_faulty;
  a.to[threadIdx.x] = reinterpret_cast<const uint4*>(first)[threadIdx.x];
}

// Not a probe: it runs the conversions over arrays.
struct Conversions {
  const float* wide;
  int count;
  bfloat16* to_bfloat16;
  float16* to_float16;
  float* from_float16;
};

extern "C" __global__ void convert(const Conversions a) {
  for (int i = threadIdx.x; i < a.count; i += blockDim.x) {
    narrow(a.to_bfloat16[i], a.wide[i]);
    narrow(a.to_float16[i], a.wide[i]);
    a.from_float16[i] = widen(a.to_float16[i]);
  }
}
