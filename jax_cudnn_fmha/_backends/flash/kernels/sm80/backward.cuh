// The portable dense backward kernel. A block runs one piece of work on sm80/backward_loop.cuh.
#pragma once
#include "sm80/backward_loop.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_backward(const __grid_constant__ BackwardArguments a) {
  Shared& shared = shared_memory_as<Shared>();
  for_each_task(a.schedule, [&](Task task, Walk& walk) {
    Rows rows{{{a, shared, task, shared.stationary, warp_index()}}};
    if (task.steps > 0) {
      StreamedTiles stream(a, task, walk);
      Barrier done;
      shared.stationary.qk.load(a.stationary.qk, stream.stationary, done);
      if (kGivesQk) shared.stationary.vo.load(a.stationary.vo, stream.stationary, done);
      rows.run([&](u32 pipe_index) { stream.load(shared, pipe_index, pipe_index == 0); });
    }
    rows.store(nullptr);
  });
}
