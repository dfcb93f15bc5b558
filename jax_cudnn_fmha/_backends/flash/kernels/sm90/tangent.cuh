// Forward mode on Hopper.
#pragma once

#include "passes/tangent.cuh"
#include "sm90/block.cuh"

DEVICE void produce(const TangentArguments& a, Shared& shared) {
  u32 round = 0, turn = 0;
  for_each_task(a.schedule, [&](const Task& task, Walk& walk) {
    if (task.steps == 0) return announce(shared.tasks, round++, task);
#pragma unroll 1
    for (int i = 0; i < task.steps; ++i) {
      load_passing(a, shared, turn++, task.corner, walk.next());
      if (i > 0) continue;
      // Only now, since the consumers may still be using this slot.
      const u32 stage = shared.tasks.acquire(round++);
      Barrier& done = shared.tasks.filled[stage];
      shared.tasks.notes[stage] = task;
      done.arrive_expecting(sizeof(shared.queries[0]));
      shared.queries[stage].load(a.primals.query, a.tangents.query, task.corner, done);
    }
  });
  announce(shared.tasks, round, {{}, -1});
  shared.survivors.end(turn);
}

DEVICE void consume(const TangentArguments& a, Shared& shared, int warp) {
  for (u32 round = 0, turn = 0;; ++round) {
    const u32 stage = shared.tasks.wait(round);
    const Task task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Rows rows{a, shared, task, shared.queries[stage], warp};
    ParkedSums<kValueSize / 2> parked;
    if (task.steps > 0) {
      rows.read_stats();
      rows.queries.hold();
#pragma unroll 1
      for (const u32 end = turn + task.steps; turn != end; ++turn) rows.step(turn, parked);
      rows.queries.let_go(a.group == 0);
    }
    if (kFreesRowsEarly) shared.tasks.release(round);
    rows.store(parked);
    if (!kFreesRowsEarly) wait_until_stores_have_read(), shared.tasks.release(round);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_tangent(const __grid_constant__ TangentArguments a) {
  run_block<Shared>(a);
}
