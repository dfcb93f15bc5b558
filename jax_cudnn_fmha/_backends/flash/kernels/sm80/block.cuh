// A portable block has no producer, since every warp would get as few registers as that leaves.
//
// All threads work out the same schedule and issue `cp.async`, and then go through the steps
// together. So a ring's slot is full after `await_copies`, and one that was read before that is
// free.
#pragma once

#include "common/pipeline.cuh"

// For all but the block's latest groups of copies.
template <int kStillRunning = 0>
DEVICE void await_copies() {
  wait_for_copies<kStillRunning>();
  __syncthreads();
}

// Over at least one step. `begin` finds the loads done that were started before, and `compute` gets
// a function with which to start those of the next step.
template <typename Load, typename Begin, typename Compute>
DEVICE void for_each_step(int steps, Load load, Begin begin, Compute compute) {
  load(0), commit_copies(), await_copies();
  begin();
#pragma unroll 1
  for (int pipe_index = 0; pipe_index < steps; ++pipe_index) {
    await_copies();
    compute(pipe_index, [&] {
      if (pipe_index + 1 < steps) load(pipe_index + 1), commit_copies();
    });
  }
  __syncthreads();
}
