// The step loop of a portable thread block, which takes at most 99 KB of shared memory.
//
// It has no producer warp, which would cut every thread to 168 registers. All threads work out the
// same schedule, issue `cp.async`, and go through the steps together. So a ring's barriers do
// nothing: a slot is full after `await_copies`, and one that was read before that call is empty.
#pragma once

#include "common/pipeline.cuh"

// Waits for all of the block's groups of copies but the latest kStillRunning.
template <int kStillRunning = 0>
DEVICE void await_copies() {
  wait_for_copies<kStillRunning>();
  __syncthreads();
}

// Runs at least one step. `begin` runs once all earlier loads have landed. `compute` gets a
// function with which to start the next step's loads.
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
