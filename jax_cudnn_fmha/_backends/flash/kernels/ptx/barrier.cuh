// Barriers and fences among the warps of a block.
#pragma once

#include "ptx/basics.cuh"

// Hopper's mbarrier. A phase ends once all arrivals, and all bytes that they announce, are in.
struct AsyncBarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(arrivals));
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
                 :
                 : "r"(shared_address(this))
                 : "memory");
  }

  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Keeps the phase open until this thread's `cp.async` copies so far have landed.
  DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];"
                 :
                 : "r"(shared_address(this))
                 : "memory");
  }

  // Waits for the end of a phase. On a new barrier, phase -1 counts as ended.
  DEVICE void wait(u32 phase) {
    asm volatile(
        "{ .reg .pred done; again:"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
        :
        : "r"(shared_address(this)), "r"(phase % 2)
        : "memory");
  }
};

// The portable kernels synchronise with __syncthreads (see sm80/block.cuh), so the mbarriers in
// the code that they share with Hopper's do nothing.
struct NoBarrier {
  DEVICE void arrive_expecting(int) {}
  DEVICE void expect_copies() {}
  DEVICE void arrive() {}
  DEVICE void init(int) {}
  DEVICE void wait(u32) {}
};

using Barrier = Either<kIsPortable, NoBarrier, AsyncBarrier>;

// Makes this thread's stores to shared memory visible to TMA and WGMMA.
DEVICE void fence_async_proxy() {
  if constexpr (!kIsPortable) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders this thread's accesses to global memory with those of the TMA unit.
DEVICE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
