// Hopper's backward kernel. passes/backward.cuh has the algorithm.
//
// One producer thread loads the stationary tile under the ring `tasks`, and the streamed tiles
// under the ring `steps`. Each consumer warpgroup keeps dK and dV in registers for all query heads
// of its task, so they need no sum over those heads afterwards. If the launch sums dQ, the two
// warpgroups swap dS through `exchange`, and send their shares of dQ through `staging`. Shared
// memory's bandwidth bounds this kernel.
#pragma once
#include "passes/backward.cuh"
#include "sm90/block.cuh"
#include "sm90/dq_exchange.cuh"
#include "sm90/dq_semaphore.cuh"

struct Shared {
  Ring<StepNote, Spec::kStages> steps;
  Ring<Task, Spec::kStationaryStages> tasks;
  Exchange exchange;
  Handover handovers[2];
  BiasRing<> bias;
  Survivors<> survivors;
  Tokens<kRows> stationary[Spec::kStationaryStages];
  Tokens<kColumns> streamed[Spec::kStages];
  Staging staging[kConsumerWarps];
  Exchange::Tiles d_scores;
  Ones ones;
  static constexpr int kUnusedBytes = (kHasStaging ? 0 : sizeof(staging)) +
                                      (kSumsDq ? 0 : sizeof(d_scores)) +
                                      (kSumsDq && kIsAccurate ? 0 : sizeof(ones));

  DEVICE void init() {
    steps.init(), tasks.init(kConsumerWarps + kAdderWarps), exchange.init(), bias.init(),
        survivors.init();
    for (int i = 0; i < kAdderWarps; ++i) handovers[i].init();
    if (kSumsDq && kIsAccurate) ones.init();
  }
};

DEVICE void load_stationary(const BackwardArguments& a, Shared& shared, u32 task_index,
                            const Task& task, Corner at) {
  const u32 stage = shared.tasks.acquire(task_index);
  Tokens<kRows>& stationary = shared.stationary[stage];
  Barrier& done = shared.tasks.full[stage];
  shared.tasks.notes[stage] = task;
  done.arrive_expecting(kGivesQk ? sizeof(stationary) : sizeof(stationary.qk));
  stationary.qk.load(a.stationary.qk, at, done);
  if (kGivesQk) stationary.vo.load(a.stationary.vo, at, done);
}

DEVICE void produce(const BackwardArguments& a, Shared& shared) {
  produce_tasks(a.schedule, shared, [&](Task& task, Walk& walk, u32& task_index, u32& pipe_index) {
    StreamedTiles stream(a, task, walk);
    shared.stationary[0].qk.prefetch(a.stationary.qk, stream.stationary);
    if (kGivesQk) shared.stationary[0].vo.prefetch(a.stationary.vo, stream.stationary);
    stream.load(shared, pipe_index++, true);
    // The stationary tile comes second, since the consumers may still be using its slot.
    load_stationary(a, shared, task_index++, task, stream.stationary);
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

struct Rows : BackwardRows<Shared> {
  DEVICE void start_d_query(QueryShare& share, u32 pipe_index) const {
    shared.exchange.start_gemm(share, shared.d_scores, pipe_index, stationary.qk, shared.ones,
                               warp / 4);
  }

  DEVICE void add_d_query(QueryShare& share, u32 pipe_index, u32 in_workspace) const {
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

  // With kLags, also adds the previous step's dQ to the tile `place` of the sums. Leaves this
  // step's tile in `place`.
  template <bool kLags>
  DEVICE void step(u32 pipe_index, u32& place) {
    const u32 stage = shared.steps.wait(pipe_index);
    Tokens<kColumns>& streamed = shared.streamed[stage];
    const StepNote& note = shared.steps.notes[stage];
    if (!kSumsDq && __all_sync(kWholeWarp, mask.is_empty(note.step))) {
      shared.bias.wait(pipe_index), shared.bias.release(pipe_index);
      shared.survivors.take(pipe_index, a.scores.dropout, task.corner, warp, note.step);
      return shared.steps.release(pipe_index);
    }
    LeftOperand probs, d_scores;
    QueryShare d_query;
    compute_p_and_ds(streamed, note, pipe_index, probs, d_scores);

    const auto pin_operands = [&] {
      if (kGivesValues) probs.pin_registers(), pin(d_value);
      if (kGivesQk) d_scores.pin_registers(), pin(d_qk);
    };
    pin_operands();
    kLags ? start_d_query(d_query, pipe_index - 1) : mma_fence();
    accumulate(streamed, probs, d_scores);
    if (kSumsDq) shared.exchange.write(shared.d_scores, pipe_index, warp, d_scores.pairs);
    if (kLags) mma_wait<1>(), add_d_query(d_query, pipe_index - 1, place);
    place = note.in_workspace;
    mma_wait<0>();
    pin_operands();
    shared.steps.release(pipe_index);
  }
};

DEVICE void consume(const BackwardArguments& a, Shared& shared, int warp) {
  for (u32 task_index = 0, pipe_index = 0;; ++task_index) {
    const u32 stage = shared.tasks.wait(task_index);
    const Task task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Rows rows{{a, shared, task, shared.stationary[stage], warp}};
    if (task.steps > 0) {
      const u32 end = pipe_index + task.steps;
      u32 place;
      ParkedSums<kHeadSize / 2> parked_qk;
      ParkedSums<kValueSize / 2> parked_values;
      rows.begin();
      if (kSumsDq) rows.step<false>(pipe_index++, place);
#pragma unroll 1
      for (; pipe_index != end; ++pipe_index) {
        rows.step<kSumsDq>(pipe_index, place), rows.park(parked_qk, parked_values);
      }
      rows.unpark(parked_qk, parked_values);
      rows.stationary_qk.let_go(a.schedule.members == 0),
          rows.stationary_vo.let_go(a.schedule.members == 0);
      if (kSumsDq) {
        QueryShare d_query;
        rows.start_d_query(d_query, pipe_index - 1);
        mma_wait<0>();
        shared.tasks.release(task_index);
        rows.add_d_query(d_query, pipe_index - 1, place);
        if (kUsesSemaphore) shared.handovers[warp / 4].wait_until_free(pipe_index);
      }
    }
    if (kFreesStationaryEarly && !(kSumsDq && task.steps > 0)) shared.tasks.release(task_index);
    rows.store(shared.staging);
    if (!kFreesStationaryEarly) wait_until_stores_have_read(), shared.tasks.release(task_index);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_backward(const __grid_constant__ BackwardArguments a) {
  run_block<Shared>(a);
}
