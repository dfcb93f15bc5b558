// The forward pass on Hopper. A producer thread loads a task's queries, then the keys and values of
// each step.
#pragma once

#include "passes/forward.cuh"
#include "sm90/block.cuh"

// Into a slot that has been acquired.
template <typename Note, typename Slot, int kStages>
DEVICE void fill(Ring<Note, kStages>& ring, Slot* slots, u32 stage, const Note& note,
                 const TensorMap& map, Corner at, int column = 0, int more_bytes = 0) {
  ring.notes[stage] = note;
  ring.filled[stage].arrive_expecting(sizeof(Slot) + more_bytes);
  slots[stage].load(map, at, ring.filled[stage], column);
}

DEVICE void load_step(const ForwardArguments& a, Shared& shared, u32 turn, Corner own, Step step,
                      int key_head) {
  shared.survivors.ask(turn, own, step);
  const Corner at = {key_copy(a.schedule, own.batch), step.column, key_head};
  shared.slots.with_load(shared.rings, turn, 0, [&](auto& ring, auto* slots, Load load) {
    const u32 stage = ring.acquire(load.turn);
    const int mask_bytes = shared.mask_notes[turn % Spec::kStages].load(
        a.schedule.masks, own, step, own.head, ring.filled[stage]);
    fill(ring, slots, stage, step, a.key, at, 0, mask_bytes);
  });
  if (kBiasStages > 0) {
    const Position tile = {own.batch, own.head, own.token, step.column};
    shared.bias.load(turn, a.bias, in_bias(a.schedule, a.scores.bias, tile));
  }
#pragma unroll
  for (int i = 1; i < kLoads; ++i) {
    shared.slots.with_load(shared.rings, turn, i, [&](auto& ring, auto* slots, Load load) {
      fill(ring, slots, ring.acquire(load.turn), step, load.is_value ? a.value : a.key, at,
           load.column + (kFollowerWarps && load.is_value ? a.first_column : 0));
    });
  }
}

DEVICE void produce(const ForwardArguments& a, Shared& shared) {
  u32 round = 0, turn = 0;
  for_each_task(a.schedule, [&](const Task& task, Walk& walk) {
    if (task.steps == 0) return announce(shared.tasks, round++, task);
    QueryTile::prefetch(a.query, task.corner);
    fill(shared.tasks, shared.queries, shared.tasks.acquire(round++), task, a.query, task.corner);
    const int key_head = u32(task.corner.head) / a.group;
#pragma unroll 1
    for (const u32 end = turn + task.steps; turn != end; ++turn) {
      load_step(a, shared, turn, task.corner, walk.next(), key_head);
    }
  });
  announce(shared.tasks, round, {{}, -1});
  shared.survivors.end(turn);
}

DEVICE void consume(const ForwardArguments& a, Shared& shared, int warp) {
  for (u32 round = 0, turn = 0;; ++round) {
    const u32 stage = shared.tasks.wait(round);
    const Task task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Queries queries(a, shared, task, among_rows(warp), round);
    Rows rows(queries, shared.queries[stage]);
    if (task.steps > 0) {
      rows.attend(turn, task.steps, [&] { rows.store_logsumexp(); });
    } else {
      queries.free_queries();
      rows.store_logsumexp();
    }
    turn += task.steps;
    rows.store_output();
    if (!kFreesRowsEarly) wait_until_stores_have_read(), shared.tasks.release(round);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_forward(const __grid_constant__ ForwardArguments a) {
  run_block<Shared>(a);
}
