// Hopper's kernel for `return_weights`: each listed key's probability, summed over a tile's heads.
//
// A block keeps a unit's Q. The two consumer warpgroups take the steps in turn, each with slots of
// its own. Keys are the rows of the scores, so the sum over the heads stays within a quad.
#pragma once
#include "by_query/loader.cuh"
#include "common/softmax.cuh"
#include "score/scores.cuh"
#include "sm90/block.cuh"

static_assert(Spec::kStages % 2 == 0);

struct ByQueryWeightsArguments {
  TensorMap query;
  KeyMap key;
  const float *lse, *offset;  // [units, kPackedHeads]
  float* weights;  // [tasks, the lists' length]. It may hold anything where a list has -1.
  ListSchedule schedule;
  Spec::ScoreHook hook;
};

struct Shared {
  Ring<char, Spec::kStationaryStages> tasks;
  Ring<char, Spec::kStages> steps;
  BiasRing<> bias;
  Tile<kRows, kHeadSize> queries[Spec::kStationaryStages];
  Tile<kColumns, kHeadSize> keys[Spec::kStages];
  static constexpr int kUnusedBytes = 0;

  DEVICE void init() { tasks.init(kConsumerWarps + kFollowerWarps), steps.init(4, kProducerWarps); }
};

DEVICE void produce(const ByQueryWeightsArguments& a, Shared& shared, int warp) {
  u32 pipe_index = 0;
  a.schedule.for_each([&](const ListTask& task, u32 task_index) {
    if (threadIdx.x == 0) shared.queries[0].prefetch(a.query, task.queries());
    for_each_step(task, 0, [&](const ChosenRows& rows, int step) {
      const u32 stage = shared.steps.acquire(pipe_index++);
      gather(shared.keys[stage], a.key, task, rows);
      arrive_after_copies(shared.steps.full[stage]);
      if (step == 0 && warp == 0 && is_leader()) {
        fill(shared.tasks, shared.queries, shared.tasks.acquire(task_index), char{}, a.query,
             task.queries());
      }
      __syncwarp();
    });
  });
}

// The logsumexps of a thread's heads. A head that does not exist, or sees no key, gets +inf.
struct HeadStats {
  float lse[kRows / 4], offset[kRows / 4];

  DEVICE HeadStats(const ByQueryWeightsArguments& a, const ListTask& task) {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int head = task.first_row + lane_column() + i / 2 * 8 + i % 2;
      const u64 place = u64(task.unit) * kPackedHeads + min(head, kPackedHeads - 1);
      const float own = __ldg(a.lse + place);
      lse[i] = head < kPackedHeads && own != -infinity() ? own : infinity();
      offset[i] = __ldg(a.offset + place);
    }
  }
};

DEVICE void consume(const ByQueryWeightsArguments& a, Shared& shared, int warp) {
  u32 first = 0;
  a.schedule.for_each([&](const ListTask& task, u32 task_index) {
    const HeadStats stats(a, task);
    const auto& queries = shared.queries[shared.tasks.wait(task_index)];
    float* const weights = a.weights + u64{task.index} * a.schedule.length + warp % 4 * kWarpRows;
#pragma unroll 1
    for (int step = (first + warp / 4) % 2; step < task.steps(); step += 2) {
      const auto& keys = shared.keys[shared.steps.wait(first + step)];
      float scores[kRows / 2], sums[2] = {};
      mma_fence();
#pragma unroll
      for (int k = 0; k < kHeadSize / 16; ++k)
        mma(scores, keys.columns(k), queries.columns(k), k > 0);
      mma_commit();
      mma_wait<0>();
      pin(scores);
      shared.steps.release(first + step);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        const int head = bit_in_half(i);
        const float logit = above(a.hook(scores[i]).value, a.hook.unit, stats.offset[head]);
        sums[half_of(i)] += fast_exp2((logit - stats.lse[head]) * kLog2E);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = quad_sum(sums[half]);
        if (lane_column() == 0) weights[step * kColumns + lane_row(half)] = sum;
      }
    }
    shared.tasks.release(task_index);
    first += task.steps();
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_by_query_weights(const __grid_constant__ ByQueryWeightsArguments a) {
  run_block<Shared>(a);
}
