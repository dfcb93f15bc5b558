// Hopper's dense backward kernel. sm90/backward_loop.cuh has its consumers.
//
// One producer thread loads all tiles. Each consumer warpgroup keeps dK and dV in registers for all
// query heads of its task, so they need no sum over those heads afterwards.
#pragma once
#include "sm90/backward_loop.cuh"

DEVICE void produce(const BackwardArguments& a, Shared& shared) {
  produce_tasks(a.schedule, shared, [&](Task& task, Walk& walk, u32& task_index, u32& pipe_index) {
    StreamedTiles stream(a, task, walk);
    shared.stationary[0].qk.prefetch(a.stationary.qk, stream.stationary);
    if (kGivesQk) shared.stationary[0].vo.prefetch(a.stationary.vo, stream.stationary);
    stream.load(shared, pipe_index++, true);
    // The stationary tile comes second, since the consumers may still be using its slot.
    load_stationary(a.stationary, shared, task_index++, task, stream.stationary);
#pragma unroll 1
    for (const u32 end = pipe_index + task.steps - 1; pipe_index != end; ++pipe_index)
      stream.load(shared, pipe_index, false);
  });
}

// The loop of an adder warp, which serves one consumer warpgroup. See sm90/dq_semaphore.cuh.
DEVICE void add_dq_in_order(const BackwardArguments& a, Shared& shared, int warpgroup) {
  for (u32 task_index = 0, pipe_index = 0;; ++task_index) {
    const Task task = read_task(shared.tasks.receive(task_index));
    shared.tasks.release(task_index);
    if (task.steps < 0) return;
    const auto [batch, key, head] = task.corner;
    // The order is that of Walk and StreamedTiles: each tile's heads, from the last query down.
    const u32 first_head = in_workspace(a, {batch, 0, head * a.schedule.members});
#pragma unroll 1
    for (u32 i = 0; i < task.steps; ++i) {
      const u32 place =
          first_head + (i % a.schedule.members + 1) * a.query_tiles - 1 - i / a.schedule.members;
      shared.handovers[warpgroup].add(pipe_index++, a.sums[place].warps + 4 * warpgroup,
                                      shared.staging + 4 * warpgroup,
                                      a.stats[place].semaphores + warpgroup, u32(key) / kRows);
    }
  }
}

DEVICE void Rows::add_d_query(QueryShare& share, u32 pipe_index, u32 in_workspace) const {
  pin(share.d_query);
  if (kUsesSemaphore)
    return shared.handovers[warp / 4].give(pipe_index, share.d_query, shared.staging[warp]);
  add_sums(a.sums[in_workspace].warps + warp, share.d_query, shared.staging[warp]);
  if (!kIsAccurate) return;
  pin(share.row_sums);
  const int half = lane_index() % 4, row = Share(warp).row + lane_row(half);
  if (half >= 2) return;
  add_atomically(a.row_sums + u64{in_workspace} * kQueries + row,
                 half ? share.row_sums[2] : share.row_sums[0]);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_backward(const __grid_constant__ BackwardArguments a) {
  run_block<Shared>(a);
}
