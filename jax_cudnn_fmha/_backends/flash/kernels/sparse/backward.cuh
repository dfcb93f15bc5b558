// The sparse backward pass around passes/gradients.cuh: its arguments, loads and epilogue.
//
// A key-stationary block keeps a tile of one block of keys, and gathers the queries of a run step
// by step. A query-stationary one gathers a tile of them, and streams their block. Other blocks
// have the same keys and the same queries, so every gradient is added to float32 sums.
//
// flash_prepare takes the queries as [B, T * N, 1], so a query's packed heads are neighbours in the
// statistics and in the sums of dQ.
#pragma once
#include "passes/gradients.cuh"
#include "passes/prepare.cuh"
#include "sparse/finish.cuh"
#include "sparse/gather.cuh"
#include "sparse/masks.cuh"
#include "sparse/sums.cuh"

// The columns of a row in the sums of dQ, and how many rows lie together there.
constexpr int kSumColumns = Spec::kSumColumns, kTogether = Spec::kTogether;

struct SparseBackwardArguments {
  Maps<GatherMap> of_queries;
  Maps<TensorMap> of_keys;
  const TileStats* stats;
  // [B, query_tiles * kQueries, kSumColumns], and [B, K, S] rows of the head size or the value
  // size.
  float *d_query, *d_key, *d_value;
  AllScales scales;
  RunSchedule schedule;
  int query_tiles, key_heads, key_tokens;
  Term term_sums[1];
  ScoreArguments scores;
  BiasMap bias;

  DEVICE const TileStats& stats_of(int batch, u32 index) const {
    return stats[u32(batch) * query_tiles + index / kQueries];
  }

  DEVICE float* d_query_of(int batch) const {
    return d_query + u64{u32(batch) * query_tiles} * (kQueries * kSumColumns);
  }
};

using BackwardArguments = SparseBackwardArguments;
using BackwardTask = RunTask;
using SharedStart = RunSlots;

// All but `step` is of the gathered queries, if those are streamed.
struct StepNote {
  static constexpr int kCount = kIsKeyStationary ? kColumns : 1;
  RowStats<kCount> stats;
  alignas(8) float offset[kCount];
  int indices[kCount];  // Among the batch entry's rows, or -1.
  Either<kIsKeyStationary, ColumnsNote, char> mask;
  Step step;
  static constexpr int head = 0;  // Nothing that these kernels compute depends on it.

  DEVICE const float* offsets(const BackwardArguments&) const { return offset; }
};

// Where a step's dQ belongs: the indices of a thread's two rows.
struct QueryPlace {
  int indices[2];
};

template <typename Keys>
DEVICE void load_keys(const BackwardArguments& a, Keys& tile, const RunTask& task, int first_key,
                      Barrier& done) {
  const Corner at = {task.corner.batch, first_key, task.corner.head};
  tile.qk.load(a.of_keys.qk, at, done);
  if (kGivesQk) tile.vo.load(a.of_keys.vo, at, done);
}

template <typename Queries>
DEVICE void gather_tokens(const BackwardArguments& a, Queries& tile, int batch, int first,
                          int index, Barrier& done) {
  gather(tile.qk, a.of_queries.qk, batch, first, index, done);
  gather(tile.vo, a.of_queries.vo, batch, first, index, done);
}

template <typename Queries>
DEVICE void gather_tokens(const BackwardArguments& a, Queries& tile, int batch, const OwnRows& rows,
                          Barrier& done) {
  rows.for_each([&](int first, int index) { gather_tokens(a, tile, batch, first, index, done); });
}

// A lane's query of a streamed tile. It is looked up while the consumers still use the slot.
class StreamedQuery {
 public:
  DEVICE StreamedQuery(const BackwardArguments& a, const RunTask& task, int step, int warp)
      : column_(warp * kGatheredRows + lane_index() % kGatheredRows) {
    const RunSchedule& s = a.schedule;
    const Run& run = run_of(task);
    const int own = task.first_row + step * kColumns + column_;
    const auto row = GatheredRow::of(run, own, s.place_of(run, own));
    token_ = row.token, index_ = s.in_batch(row), id_ = s.query_id(task.corner.batch, token_);
    is_mixed_ = token_ >= 0 && !sees_tile(run, token_, id_, task.corner.token);
    if (index_ >= 0)
      stats_.read_row(0, a.stats_of(task.corner.batch, index_), u32(index_) % kQueries);
  }

  // A dead row may hold NaN, so it is not read.
  template <typename Note>
  DEVICE void load(const BackwardArguments& a, int batch, Tokens<kColumns>& tile, Note& note,
                   int warp, Barrier& done) const {
    gather_tokens(a, tile, batch, warp * kGatheredRows, stats_.lse(0) == infinity() ? -1 : index_,
                  done);
    note.stats.lse[column_] = stats_.lse(0), note.stats.delta[column_] = stats_.delta(0);
    note.offset[column_] = stats_.offset(0), note.indices[column_] = index_;
    note_mask(note.mask, warp);
    byte_of(note.stats.has_coarse_rows, warp) = __any_sync(kWholeWarp, stats_.offset(0) != 0);
  }

 private:
  template <typename Word>
  DEVICE static u8& byte_of(Word& word, int warp) {
    return reinterpret_cast<u8*>(&word)[warp];
  }

  DEVICE void note_mask(ColumnsNote& note, int warp) const {
    note.tokens[column_] = token_;
    if (kHasIds) note.ids[column_] = id_;
    byte_of(note.is_mixed, warp) = __any_sync(kWholeWarp, is_mixed_);
  }

  const int column_;
  int token_, index_, id_;
  bool is_mixed_;
  StationaryStats stats_;
};

template <typename Shared>
using GatheredRows = GradientRows<BackwardArguments, Shared, RunTask,
                                  Either<kIsKeyStationary, GatheredColumnsMask, GatheredRowsMask>>;

template <typename Shared>
struct BackwardRows : GatheredRows<Shared> {
  using Base = GatheredRows<Shared>;
  using Base::a, Base::task, Base::stationary, Base::warp, Base::mask, Base::stats;

  DEVICE QueryPlace place_of(const StepNote& note) const {
    if (!kSumsDq) return {};
    const int* const own = note.indices + Share(warp).row;
    return {{own[lane_row(0)], own[lane_row(1)]}};
  }

  DEVICE void begin() {
    if constexpr (!kIsKeyStationary) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int index = a.schedule.in_batch(mask.rows[half]);
        if (index >= 0)
          stats.read_row(half, a.stats_of(task.corner.batch, index), u32(index) % kQueries);
      }
    } else if (kSumsDq && a.schedule.may_have_padding(run_of(task), task.corner.token)) {
      const int row = warp * kWarpRows + lane_index() % kWarpRows;
      const bool is_padding = a.schedule.is_padding(run_of(task), task.corner.token + row);
      clear_rows(row, lane_index() < kWarpRows && is_padding, stationary.qk, stationary.vo);
    }
    this->hold();
  }

  DEVICE void compute_p_and_ds(Tokens<kColumns>& streamed, const StepNote& note, u32 pipe_index,
                               LeftOperand& probs, LeftOperand& d_scores) {
    if constexpr (!kIsKeyStationary) clear_padding(mask, note.step, streamed.qk, streamed.vo);
    mask.look_ahead(note.step, note.mask, 0);
    this->differentiate(streamed, note, pipe_index, probs, d_scores);
  }

  // Adds a warp's rows of dQ to the sums, from `column` on.
  template <int kCount>
  DEVICE void add_query_rows(const float (&x)[kCount], QueryPlace place, int column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      SumsLayout{kSumColumns}.add(a.d_query_of(task.corner.batch), place.indices[half], column, x,
                                  half);
    }
  }

  DEVICE void add_share(const float (&x)[kShareColumns / 2], QueryPlace place) const {
    add_query_rows(x, place, Share(warp).column);
  }

  DEVICE void store(const Staging*) const {
    const RunSchedule& s = a.schedule;
    if constexpr (!kIsKeyStationary) {
      add_query_rows(this->d_qk, {{s.in_batch(mask.rows[0]), s.in_batch(mask.rows[1])}}, 0);
    } else {
      const int first = (task.corner.batch * a.key_heads + task.corner.head) * a.key_tokens;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = mask.row(half);
        const int row = s.is_padding(run_of(task), key) ? -1 : first + key;
        if (kGivesQk) SumsLayout{kHeadSize}.add(a.d_key, row, 0, this->d_qk, half);
        if (kGivesValues) SumsLayout{kValueSize}.add(a.d_value, row, 0, this->d_value, half);
      }
    }
  }
};
