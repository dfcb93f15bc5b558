// The consumers of Hopper's forward kernels: they run the main loop, and store the output.
#pragma once
#include "passes/forward.cuh"
#include "sm90/block.cuh"

DEVICE void consume(const ForwardArguments& a, Shared& shared, int warp) {
  for (u32 task_index = 0, pipe_index = 0;; ++task_index) {
    const u32 stage = shared.tasks.wait(task_index);
    const Task task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Queries queries(a, shared, task, among_rows(warp), task_index);
    Rows rows(queries, shared.queries[stage]);
    if (task.steps > 0) {
      rows.attend(pipe_index, task.steps, [&] { rows.store_logsumexp(); });
    } else {
      queries.free_queries();
      rows.store_logsumexp();
    }
    pipe_index += task.steps;
    rows.store_output();
    if (!kFreesStationaryEarly) wait_until_stores_have_read(), shared.tasks.release(task_index);
  }
}
