// Hopper's kernel for the gradient of a bias. passes/bias_gradient.cuh has the algorithm.
//
// One producer thread loads each member's tokens, and a tile of the bias once for all its members.
#pragma once
#include "passes/bias_gradient.cuh"
#include "sm90/block.cuh"

// A tile that is empty for all members takes a slot of `members`, but no bias and no dropout bits.
DEVICE void produce(const BiasGradientArguments& a, Shared& shared) {
  u32 bias_index = 0, pipe_index = 0, steps = 0;
  for_each_tile(a, [&](Position tile) {
    Sharers sharers(a, tile);
    if (sharers.is_done()) {
      const u32 stage = shared.members.acquire(pipe_index++);
      shared.members.notes[stage].task.steps = 0;
      return shared.members.full[stage].arrive();
    }
#pragma unroll 1
    for (bool is_first = true; !sharers.is_done(); is_first = false) {
      load_member(a, shared, sharers, pipe_index++, steps++);
      if (is_first) shared.bias.load(bias_index++, a.bias, sharers.tile());
    }
  });
  shared.survivors.end(steps);
}

DEVICE void consume(const BiasGradientArguments& a, Shared& shared, int warp) {
  u32 bias_index = 0, pipe_index = 0, steps = 0;
  for_each_tile(a, [&](Position tile) {
    float sums[kColumns / 2] = {};
    if (__all_sync(kWholeWarp, shared.members.receive(pipe_index).task.steps == 0)) {
      shared.members.release(pipe_index++);
    } else {
#pragma unroll 1
      for (bool is_last = false; !is_last; ++pipe_index) {
        is_last = __all_sync(kWholeWarp, shared.members.receive(pipe_index).is_last);
        add_member(sums, a, shared, bias_index, pipe_index, steps++, warp);
      }
      shared.bias.release(bias_index++);
    }
    store(sums, a, tile, warp);
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_bias_gradient(const __grid_constant__ BiasGradientArguments a) {
  run_block<Shared>(a);
}
