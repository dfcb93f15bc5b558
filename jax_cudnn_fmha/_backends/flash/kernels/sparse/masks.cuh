// The band and the segment ids inside a tile of gathered queries. Both classes stand for TileMask.
#pragma once
#include "mask/tile_mask.cuh"
#include "sparse/runs.cuh"

// Where gathered queries are the rows.
class GatheredRowsMask {
 public:
  GatheredRow rows[2];

  // `places` has the tile's rows, if the loader noted them.
  DEVICE GatheredRowsMask(const RunSchedule& s, const RunTask& task, int warp,
                          const u32* places = nullptr)
      : s_(s), run_(run_of(task)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = warp * kWarpRows + lane_row(half), row = task.first_row + own;
      rows[half] = GatheredRow::of(run_, row, places ? places[own] : s.place_of(run_, row));
      const int token = rows[half].token;
      const bool is_real = u32(token) < u32(run_.band.rows);
      first_[half] = token + run_.band.low;
      last_[half] = is_real ? min(token + run_.band.high, run_.band.columns - 1) : -1;
      ids_[half] = s.query_id(task.corner.batch, token);
    }
    has_one_id_ = !kHasIds || (ids_[0] == run_.block_id && ids_[1] == run_.block_id);
  }

  template <typename... Unused>
  DEVICE void look_ahead(const Unused&...) {}

  DEVICE bool is_empty(Step) const { return false; }

  DEVICE bool is_full(Step step) const {
    return __all_sync(kWholeWarp, has_one_id_ && max(first_[0], first_[1]) <= step.column &&
                                      step.column + kColumns <= min(last_[0], last_[1]) + 1);
  }

  template <typename... Unused>
  DEVICE Kept kept(Step step, const Unused&...) const {
    Kept kept = {{Kept::between(first_[0], last_[0], step.column),
                  Kept::between(first_[1], last_[1], step.column)}};
    if (has_one_id_) return kept;
#pragma unroll 4
    for (int bit = 0; bit < kColumns / 4; ++bit) {
      const int id = s_.key_id(run_.batch, step.column + lane_column() + bit / 2 * 8 + bit % 2);
      kept &= {{~(u32{id != ids_[0]} << bit), ~(u32{id != ids_[1]} << bit)}};
    }
    return kept;
  }

  DEVICE bool has_padding(Step step) const { return step.is_padded; }

  DEVICE bool is_padding(Step step, int column) const {
    return column < kColumns && s_.is_padding(run_, step.column + column);
  }

 private:
  const RunSchedule& s_;
  const Run& run_;
  int first_[2], last_[2], ids_[2];
  bool has_one_id_;
};

// A task's i-th step where keys are streamed.
DEVICE Step key_step(const RunSchedule& s, const RunTask& task, int i) {
  const int column = task.corner.token + i * kColumns;
  return {column, true, s.may_have_padding(run_of(task), column)};
}

// What the loader notes of streamed queries, so that no consumer waits for global memory.
struct ColumnsNote {
  int tokens[kColumns], ids[kHasIds ? kColumns : 1];
  u32 is_mixed;  // A byte for each gathering warp.
};

// Whether a query sees all of its block's keys in the tile that starts at `key`.
DEVICE bool sees_tile(const Run& run, int token, int id, int key) {
  return id == run.block_id && token + run.band.low <= key &&
         min(key + kRows, run.band.columns) - 1 <= token + run.band.high;
}

// Where gathered queries are the columns. A query that is padding needs no mask, as its P is 0.
class GatheredColumnsMask {
 public:
  DEVICE GatheredColumnsMask(const RunSchedule& s, const RunTask& task, int warp)
      : s_(s), task_(task), warp_(warp) {}

  DEVICE int row(int half) const { return task_.corner.token + warp_ * kWarpRows + lane_row(half); }

  DEVICE void look_ahead(Step, const ColumnsNote& note, int) { is_mixed_ = note.is_mixed != 0; }
  DEVICE bool is_empty(Step) const { return false; }

  DEVICE bool is_full(Step) const {
    return !is_mixed_ && task_.corner.token + (warp_ + 1) * kWarpRows <= run_of(task_).band.columns;
  }

  DEVICE Kept kept(Step, const ColumnsNote& note) const {
    const Run& run = run_of(task_);
    Kept kept = {{row(0) < run.band.columns ? ~0u : 0, row(1) < run.band.columns ? ~0u : 0}};
    if (!is_mixed_) return kept;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = row(half), id = s_.key_id(run.batch, key);
      const int first = key - run.band.high, last = key - run.band.low;
#pragma unroll 4
      for (int bit = 0; bit < kColumns / 4; ++bit) {
        const int column = lane_column() + bit / 2 * 8 + bit % 2, token = note.tokens[column];
        const bool is_kept =
            first <= token && token <= last && (!kHasIds || note.ids[column] == id);
        kept.bits[half] &= ~(u32{!is_kept} << bit);
      }
    }
    return kept;
  }

 private:
  const RunSchedule& s_;
  const RunTask& task_;
  const int warp_;
  bool is_mixed_;
};
