// The consumers of Hopper's backward kernels. passes/gradients.cuh has the algorithm.
//
// The producer loads the stationary tile under the ring `tasks`, and the streamed tiles under the
// ring `steps`. If the launch sums dQ, the two consumer warpgroups swap dS through `exchange`, and
// send their shares of dQ through `staging`. Shared memory's bandwidth bounds this loop.
#pragma once
#include "passes/backward_rows.cuh"
#include "sm90/block.cuh"
#include "sm90/dq_exchange.cuh"
#include "sm90/dq_semaphore.cuh"

constexpr bool kGathersSteps = Spec::kGathers && kIsKeyStationary;
constexpr bool kGathersTasks = Spec::kGathers && !kIsKeyStationary;

struct Shared : SharedStart {
  Ring<StepNote, Spec::kStages> steps;
  Ring<BackwardTask, Spec::kStationaryStages> tasks;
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
    steps.init(kConsumerWarps, kGathersSteps ? kProducerWarps : 1);
    tasks.init(kConsumerWarps + kAdderWarps, kGathersTasks ? kProducerWarps : 1);
    exchange.init(), bias.init(), survivors.init();
    for (int i = 0; i < kAdderWarps; ++i) handovers[i].init();
    if (kSumsDq && kIsAccurate) ones.init();
  }
};

DEVICE void load_stationary(const Maps<TensorMap>& maps, Shared& shared, u32 task_index,
                            const BackwardTask& task, Corner at) {
  const u32 stage = shared.tasks.acquire(task_index);
  Tokens<kRows>& stationary = shared.stationary[stage];
  Barrier& done = shared.tasks.full[stage];
  shared.tasks.notes[stage] = task;
  done.arrive_expecting(kGivesQk ? sizeof(stationary) : sizeof(stationary.qk));
  stationary.qk.load(maps.qk, at, done);
  if (kGivesQk) stationary.vo.load(maps.vo, at, done);
}

struct Rows : BackwardRows<Shared> {
  DEVICE void start_d_query(QueryShare& share, u32 pipe_index) const {
    shared.exchange.start_gemm(share, shared.d_scores, pipe_index, stationary.qk, shared.ones,
                               warp / 4);
  }

  // Adds a step's share of dQ to the sums. Each kernel defines it.
  DEVICE void add_d_query(QueryShare& share, u32 pipe_index, QueryPlace place) const;

  // With kLags, also adds the previous step's dQ to the tile `place` of the sums. Leaves this
  // step's tile in `place`.
  template <bool kLags>
  DEVICE void step(u32 pipe_index, QueryPlace& place) {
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
    place = place_of(note);
    mma_wait<0>();
    pin_operands();
    shared.steps.release(pipe_index);
  }

  // As `step`, for a warpgroup that has no keys, and so only computes its share of dQ.
  template <bool kLags>
  DEVICE void share_step(u32 pipe_index, QueryPlace& place) {
    const QueryPlace next = place_of(shared.steps.receive(pipe_index));
    shared.steps.release(pipe_index);
    QueryShare d_query;
    if (kLags) start_d_query(d_query, pipe_index - 1);
    shared.exchange.arrive(pipe_index);
    if (kLags) mma_wait<0>(), add_d_query(d_query, pipe_index - 1, place);
    place = next;
  }
};

template <bool kHasKeys>
DEVICE void run_tasks(const BackwardArguments& a, Shared& shared, int warp) {
  for (u32 task_index = 0, pipe_index = 0;; ++task_index) {
    const u32 stage = shared.tasks.wait(task_index);
    const BackwardTask task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Rows rows{{{a, shared, task, shared.stationary[stage], warp}}};
    if (task.steps > 0) {
      const u32 end = pipe_index + task.steps;
      QueryPlace place;
      ParkedSums<kHeadSize / 2> parked_qk;
      ParkedSums<kValueSize / 2> parked_values;
      if constexpr (kHasKeys) {
        rows.begin();
        if (kSumsDq) rows.step<false>(pipe_index++, place);
#pragma unroll 1
        for (; pipe_index != end; ++pipe_index) {
          rows.step<kSumsDq>(pipe_index, place), rows.park(parked_qk, parked_values);
        }
        rows.unpark(parked_qk, parked_values);
        rows.stationary_qk.let_go(a.schedule.members == 0),
            rows.stationary_vo.let_go(a.schedule.members == 0);
      } else {
        rows.share_step<false>(pipe_index++, place);
#pragma unroll 1
        for (; pipe_index != end; ++pipe_index) rows.share_step<true>(pipe_index, place);
      }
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
    if (kHasKeys) rows.store(shared.staging);
    if (!kFreesStationaryEarly) wait_until_stores_have_read(), shared.tasks.release(task_index);
  }
}

template <typename Arguments>
DEVICE void consume(const Arguments& a, Shared& shared, int warp) {
  if constexpr (Spec::kHasKeylessWarpgroup) {
    if (warp >= 4) return run_tasks<false>(a, shared, warp);
  }
  run_tasks<true>(a, shared, warp);
}
