// Deterministic sums of dQ: each share's semaphore lets the tiles of keys add in ascending order.
//
// The fences take about as long as a step. So a consumer warpgroup only stages its share, and a
// warp of the producer, its adder, waits for the semaphore.
#pragma once
#include "epilogue/dq_sums.cuh"
#include "sm90/dq_exchange.cuh"

// The barriers between a consumer warpgroup and its adder. `step` counts in the ring `steps`.
struct Handover {
  Barrier staged, read;

  DEVICE void init() { staged.init(4), read.init(1); }

  // Each consumer warp calls this before it writes its staging memory.
  DEVICE void wait_until_free(u32 step) { read.wait(step - 1); }

  DEVICE void give(u32 step, const float (&d_query)[kShareColumns / 2], Staging& staging) {
    wait_until_free(step);
    stage_sums(d_query, staging);
    if (lane_index() == 0) staged.arrive();
  }

  // The adder's part. `sums` and `staging` are those of the warpgroup's first warp.
  DEVICE void add(u32 step, WarpSums* sums, Staging* staging, u32* semaphore, u32 key_tile) {
    while (__any_sync(kWholeWarp, load_acquire(semaphore) != key_tile)) continue;
    fence_async_proxy_global();
    staged.wait(step);
    if (is_leader()) {
#pragma unroll
      for (int warp = 0; warp < 4; ++warp) bulk_add(sums + warp, sums_in(staging[warp]));
      commit_stores();
    }
    wait_until_stores_have_read();
    if (is_leader()) read.arrive();
    wait_until_stores_are_done();
    if (is_leader()) store_release(semaphore, key_tile + 1);
  }
};
