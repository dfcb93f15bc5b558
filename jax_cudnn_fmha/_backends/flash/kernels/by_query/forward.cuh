// Hopper's forward kernel that goes by queries: the dense one for wide heads, with another
// producer.
//
// Each task is a dense problem of its own, over the keys of its list. All four producer warps
// gather those into the main loop's panels.
#pragma once
#include "by_query/loader.cuh"
#include "sm90/forward_loop.cuh"

using ByQueryForwardArguments = ForwardArguments;

// Calls `visit(ring, panel, load)` for a step's loads from kFirst up to kEnd.
template <int kFirst, int kEnd, typename Visit>
DEVICE void for_loads(Shared& shared, u32 pipe_index, Visit visit) {
  // As a loop, the producer cannot keep up with the main loop. Unrolled, widening would spill.
  constexpr int kUnrolled = kIsNarrow ? 1 : kLoads;
#pragma unroll kUnrolled
  for (int i = kFirst; i < kEnd; ++i) {
    shared.slots.with_load(shared.rings, pipe_index, i, [&](auto& ring, Panel* panels, Load load) {
      visit(ring, panels[load.pipe_index % kPanelStages], load);
    });
  }
}

template <int kFirst, int kEnd, typename Map>
DEVICE void load_panels(Shared& shared, u32 pipe_index, const Map& map, const ListTask& task,
                        const ChosenRows& rows, int step) {
  rows.from(map, task, [&](auto copy) {
    for_loads<kFirst, kEnd>(shared, pipe_index, [&](auto& ring, Panel& panel, Load load) {
      const u32 stage = ring.acquire(load.pipe_index);
      if (threadIdx.x == 0 && !load.is_value && load.column == 0)
        ring.notes[stage] = {step * kColumns};
      copy(panel, load.column);
      if (!kIsNarrow) arrive_after_copies(ring.full[stage]);
    });
  });
}

template <int kFirst, int kEnd>
DEVICE void widen_panels(Shared& shared, u32 pipe_index, float4 scales) {
  if constexpr (kIsNarrow) {
    for_loads<kFirst, kEnd>(shared, pipe_index, [&](auto& ring, auto& panel, Load load) {
      ChosenRows::widen_in_place(panel, scales);
      fence_async_proxy();
      __syncwarp();
      if (lane_index() == 0) ring.full[load.pipe_index % kPanelStages].arrive();
    });
  }
}

DEVICE void load_step(const ForwardArguments& a, Shared& shared, u32 pipe_index,
                      const ListTask& task, const ChosenRows& rows, int step) {
  load_panels<0, kKeyPanels>(shared, pipe_index, a.key, task, rows, step);
  load_panels<kKeyPanels, kLoads>(shared, pipe_index, a.value, task, rows, step);
  if (!kIsNarrow) return;
  const float4 of_keys = rows.scales(a.key, task), of_values = rows.scales(a.value, task);
  commit_copies(), wait_for_copies<0>();
  widen_panels<0, kKeyPanels>(shared, pipe_index, of_keys);
  widen_panels<kKeyPanels, kLoads>(shared, pipe_index, of_values);
}

DEVICE void produce(const ForwardArguments& a, Shared& shared, int warp) {
  u32 pipe_index = 0;
  const u32 tasks = a.schedule.for_each([&](const ListTask& task, u32 task_index) {
    // Each split has outputs of its own, and sees all of its keys.
    const auto load_queries = [&] {
      const Task dense = {{int(task.index / kRowTiles), task.first_row, 0},
                          task.steps(),
                          {kPackedHeads, task.keys, -kPackedHeads, task.keys}};
      if (warp == 0 && is_leader()) {
        fill(shared.tasks, shared.queries, shared.tasks.acquire(task_index), dense, a.query,
             task.queries());
      }
      __syncwarp();
    };
    if (task.keys == 0) return load_queries();
    if (threadIdx.x == 0) QueryTile::prefetch(a.query, task.queries());
    for_each_step(task, 0, [&](const ChosenRows& rows, int step) {
      load_step(a, shared, pipe_index++, task, rows, step);
      // Q comes second, since the consumers may still be using its slot.
      if (step == 0) load_queries();
    });
  });
  if (threadIdx.x == 0) shared.tasks.post(tasks, {{}, -1});
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_by_query_forward(const __grid_constant__ ByQueryForwardArguments a) {
  run_block<Shared>(a);
}
