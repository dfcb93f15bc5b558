// Hopper's kernel for forward mode, with one producer thread. passes/tangent.cuh has the algorithm.
#pragma once
#include "passes/tangent.cuh"
#include "sm90/block.cuh"

DEVICE void produce(const TangentArguments& a, Shared& shared) {
  produce_tasks(a.schedule, shared, [&](Task& task, Walk& walk, u32& task_index, u32& pipe_index) {
#pragma unroll 1
    for (int i = 0; i < task.steps; ++i) {
      load_streamed(a, shared, pipe_index++, task.corner, walk.next());
      if (i > 0) continue;
      // Q comes after the first step's loads, since the consumers may still be using its slot.
      const u32 stage = shared.tasks.acquire(task_index++);
      Barrier& done = shared.tasks.full[stage];
      shared.tasks.notes[stage] = task;
      done.arrive_expecting(sizeof(shared.queries[0]));
      shared.queries[stage].load(a.primals.query, a.tangents.query, task.corner, done);
    }
  });
}

DEVICE void consume(const TangentArguments& a, Shared& shared, int warp) {
  for (u32 task_index = 0, pipe_index = 0;; ++task_index) {
    const u32 stage = shared.tasks.wait(task_index);
    const Task task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Rows rows{a, shared, task, shared.queries[stage], warp};
    ParkedSums<kValueSize / 2> parked;
    if (task.steps > 0) {
      rows.read_stats();
      rows.queries.hold();
#pragma unroll 1
      for (const u32 end = pipe_index + task.steps; pipe_index != end; ++pipe_index)
        rows.step(pipe_index, parked);
      rows.queries.let_go(a.group == 0);
    }
    if (kFreesStationaryEarly) shared.tasks.release(task_index);
    rows.store(parked);
    if (!kFreesStationaryEarly) wait_until_stores_have_read(), shared.tasks.release(task_index);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_tangent(const __grid_constant__ TangentArguments a) {
  run_block<Shared>(a);
}
