// Warp specialisation on Hopper: gives each warp of a thread block its role.
//
// Warp 0 runs the kernel's `produce`, in one thread, unless all four producer warps load. The other
// three are dQ's adders, or draw dropout bits, or idle. All later warps run the kernel's `consume`.
#pragma once
#include "scheduler/schedule.cuh"

// With one consumer warpgroup, each thread already has the most registers that it can address.
constexpr bool kTradesRegisters = kThreads > 256;

// The consumer warpgroups have the named barriers from 1 to 3.
constexpr int kProducerBarrier = 4;

// A producer warp's one arrival at a slot that it fills with `cp.async`. As in CUTLASS's pipelines
// for such copies, the barrier is all that the MMAs wait for.
DEVICE void arrive_after_copies(Barrier& full) {
  full.expect_copies();
  __syncwarp();
  if (lane_index() == 0) full.arrive();
}

// Starts a load into a slot that has been acquired.
template <typename Note, typename Slot, int kStages>
DEVICE void fill(Ring<Note, kStages>& ring, Slot* slots, u32 stage, const Note& note,
                 const TensorMap& map, Corner at, int column = 0, int more_bytes = 0) {
  ring.notes[stage] = note;
  ring.full[stage].arrive_expecting(sizeof(Slot) + more_bytes);
  slots[stage].load(map, at, ring.full[stage], column);
}

// The producer's loop. `load(task, walk, task_index, pipe_index)` must fill the task's slot of the
// ring `tasks`, and advance both pipeline indices.
template <typename Shared, typename LoadTask>
DEVICE void produce_tasks(const Schedule& s, Shared& shared, LoadTask load) {
  u32 task_index = 0, pipe_index = 0;
  for_each_task(s, [&](Task task, Walk& walk) {
    if (task.steps == 0) return shared.tasks.post(task_index++, task);
    load(task, walk, task_index, pipe_index);
  });
  shared.tasks.post(task_index, {{}, -1});
  shared.survivors.end(pipe_index);
}

template <typename Shared, bool kMayDraw = true, typename Arguments>
DEVICE void run_block(const Arguments& a) {
  Shared& shared = shared_memory_as<Shared>();
  if (threadIdx.x == 0) {
    shared.init();
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < kProducerWarps) {
    if constexpr (kTradesRegisters) shrink_registers<Spec::kProducerRegisters>();
    if constexpr (Spec::kLoadsInAllWarps) {
      produce(a, shared, warp);
    } else if (warp == 0) {
      if (is_leader()) produce(a, shared);
    } else if (warp <= kAdderWarps) {
      if constexpr (kUsesSemaphore) add_dq_in_order(a, shared, warp - 1);
    } else if constexpr (kDraws && kMayDraw) {
      shared.survivors.draw(a.scores.dropout, warp - 1 - kAdderWarps);
    }
  } else {
    if constexpr (kTradesRegisters) grow_registers<Spec::kConsumerRegisters>();
    // Knowing the warp's range, the compiler keeps addresses in uniform registers.
    consume(a, shared, (warp - kProducerWarps) & 15);
    wait_until_stores_have_read();
  }
}
