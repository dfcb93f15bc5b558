// The schedule of the kernels that go by queries.
//
// A unit is one query with the kPackedHeads heads that share their keys and their choice. Those are
// a tile's rows, so Q is [units, kPackedHeads, 1, size]. A task is a tile of a unit's rows, with
// its list of keys from by_query/key_lists.cuh, or with one split of that. All tasks are about
// equally long, so the blocks take them in turn.
#pragma once
#include "scheduler/schedule.cuh"

static_assert(kRows == 64 && kColumns == 64);
constexpr int kPackedHeads = Spec::kPackedHeads, kRowTiles = ceil_div(kPackedHeads, kRows);

struct ListTask {
  u32 index;  // Among [units, splits, kRowTiles].
  int unit, first_row;
  int batch, key_head;
  const int* rows;
  int keys;

  DEVICE int steps() const { return ceil_div(keys, kColumns); }
  DEVICE Corner queries() const { return {unit, first_row, 0}; }
};

// Of its base, only the band and the number of heads are in use, and the counter as a cursor.
struct ListSchedule : Schedule {
  const int* lists;
  const int* list_counts;  // Without it, each list is full, and may have -1 anywhere.
  u64 length;
  int tasks, splits;
  // The units of a list, of a key head, of a query and of a batch entry.
  int list_units, head_units, query_units, batch_units;

  DEVICE ListTask task(u32 index) const {
    const u32 part = index / kRowTiles, unit = part / splits, list = unit / list_units;
    const int count = list_counts ? __ldg(list_counts + list) : int(length);
    const int each = ceil_div(count, splits * kColumns) * kColumns, first = part % splits * each;
    const int keys = __shfl_sync(kWholeWarp, max(min(count - first, each), 0), 0);
    return {index,
            int(unit),
            int(index % kRowTiles) * kRows,
            int(unit / batch_units),
            int(unit % query_units / head_units),
            lists + list * length + first,
            keys};
  }

  // Calls `visit(task, task_index)`. The last queries come first, since they tend to see the most.
  template <typename Visit>
  DEVICE u32 for_each(Visit visit) const {
    u32 task_index = 0;
#pragma unroll 1
    for (u32 taken = blockIdx.x; taken < tasks; taken += gridDim.x)
      visit(task(tasks - 1 - taken), task_index++);
    return task_index;
  }
};
