// Barriers and fences among the warps of a block.
#pragma once

#include "ptx/basics.cuh"

// An mbarrier. A phase ends once all arrivals, and all bytes that they announce, are in.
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

// Where all warps go in step, as sm80/block.cuh has them, there is nothing to wait for.
struct NoBarrier {
  DEVICE void arrive_expecting(int) {}
  DEVICE void arrive() {}
  DEVICE void init(int) {}
  DEVICE void wait(u32) {}
};

using Barrier = Either<kIsPortable, NoBarrier, AsyncBarrier>;

// Waits for the 128 threads of a warpgroup, if `takes_part`. The id is a constant because ptxas
// reserves all 16 named barriers for a run-time id, which halves the occupancy of an SM120.
template <int kId>
DEVICE void sync_named_barrier(bool takes_part) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p bar.sync %0, 128; }"
               :
               : "n"(kId), "r"(u32{takes_part})
               : "memory");
}

// Shows this thread's stores in shared memory to the TMA unit and the tensor cores.
DEVICE void fence_async_proxy() {
  if constexpr (!kIsPortable) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders this thread's accesses to global memory with those of the TMA unit.
DEVICE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
