// How one loading thread feeds the warps that compute.
#pragma once

#include "ptx/barrier.cuh"

// The first warpgroup of a block produces, and the other two consume.
constexpr int kProducerWarps = 4, kConsumerWarps = 8;
constexpr int kThreads = 32 * (kProducerWarps + kConsumerWarps);

// A ring of slots in shared memory. Both sides number their turns from 0, and take them in order.
template <typename Slot, int kStages>
struct Pipeline {
  Slot slots[kStages];
  Barrier filled[kStages], emptied[kStages];

  DEVICE void init() {
    for (int i = 0; i < kStages; ++i) {
      filled[i].init(1);
      emptied[i].init(kConsumerWarps);
    }
  }

  // For the producer, which then fills the slot and arrives on `done`.
  DEVICE Slot& acquire(u32 turn) {
    emptied[turn % kStages].wait(turn / kStages - 1);
    return slots[turn % kStages];
  }

  DEVICE Barrier& done(u32 turn) { return filled[turn % kStages]; }

  // For each consumer warp.
  DEVICE Slot& wait(u32 turn) {
    done(turn).wait(turn / kStages);
    return slots[turn % kStages];
  }

  DEVICE void release(u32 turn) {
    if (lane_index() == 0) emptied[turn % kStages].arrive();
  }
};

// The block's dynamic shared memory, once its barriers are ready.
template <typename Shared>
DEVICE Shared& start_block() {
  static_assert(sizeof(Shared) <= Variant::kSharedBytes);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init();
    fence_async_proxy();
  }
  __syncthreads();
  return shared;
}
