// The gradient of a bias on Hopper.
#pragma once

#include "passes/bias_gradient.cuh"
#include "sm90/block.cuh"

// A tile that nobody sees takes a turn, but no round and no step.
DEVICE void produce(const BiasGradientArguments& a, Shared& shared) {
  u32 round = 0, turn = 0, steps = 0;
  for_each_tile(a, [&](Position tile) {
    Sharers sharers(a, tile);
    if (sharers.is_done()) {
      const u32 stage = shared.members.acquire(turn++);
      shared.members.notes[stage].task.steps = 0;
      return shared.members.filled[stage].arrive();
    }
#pragma unroll 1
    for (bool is_first = true; !sharers.is_done(); is_first = false) {
      load_member(a, shared, sharers, turn++, steps++);
      if (is_first) shared.bias.load(round++, a.bias, sharers.tile());
    }
  });
  shared.survivors.end(steps);
}

DEVICE void consume(const BiasGradientArguments& a, Shared& shared, int warp) {
  u32 round = 0, turn = 0, steps = 0;
  for_each_tile(a, [&](Position tile) {
    float sums[kColumns / 2] = {};
    if (__all_sync(kWholeWarp, shared.members.notes[shared.members.wait(turn)].task.steps == 0)) {
      shared.members.release(turn++);
    } else {
#pragma unroll 1
      for (bool is_last = false; !is_last; ++turn) {
        is_last = __all_sync(kWholeWarp, shared.members.notes[shared.members.wait(turn)].is_last);
        add_member(sums, a, shared, round, turn, steps++, warp);
      }
      shared.bias.release(round++);
    }
    store(sums, a, tile, warp);
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_bias_gradient(const __grid_constant__ BiasGradientArguments a) {
  run_block<Shared>(a);
}
