// The portable kernel for the gradient of a bias. passes/bias_gradient.cuh has the algorithm.
//
// It has a single slot, so other blocks on its SM must hide its loads.
#pragma once
#include "passes/bias_gradient.cuh"
#include "sm80/block.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_bias_gradient(const __grid_constant__ BiasGradientArguments a) {
  Shared& shared = shared_memory_as<Shared>();
  for_each_tile(a, [&](Position tile) {
    float sums[kColumns / 2] = {};
#pragma unroll 1
    for (Sharers sharers(a, tile); !sharers.is_done(); __syncthreads()) {
      load_member(a, shared, sharers, 0, 0), commit_copies(), await_copies();
      add_member(sums, a, shared, 0, 0, 0, warp_index());
    }
    store(sums, a, tile, warp_index());
  });
}
