// Hopper's sparse backward kernel. sparse/backward.cuh has its tasks, and sm90/backward_loop.cuh
// its consumers.
#pragma once
#include "sm90/backward_loop.cuh"
#include "sm90/gathering.cuh"

// The stationary keys come after the first step, since consumers may still use their slot.
template <typename Steps>
DEVICE void stream_queries(const BackwardArguments& a, Shared& shared, Steps& steps,
                           const RunTask& task, u32 task_index, u32& pipe_index, int warp) {
#pragma unroll 1
  for (int i = 0; i < task.steps; ++i) {
    const StreamedQuery query(a, task, i, warp);
    const u32 stage = steps.acquire(pipe_index++);
    query.load(a, task.corner.batch, shared.streamed[stage], steps.notes[stage], warp,
               steps.full[stage]);
    finish_gathering(shared.streamed[stage], steps.full[stage]);
    if (i > 0 || warp > 0) continue;
    if (is_leader()) load_stationary(a.of_keys, shared, task_index, task, task.corner);
    __syncwarp();
  }
}

template <typename Steps>
DEVICE void stream_keys(const BackwardArguments& a, Shared& shared, Steps& steps,
                        const RunTask& task, u32 task_index, u32& pipe_index, int warp) {
  const OwnRows rows(a.schedule, task, warp);
  gather_stationary(shared.tasks, shared.stationary, task_index, task,
                    [&](u32 stage, Barrier& full) {
                      gather_tokens(a, shared.stationary[stage], task.corner.batch, rows, full);
                    });
  if (warp == 0 && is_leader()) {
#pragma unroll 1
    for (int i = 0; i < kKeyTiles; ++i) {
      const u32 stage = steps.acquire(pipe_index + i);
      const Step step = steps.notes[stage].step = key_step(a.schedule, task, i);
      const bool loads = !is_resident(task, i);
      steps.full[stage].arrive_expecting(loads * sizeof(Tokens<kColumns>));
      if (loads) load_keys(a, shared.streamed[stage], task, step.column, steps.full[stage]);
    }
  }
  pipe_index += kKeyTiles;
  __syncwarp();
}

DEVICE void produce(const BackwardArguments& a, Shared& shared, int warp) {
  u32 pipe_index = 0;
  produce_runs(a.schedule, shared, warp, [&](const RunTask& task, u32 task_index) {
    if constexpr (kIsKeyStationary) {
      stream_queries(a, shared, shared.steps, task, task_index, pipe_index, warp);
    } else {
      stream_keys(a, shared, shared.steps, task, task_index, pipe_index, warp);
    }
  });
}

// One bulk addition takes kTogether rows.
DEVICE void Rows::add_d_query(QueryShare& share, u32, QueryPlace place) const {
  pin(share.d_query);
  struct Range {
    float4 fours[kTogether * kShareColumns / 4];
  };
  Range* const staged = reinterpret_cast<Range*>(shared.staging + warp);
  wait_until_stores_have_read();
#pragma unroll
  for (int i = 0; i < kShareColumns / 8; ++i) {
    const u32 own = SumsLayout{kShareColumns, kTogether}.place(lane_row(i % 2), i / 2 * 16);
    reinterpret_cast<float4*>(staged)[own / 4] = four_of(share.d_query, i % 2, i / 2);
  }
  fence_async_proxy();
  __syncwarp();
  const int half = lane_index() % 4, row = lane_row(half);
  const int index = half ? place.indices[1] : place.indices[0];
  if (half >= 2 || row % kTogether != 0 || index < 0) return;
  float* const to = a.d_query_of(task.corner.batch) + u64(index) * kSumColumns;
  bulk_add(reinterpret_cast<Range*>(to + Share(warp).column * kTogether), staged[row / kTogether]);
  commit_stores();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_sparse_backward(const __grid_constant__ SparseBackwardArguments a) {
  run_block<Shared>(a);
}
