// TMA, Hopper's asynchronous bulk copies between global and shared memory. One thread issues each.
#pragma once

#include "common/token_view.cuh"
#include "ptx/barrier.cuh"

DEVICE void tma_load(u32 to, const OpaqueMap& map, Corner at, int column, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(&map), "r"(column), "r"(at.head), "r"(at.token), "r"(at.batch),
        "r"(shared_address(&done))
      : "memory");
}

DEVICE void tma_prefetch(const TensorMap& map, Corner at, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :
               : "l"(&map), "r"(column), "r"(at.head), "r"(at.token), "r"(at.batch));
}

DEVICE void tma_store(u32 from, const TensorMap& map, Corner at, int column) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
               :
               : "r"(from), "l"(&map), "r"(column), "r"(at.head), "r"(at.token), "r"(at.batch)
               : "memory");
}

// Loads a contiguous struct. The portable kernels have no TMA, so there the whole block calls this.
template <typename T>
DEVICE void bulk_load(T& to, const void* from, Barrier& done) {
  if constexpr (kIsPortable) {
    static_assert(sizeof(T) <= 16 * 128);
    const u32 own = 16 * threadIdx.x;
    if (own < sizeof(T))
      start_copy(shared_address(&to) + own, static_cast<const char*>(from) + own, true);
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        :
        : "r"(shared_address(&to)), "l"(from), "n"(sizeof(T)), "r"(shared_address(&done))
        : "memory");
  }
}

// Adds floats from shared memory to global memory, each atomically.
template <typename T>
DEVICE void bulk_add(T* to, const T& from) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(to), "r"(shared_address(&from)), "n"(sizeof(T))
               : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until the leader's bulk stores have read their shared memory, which the warp may then
// overwrite or release.
DEVICE void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

// Waits until the leader's bulk stores are complete, so that its own fences cover what they wrote.
DEVICE void wait_until_stores_are_done() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  __syncwarp();
}
