// The backward pass, as both families compute it.
//
// A block keeps a stationary tile of one side and streams the other, so the stationary rows'
// gradients never leave its registers. Each consumer warpgroup has 64 rows. It recomputes their P
// and dS, which feed the gradient GEMMs from registers. A key-stationary block streams several
// query heads of its group.
//
// One key-stationary launch can give all three gradients in five GEMMs. It adds each tile's dQ to
// float32 sums in global memory, one step late so that neither warpgroup waits for the other. Or a
// second, query-stationary launch gives dQ. That makes seven GEMMs, but needs no sums and fewer
// registers, and is deterministic. Where registers cannot hold both dK and dV, a launch for each
// makes eight.
#pragma once
#include "common/operands.cuh"
#include "common/parking.cuh"
#include "common/softmax.cuh"
#include "epilogue/dq_sums.cuh"
#include "epilogue/row_sums.cuh"
#include "epilogue/store.cuh"
#include "mask/tile_mask.cuh"
#include "passes/finish.cuh"
#include "passes/prepare.cuh"
#include "passes/row_stats.cuh"
#include "scheduler/schedule.cuh"
#include "score/bias.cuh"
#include "score/dropout.cuh"
#include "score/scores.cuh"
#include "score/term_sums.cuh"

// Whether the launch gives dQ or dK of its stationary rows, and whether it gives dV.
constexpr bool kGivesQk = Spec::kGivesQk, kGivesValues = Spec::kGivesValues;
constexpr bool kSumsDsRows = kIsAccurate && !kIsKeyStationary;
static_assert(!kIsKeyStationary || kQueries == kColumns);

// The two arrays of one side: `qk` is Q or K, and `vo` is dO or V.
template <typename Map>
struct Maps {
  Map qk, vo;
};

template <int kCount>
struct Tokens {
  TokenTile<kCount, kHeadSize> qk;
  TokenTile<kCount, kValueSize> vo;
};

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

// One statistic of the queries by accumulator entry, whichever side they are on.
template <bool kReadsAhead>
DEVICE auto by_query(const float* if_streamed, ByRow if_stationary) {
  if constexpr (kIsKeyStationary) {
    return ByColumn<kReadsAhead>(if_streamed);
  } else {
    return if_stationary;
  }
}

// One warp's 16 stationary rows of a task, with their gradients.
template <typename Shared>
struct BackwardRows {
  static constexpr int kCount = kColumns / 2;
  static constexpr bool kIsLinear = kIsModified || Spec::ScoreHook::kIsLinear;

  const BackwardArguments& a;
  Shared& shared;
  const Task& task;
  Tokens<kRows>& stationary;
  const int warp;

  TileMask<(kSumsDq || kSums > 0)> mask{a.schedule, task, warp};
  StationaryRows<kHeadSize, Spec::kHeld> stationary_qk{stationary.qk, warp};
  StationaryRows<kValueSize, Spec::kHeldValues> stationary_vo{stationary.vo, warp};
  // A gradient that the launch does not give takes no registers.
  float d_qk[kHeadSize / 2] = {}, d_value[kValueSize / 2] = {};
  StationaryStats stats;  // If the rows are queries.
  RowSums row_sums;
  Parking qk_parking, value_parking;

  DEVICE int query_head(const StepNote& note) const {
    return kIsKeyStationary ? note.head : task.corner.head;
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
    stationary_qk.hold(), stationary_vo.hold();
  }

  // Replaces the scores by P times the hook's slope. If the hook is not linear, P itself is lost by
  // that, so it is rounded here.
  template <typename Round, typename Keeps, typename Exponent>
  DEVICE void compute_probs(float (&scores)[kCount], const Scores& tile, Round round_probs,
                            Keeps keeps, Exponent exponent) const {
    float wide[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Score score = kIsModified ? Score{scores[i], 1} : a.scores.hook(tile.scaled(scores[i]));
      const float power = exponent(score.value, i);
      wide[i] = fast_exp2(keeps(i) ? power : -infinity());
      scores[i] = wide[i] * score.slope;
    }
    if (!kIsLinear) round_probs(wide);
  }

  // P comes after dropout. The epilogue applies dropout's factor, and dS's constant scale.
  DEVICE void compute_p_and_ds(Tokens<kColumns>& streamed, const StepNote& note, u32 pipe_index,
                               LeftOperand& probs, LeftOperand& d_scores) {
    if (!kIsKeyStationary) {
      clear_padding(mask, note.step, streamed.qk, streamed.vo);
    } else if (Spec::kHasDeadRows && note.stats.has_dead_rows) {
      const int row = threadIdx.x % 128;
      const bool is_dead = row < kColumns && note.stats.lse[row] == infinity();
      clear_rows(row, is_dead, streamed.qk, streamed.vo);
    }
    mask.look_ahead(note.step, note.mask, query_head(note));
    differentiate(streamed, note, pipe_index, probs, d_scores);
    if (kSumsDsRows) add_rows(row_sums.rounded, d_scores.pairs);
  }

  DEVICE void accumulate(const Tokens<kColumns>& streamed, LeftOperand& probs,
                         LeftOperand& d_scores) {
    if (kGivesValues) probs.accumulate(d_value, streamed.vo);
    if (kGivesQk) d_scores.accumulate(d_qk, streamed.qk);
    mma_commit();
  }

  DEVICE void differentiate(const Tokens<kColumns>& streamed, const StepNote& note, u32 pipe_index,
                            LeftOperand& probs, LeftOperand& d_scores) {
    // These loads come first, or they would queue behind the GEMMs' reads of shared memory.
    const Step step = note.step;
    const bool has_coarse_rows =
        kIsKeyStationary ? note.stats.has_coarse_rows
                         : __any_sync(kWholeWarp, stats.offset(0) != 0 || stats.offset(2) != 0);
    const auto shift = by_query<Spec::kReadsAhead>(note.stats.lse, stats.lse);
    const Corner corner = {task.corner.batch, task.corner.token, query_head(note)};
    const Scores tile(a.scores, a.schedule, corner, warp, step);
    const Kept survivors = shared.survivors.take(pipe_index, a.scores.dropout, corner, warp, step);
    const Scales of_qk(a.scales.query, a.scales.key, a.schedule, corner, warp, step);
    const Scales of_vo(a.scales.d_out, a.scales.value, a.schedule, corner, warp, step);
    const auto round_probs = [&](const float (&x)[kCount]) {
      float kept[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) kept[i] = x[i];
      drop(kept, survivors);
      if (kGivesValues) probs.round(kept, of_vo);
    };

    float scores[kCount], d_probs[kCount];
    // Left undefined, the scores would be copied while a GEMM still writes them.
#pragma unroll
    for (int i = 0; i < kCount * Spec::kSumsScale; ++i) scores[i] = 0;
    if (Spec::kSumsScale) pin(scores);
    mma_fence();
    stationary_qk.start_gemm(scores, streamed.qk);
    if (kGivesQk) stationary_vo.start_gemm(d_probs, streamed.vo);
    const bool is_full = mask.is_full(step);
    const Kept kept = is_full ? Kept{} : mask.kept(step, note.mask);
    const u32 bias_stage = shared.bias.wait(pipe_index);
    mma_wait<kGivesQk && !Spec::kInOneLoop>();
    pin(scores);
    of_qk.apply(scores);

    // A score_mod's slope and the term sums need each entry's P and dS in one loop, after both
    // GEMMs. Otherwise P is computed while the dP GEMM runs.
    if constexpr (Spec::kInOneLoop) {
      pin(d_probs);
      of_vo.apply(d_probs);
      const auto row_max = by_query<false>(a.stats[note.in_workspace].offset, stats.offset);
      const auto delta = by_query<false>(note.stats.delta, stats.delta);
      TermSums sums(a.term_sums, tile.position(0));
      tile.modify(scores, bias_stage, [&](int i, const Modified& x) {
        const float logit = kIsModified ? x.value : __fmul_rn(x.value, a.scores.unit());
        const float power = (logit - (has_coarse_rows ? row_max(i) : 0)) * kLog2E - shift(i);
        const float prob = fast_exp2(kept(i) ? power : -infinity());
        const float d_score = prob * centred(d_probs[i], delta(i), a.scores.dropout, survivors(i));
        // Where P is 0, a derivative may be NaN.
        sums.add(i, x, x.slope * scores[i], d_score, prob != 0);
        scores[i] = prob;
        d_probs[i] = tile.scaled(Spec::kAddsOnly ? d_score : prob != 0 ? d_score * x.slope : 0);
        if (kSumsDsRows) row_sums.add(i, d_score, d_probs[i], prob != 0 ? prob * x.slope : 0);
      });
      shared.bias.release(pipe_index);
      round_probs(scores), d_scores.round(d_probs, of_qk);
      return sums.finish();
    }

    if (kIsModified) tile.modify(scores, bias_stage), shared.bias.release(pipe_index);
    const float unit = a.scores.unit(), unit_log2 = unit * kLog2E;
    const auto fine = [&](float score, int i) { return score * unit_log2 - shift(i); };
    if (has_coarse_rows) {
      const auto row_max = by_query<false>(a.stats[note.in_workspace].offset, stats.offset);
      compute_probs(scores, tile, round_probs, kept, [&](float score, int i) {
        return above(score, unit, row_max(i)) * kLog2E - shift(i);
      });
    } else if (is_full) {
      compute_probs(scores, tile, round_probs, [](int) { return true; }, fine);
    } else {
      compute_probs(scores, tile, round_probs, kept, fine);
    }
    const auto delta = by_query<Spec::kReadsAhead>(note.stats.delta, stats.delta);
    if (kGivesQk) {
      pin(scores);
      mma_wait<0>();
      pin(d_probs);
      of_vo.apply(d_probs);
    }
    if (kIsLinear) round_probs(scores);
    if (kGivesQk) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        scores[i] *= tile.scaled(centred(d_probs[i], delta(i), a.scores.dropout, survivors(i)));
      }
      d_scores.round(scores, of_qk);
    }
  }

  // Call it after each step, with no GEMM in flight.
  DEVICE void park(ParkedSums<kHeadSize / 2>& qk, ParkedSums<kValueSize / 2>& values) {
    if (kGivesQk) qk_parking.step(d_qk, qk);
    if (kGivesValues) value_parking.step(d_value, values);
  }

  DEVICE void unpark(ParkedSums<kHeadSize / 2>& qk, ParkedSums<kValueSize / 2>& values) {
    qk_parking.finish(d_qk, qk), value_parking.finish(d_value, values);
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
