// The portable forward kernel. A block runs one task of passes/forward.cuh, and all its threads
// both load and compute.
#pragma once
#include "passes/forward.cuh"

// The main loop's Source for a task's tiles of K and V.
struct Tiles {
  const ForwardArguments& a;
  Shared& shared;
  const Corner corner;
  Walk& walk;
  Corner at = keys_for(a.schedule, corner, 0, a.group);
  Barrier done;

  DEVICE Step load_keys(u32 stage) {
    const Step step = walk.next();
    at.token = step.column;
    shared.slots.keys[stage].load(a.key, at, done);
    shared.mask_notes[stage].load(a.schedule, corner, step, done);
    return step;
  }

  DEVICE void load_values(u32 stage) { shared.slots.values[stage].load(a.value, at, done); }

  template <typename Slot>
  DEVICE void finish(Slot&) {}
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_forward(const __grid_constant__ ForwardArguments a) {
  Shared& shared = shared_memory_as<Shared>();
  for_each_task(a.schedule, [&](const Task& task, Walk& walk) {
    const int strip = kStrips * warp_index();
    Queries upper(a, shared, task, strip, 0), lower(a, shared, task, strip + 1, 0);
    Rows first(upper, shared.queries[0]), second(lower, shared.queries[0]);
    if (task.steps > 0) {
      Tiles tiles{a, shared, task.corner, walk};
      shared.queries[0].load(a.query, task.corner, tiles.done);
      Strips<Queries>{first, kStrips == 1 ? first : second}.attend(tiles, task.steps);
    }
    first.store_logsumexp(), first.store_output();
    if (kStrips == 2) second.store_logsumexp(), second.store_output();
  });
}
