// Hopper's sparse forward kernel, with a persistent block on each SM. See sparse/forward.cuh.
//
// Where a block of keys is one step, nothing overlaps within a warpgroup. Three consumers then
// overlap with each other, and the keys stay in their slots for a whole run.
#pragma once
#include "sm90/gathering.cuh"
#include "sparse/forward.cuh"

DEVICE void load_block(const SparseForwardArguments& a, Shared& shared, const RunTask& task,
                       u32 pipe_index) {
#pragma unroll 1
  for (int i = 0; i < kKeyTiles; ++i, ++pipe_index) {
    const Step step = key_step(a.schedule, task, i);
    const Corner at = {task.corner.batch, step.column, task.corner.head};
    auto &keys = shared.rings.keys, &values = shared.rings.values;
    if (is_resident(task, i)) {
      keys.post(pipe_index, step), values.post(pipe_index, step);
    } else {
      fill(keys, shared.slots.keys, keys.acquire(pipe_index), step, a.key, at);
      fill(values, shared.slots.values, values.acquire(pipe_index), step, a.value, at);
    }
  }
}

DEVICE void produce(const SparseForwardArguments& a, Shared& shared, int warp) {
  produce_runs(a.schedule, shared, warp, [&](const RunTask& task, u32 task_index) {
    const OwnRows rows(a.schedule, task, warp);
    gather_stationary(shared.tasks, shared.queries, task_index, task,
                      [&](u32 stage, Barrier& full) {
                        gather_queries(a, shared.queries[stage], task.corner.batch, rows, full);
                        rows.note(shared.places[stage]);
                      });
    if (warp == 0 && is_leader()) load_block(a, shared, task, task_index * kKeyTiles);
    __syncwarp();
  });
}

DEVICE void consume(const SparseForwardArguments& a, Shared& shared, int warp) {
  for (u32 task_index = 0;; ++task_index) {
    const u32 stage = shared.tasks.wait(task_index);
    const RunTask task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Queries queries(a, shared, task, warp, task_index, shared.places[stage]);
    Rows rows(queries, shared.queries[stage], warp);
    rows.attend(task_index * kKeyTiles, kKeyTiles, [&] { rows.store_stats(); });
    rows.store_output();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_sparse_forward(const __grid_constant__ SparseForwardArguments a) {
  run_block<Shared>(a);
}
