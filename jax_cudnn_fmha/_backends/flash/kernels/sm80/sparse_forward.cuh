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
  visit_piece(a.schedule, blockIdx.x, [&](const RunTask& task) {
    const int warp = warp_index();
    gather_queries(a, shared.queries[0], task, warp);
    Queries queries(a, shared, task, warp, 0);
    Rows rows(queries, shared.queries[0], warp);
    Strips<Queries>{rows, rows}.attend(BlockTiles{a, shared, task}, kKeyTiles);
    rows.store_stats(), rows.store_output();
  });
}
