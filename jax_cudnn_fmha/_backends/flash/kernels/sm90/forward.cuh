// Hopper's forward kernel, with a persistent block on each SM. See passes/forward.cuh.
//
// One producer thread loads a task's Q, then each step's K, mask, bias and V. The consumer
// warpgroups run the main loop, and store the output through `staging`.
#pragma once
#include "sm90/forward_loop.cuh"

DEVICE void load_step(const ForwardArguments& a, Shared& shared, u32 pipe_index, Corner corner,
                      Step step, int key_head) {
  shared.survivors.ask(pipe_index, corner, step);
  const Corner at = {key_copy(a.schedule, corner.batch), step.column, key_head};
  shared.slots.with_load(shared.rings, pipe_index, 0, [&](auto& ring, auto* slots, Load load) {
    const u32 stage = ring.acquire(load.pipe_index);
    const int mask_bytes = shared.mask_notes[pipe_index % Spec::kStages].load(
        a.schedule, corner, step, ring.full[stage]);
    fill(ring, slots, stage, step, a.key, at, 0, mask_bytes);
  });
  const Position tile = in_bias(a.schedule, a.scores.bias, position_of(corner, step.column));
  shared.bias.load(pipe_index, a.bias, tile);
#pragma unroll
  for (int i = 1; i < kLoads; ++i) {
    shared.slots.with_load(shared.rings, pipe_index, i, [&](auto& ring, auto* slots, Load load) {
      fill(ring, slots, ring.acquire(load.pipe_index), step, load.is_value ? a.value : a.key, at,
           load.column + (kFollowerWarps && load.is_value ? a.first_column : 0));
    });
  }
}

DEVICE void produce(const ForwardArguments& a, Shared& shared) {
  produce_tasks(a.schedule, shared, [&](Task& task, Walk& walk, u32& task_index, u32& pipe_index) {
    QueryTile::prefetch(a.query, task.corner);
    fill(shared.tasks, shared.queries, shared.tasks.acquire(task_index++), task, a.query,
         task.corner);
    const int key_head = u32(task.corner.head) / a.group;
#pragma unroll 1
    for (const u32 end = pipe_index + task.steps; pipe_index != end; ++pipe_index) {
      load_step(a, shared, pipe_index, task.corner, walk.next(), key_head);
    }
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_forward(const __grid_constant__ ForwardArguments a) {
  run_block<Shared>(a);
}
