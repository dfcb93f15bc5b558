// The producer of Hopper's sparse kernels. All four warps gather queries with `cp.async`, since a
// TMA box would bring too few rows, and one thread of the first loads the keys with TMA.
#pragma once
#include "sm90/block.cuh"
#include "sparse/runs.cuh"

// The consumer warpgroups have the named barriers from 1 to 3.
constexpr int kProducerBarrier = 4;

// Calls `load(task, task_index)` for each task that this block gets, and then ends the consumers.
template <typename Shared, typename LoadTask>
DEVICE void produce_runs(const RunSchedule& s, Shared& shared, int warp, LoadTask load) {
  u32 task_index = 0, index = blockIdx.x;
#pragma unroll 1
  for (u32 slot = 0; visit_piece(s, index, [&](const RunTask& task) { load(task, task_index++); });
       slot ^= 1) {
    if (s.tasks <= gridDim.x) break;
    if (threadIdx.x == 0) shared.taken[slot] = gridDim.x + atomicAdd(s.taken, 1);
    sync_named_barrier<kProducerBarrier>(true);
    index = __shfl_sync(kWholeWarp, shared.taken[slot], 0);
  }
  if (lane_index() == 0 && (warp == 0 || !kIsKeyStationary))
    shared.tasks.post(task_index, {{}, -1});
}

// Each gathering warp arrives once at a slot's full barrier, which also waits for its copies.
DEVICE void finish_gathering(Barrier& full) {
  full.expect_copies();
  __syncwarp();
  if (lane_index() == 0) full.arrive();
}

// Fills a task's slot, where `gather(stage)` starts a warp's copies.
template <typename Tasks, typename Gather>
DEVICE void gather_stationary(Tasks& tasks, u32 task_index, const RunTask& task, Gather gather) {
  const u32 stage = tasks.acquire(task_index);
  if (threadIdx.x == 0) tasks.notes[stage] = task;
  gather(stage);
  finish_gathering(tasks.full[stage]);
}

// Whether the slot of a task's i-th streamed tile still holds it, from an earlier task of the run.
DEVICE bool is_resident(const RunSchedule& s, const RunTask& task, int i) {
  const int earlier = (task.first_row - s.runs[task.run].first_row) / kRows * kKeyTiles + i;
  return Spec::kStages % kKeyTiles == 0 && earlier >= Spec::kStages;
}
