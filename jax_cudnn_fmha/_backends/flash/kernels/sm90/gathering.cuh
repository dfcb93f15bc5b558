// The producer of Hopper's sparse kernels. All four warps gather queries, and one thread of the
// first loads the keys.
#pragma once
#include "sm90/block.cuh"
#include "sparse/gather.cuh"

// Calls `load(task, task_index)` for each task that this block gets, and then ends the consumers.
template <typename Shared, typename LoadTask>
DEVICE void produce_runs(const RunSchedule& s, Shared& shared, int warp, LoadTask load) {
  u32 task_index = 0;
  if (warp == 0) fetch_piece(s, blockIdx.x, 0);
#pragma unroll 1
  for (int slot = 0; true;) {
    sync_named_barrier<kProducerBarrier>(true);
    if (!visit_piece(slot, [&](const RunTask& task) { load(task, task_index++); })) break;
    slot = (slot + 1) % RunSlots::kCount;
    if (warp > 0) continue;
    const u32 taken = lane_index() == 0 && s.pieces_in_all > gridDim.x ? atomicAdd(s.taken, 1) : 0;
    fetch_piece(s, gridDim.x + __shfl_sync(kWholeWarp, taken, 0), slot);
  }
  if (lane_index() == 0 && (warp == 0 || !kIsKeyStationary))
    shared.tasks.post(task_index, {{}, -1});
}

// Each gathering warp arrives once at a slot's full barrier, which also waits for its loads.
template <typename Slot>
DEVICE void finish_gathering(const Slot&, Barrier& full) {
  if (kBoxRows == 0) return arrive_after_copies(full);
  __syncwarp();
  if (lane_index() == 0) full.arrive_expecting(sizeof(Slot) / kGatheringWarps);
}

// Fills a task's slot, where `gather(stage, full)` starts a warp's loads.
template <typename Tasks, typename Slot, typename Gather>
DEVICE void gather_stationary(Tasks& tasks, const Slot* slots, u32 task_index, const RunTask& task,
                              Gather gather) {
  const u32 stage = tasks.acquire(task_index);
  if (threadIdx.x == 0) tasks.notes[stage] = task;
  gather(stage, tasks.full[stage]);
  finish_gathering(slots[stage], tasks.full[stage]);
}

// Whether the slot of a task's i-th streamed tile still holds it, from an earlier task of the run.
DEVICE bool is_resident(const RunTask& task, int i) {
  const int earlier = (task.first_row - run_of(task).first_row) / kRows * kKeyTiles + i;
  return Spec::kStages % kKeyTiles == 0 && earlier >= Spec::kStages;
}
