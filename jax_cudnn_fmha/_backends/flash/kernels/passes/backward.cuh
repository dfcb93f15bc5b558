// The dense backward pass around passes/gradients.cuh: its arguments, loads and epilogue.
//
// A key-stationary block streams several query heads of its group.
#pragma once
#include "epilogue/store.cuh"
#include "passes/finish.cuh"
#include "passes/gradients.cuh"
#include "passes/prepare.cuh"
#include "scheduler/schedule.cuh"

static_assert(!kIsKeyStationary || kQueries == kColumns);

struct BackwardArguments {
  Maps<TensorMap> stationary, streamed;
  Maps<ResultMap> gradients;
  TileStats* stats;
  QuerySums* sums;
  float* row_sums;  // [B, N, query_tiles * kQueries, kRowSums]
  AllScales scales;
  Schedule schedule;
  // How many of the schedule's heads share a key head. If a group of query heads is split among
  // several blocks, dK and dV have a head for each split.
  int sharing;
  int query_tiles;
  float scale;
  Term term_sums[kSums > 0 ? kSums : 1];
  ScoreArguments scores;
  BiasMap bias;
};

struct StepNote {
  RowStats<kIsKeyStationary ? kQueries : 1> stats;  // If queries are streamed.
  Step step;
  int head;
  u32 in_workspace;
  MaskNote<> mask;

  DEVICE const float* offsets(const BackwardArguments& a) const {
    return a.stats[in_workspace].offset;
  }
};

DEVICE u32 in_workspace(const BackwardArguments& a, Corner queries) {
  const u32 head = queries.batch * a.schedule.heads * a.schedule.members + queries.head;
  return head * a.query_tiles + u32(queries.token) / kQueries;
}

template <typename Shared>
DEVICE void load_streamed(const BackwardArguments& a, Shared& shared, u32 pipe_index, Step step,
                          const Task& task, int head) {
  const int batch = task.corner.batch;
  const Corner corner = {batch, task.corner.token, kIsKeyStationary ? head : task.corner.head};
  shared.survivors.ask(pipe_index, corner, step);
  const Corner at = {kIsKeyStationary ? batch : key_copy(a.schedule, batch), step.column, head};
  const u32 stage = shared.steps.acquire(pipe_index),
            place = kIsKeyStationary ? in_workspace(a, at) : 0;
  StepNote& note = shared.steps.notes[stage];
  Barrier& done = shared.steps.full[stage];
  note.step = step, note.head = at.head, note.in_workspace = place;
  const int mask_bytes = note.mask.load(a.schedule, corner, step, done);
  done.arrive_expecting(sizeof(Tokens<kColumns>) + kIsKeyStationary * sizeof(note.stats) +
                        mask_bytes);
  shared.streamed[stage].qk.load(a.streamed.qk, at, done);
  shared.streamed[stage].vo.load(a.streamed.vo, at, done);
  if (kIsKeyStationary) bulk_load(note.stats, a.stats + place, done);
  const Position tile = in_bias(a.schedule, a.scores.bias, position_of(corner, step.column));
  shared.bias.load(pipe_index, a.bias, tile);
}

// Loads a task's steps in order: each streamed tile, once for each of the task's query heads.
class StreamedTiles {
 public:
  const int key_head;
  const Corner stationary;  // Where the stationary tile lies in its array.

  DEVICE StreamedTiles(const BackwardArguments& a, Task& task, Walk& walk)
      : key_head(u32(task.corner.head) / a.sharing),
        stationary{kIsKeyStationary ? key_copy(a.schedule, task.corner.batch) : task.corner.batch,
                   task.corner.token, kIsKeyStationary ? key_head : task.corner.head},
        a_(a),
        task_(task),
        walk_(walk),
        first_head_(kIsKeyStationary ? task.corner.head * a.schedule.members : key_head) {
    if (!kWalksHeads) task.steps *= a.schedule.members;
  }

  template <typename Shared>
  DEVICE void load(Shared& shared, u32 pipe_index, bool is_first) {
    if (is_first || !kIsKeyStationary || kWalksHeads || ++member_ == a_.schedule.members) {
      step_ = walk_.next(), member_ = walk_.member();
    }
    if (kIsKeyStationary && (kHasIds || kHasRealKeys) && is_first)
      task_.is_padded = step_.is_padded;
    load_streamed(a_, shared, pipe_index, step_, task_, first_head_ + member_);
  }

 private:
  const BackwardArguments& a_;
  Task& task_;
  Walk& walk_;
  const int first_head_;
  Step step_;
  int member_;
};

using BackwardTask = Task;
// What comes first in shared memory.
struct SharedStart {};
// Where a step's dQ belongs: the index of its tile in the sums.
using QueryPlace = u32;

template <typename Shared>
using DenseRows = GradientRows<BackwardArguments, Shared, Task, TileMask<(kSumsDq || kSums > 0)>>;

template <typename Shared>
struct BackwardRows : DenseRows<Shared> {
  using Base = DenseRows<Shared>;
  using Base::a, Base::task, Base::stationary, Base::warp, Base::mask, Base::stats;
  using Base::d_qk, Base::d_value, Base::row_sums;

  DEVICE QueryPlace place_of(const StepNote& note) const { return note.in_workspace; }

  // Adds a warp's share of a step's dQ to the sums, from registers.
  DEVICE void add_share(const float (&x)[kShareColumns / 2], QueryPlace place) const {
#pragma unroll
    for (int i = 0; i < kShareColumns / 2; ++i)
      add_atomically(a.sums[place].warps[warp].at(i), x[i]);
  }

  // Only for a key-stationary block.
  DEVICE bool is_padding(int key) const {
    if (task.is_padded && is_never_seen(a.schedule.masks, task.corner.batch, key)) return true;
    return (!kHasIds || task.is_padded) && mask.is_padding(key);
  }

  DEVICE void begin() {
    if (!kIsKeyStationary) {
      stats.read(a.stats + in_workspace(a, {task.corner.batch, 0, task.corner.head}),
                 corner_of(task, warp).token, a.schedule.band.rows);
    }
    if (kSumsDq && ((kHasBands && !kHasIds) || ((kHasIds || kHasRealKeys) && task.is_padded))) {
      const int row = warp * kWarpRows + lane_index() % kWarpRows;
      clear_rows(row, lane_index() < kWarpRows && is_padding(task.corner.token + row),
                 stationary.qk, stationary.vo);
    }
    this->hold();
  }

  DEVICE void compute_p_and_ds(Tokens<kColumns>& streamed, const StepNote& note, u32 pipe_index,
                               LeftOperand& probs, LeftOperand& d_scores) {
    if (!kIsKeyStationary) {
      clear_padding(mask, note.step, streamed.qk, streamed.vo);
    } else if (Spec::kHasDeadRows && note.stats.has_dead_rows) {
      const int row = threadIdx.x % 128;
      const bool is_dead = row < kColumns && note.stats.lse[row] == infinity();
      clear_rows(row, is_dead, streamed.qk, streamed.vo);
    }
    mask.look_ahead(note.step, note.mask, this->query_head(note));
    this->differentiate(streamed, note, pipe_index, probs, d_scores);
    if (kSumsDsRows) add_rows(row_sums.rounded, d_scores.pairs);
  }

  DEVICE void store(const Staging* staging) const {
    if (kGivesQk) store(d_qk, a.scale, stationary.qk, a.gradients.qk, staging);
    if (kGivesValues)
      store(d_value, a.scores.survivors_factor(), stationary.vo, a.gradients.vo, staging);
    if (!kSumsDsRows) return;
    const auto [batch, first, head] = corner_of(task, warp);
    const u64 row = u64{in_workspace(a, {batch, 0, head})} * kQueries + first;
    row_sums.store(a.row_sums + row * kRowSums, a.schedule.band.rows - first);
  }

  template <int kCount, typename Stationary>
  DEVICE void store(const float (&gradient)[kCount], float factor, const Stationary& tile,
                    const ResultMap& map, const Staging* staging) const {
    const auto is_live = [&](int half) {
      return kIsKeyStationary ? !is_padding(mask.row(half))
                              : !Spec::kHasDeadRows || stats.lse.values[half] != infinity();
    };
    factor *= gradient_unit(a.stats);
    const RowFactors factors = {{factor, factor}, {is_live(0), is_live(1)}};
    send(gradient, factors, map, task, warp, staging, tile);
  }
};
