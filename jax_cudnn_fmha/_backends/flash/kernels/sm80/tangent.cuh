// The portable kernel for forward mode. A block runs one task of passes/tangent.cuh, with two slots
// of streamed tiles.
#pragma once
#include "passes/tangent.cuh"
#include "sm80/block.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_tangent(const __grid_constant__ TangentArguments a) {
  Shared& shared = shared_memory_as<Shared>();
  for_each_task(a.schedule, [&](const Task& task, Walk& walk) {
    Rows rows{a, shared, task, shared.queries[0], warp_index()};
    ParkedSums<kValueSize / 2> parked;
    if (task.steps > 0) {
      shared.queries[0].load(a.primals.query, a.tangents.query, task.corner, shared.tasks.full[0]);
      for_each_step(
          task.steps,
          [&](u32 pipe_index) { load_streamed(a, shared, pipe_index, task.corner, walk.next()); },
          [&] { rows.read_stats(), rows.queries.hold(); },
          [&](u32 pipe_index, auto load_next) { load_next(), rows.step(pipe_index, parked); });
    }
    rows.store(parked);
  });
}
