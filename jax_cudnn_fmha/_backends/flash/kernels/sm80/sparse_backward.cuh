// The portable sparse backward kernel. A block runs one piece of sparse/backward.cuh on
// sm80/backward_loop.cuh.
#pragma once
#include "sm80/backward_loop.cuh"

// `Block` is Shared, as a parameter so that only the side that is stationary gets compiled.
template <typename Block>
DEVICE void run_task(const BackwardArguments& a, Block& shared, const RunTask& task, int warp) {
  Barrier done;
  Rows rows{{{a, shared, task, shared.stationary, warp}}};
  if constexpr (kIsKeyStationary) {
    load_keys(a, shared.stationary, task, task.corner.token, done);
    rows.run([&](u32 i) {
      if (warp >= kGatheringWarps) return;
      const StreamedQuery query(a, task, i, warp);
      query.load(a, task.corner.batch, shared.streamed[i % 2], shared.steps.notes[i % 2], warp,
                 done);
    });
  } else {
    if (warp < kGatheringWarps)
      gather_tokens(a, shared.stationary, task.corner.batch, {a.schedule, task, warp}, done);
    rows.run([&](u32 i) {
      const Step step = shared.steps.notes[i % 2].step = key_step(a.schedule, task, i);
      load_keys(a, shared.streamed[i % 2], task, step.column, done);
    });
  }
  rows.store(nullptr);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_sparse_backward(const __grid_constant__ SparseBackwardArguments a) {
  Shared& shared = shared_memory_as<Shared>();
  const int warp = warp_index();
  if (warp == 0) fetch_piece(a.schedule, blockIdx.x, 0);
  __syncthreads();
  visit_piece(0, [&](const RunTask& task) { run_task(a, shared, task, warp); });
}
