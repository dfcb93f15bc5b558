// The portable sparse forward kernel. A block takes one run of sparse/forward.cuh, tile by tile.
#pragma once
#include "sparse/forward.cuh"

// The main loop's Source for the keys and values of a task's block.
struct BlockTiles {
  const SparseForwardArguments& a;
  Shared& shared;
  const RunTask& task;
  int steps = 0;
  Corner at = task.corner;
  Barrier done;

  DEVICE Step load_keys(u32 stage) {
    const Step step = key_step(a.schedule, task, steps++);
    at.token = step.column;
    shared.slots.keys[stage].load(a.key, at, done);
    return step;
  }

  DEVICE void load_values(u32 stage) { shared.slots.values[stage].load(a.value, at, done); }

  template <typename Slot>
  DEVICE void finish(Slot&) {}
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_sparse_forward(const __grid_constant__ SparseForwardArguments a) {
  Shared& shared = shared_memory_as<Shared>();
  const int warp = warp_index();
  if (warp == 0) fetch_piece(a.schedule, blockIdx.x, 0);
  __syncthreads();
  visit_piece(0, [&](const RunTask& task) {
    BlockTiles tiles{a, shared, task};
    if (warp < kGatheringWarps)
      gather_queries(a, shared.queries[0], task.corner.batch, {a.schedule, task, warp}, tiles.done);
    Queries queries(a, shared, task, warp, 0, nullptr);
    Rows rows(queries, shared.queries[0], warp);
    Strips<Queries>{rows, rows}.attend(tiles, kKeyTiles);
    rows.store_stats(), rows.store_output();
  });
}
