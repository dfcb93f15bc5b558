// The GEMMs and the softmax gradient of one step of the backward pass, for both families.
//
// A block keeps a stationary tile of one side and streams the other, so the stationary rows'
// gradients never leave its registers. Each consumer warpgroup has 64 rows. It recomputes their P
// and dS, which feed the gradient GEMMs from registers.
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
#include "mask/tile_mask.cuh"
#include "passes/row_stats.cuh"
#include "score/bias.cuh"
#include "score/dropout.cuh"
#include "score/scores.cuh"
#include "score/term_sums.cuh"

// Whether the launch gives dQ or dK of its stationary rows, and whether it gives dV.
constexpr bool kGivesQk = Spec::kGivesQk, kGivesValues = Spec::kGivesValues;
constexpr bool kSumsDsRows = kIsAccurate && !kIsKeyStationary;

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
template <typename Arguments, typename Shared, typename Work, typename Mask>
struct GradientRows {
  static constexpr int kCount = kColumns / 2;
  static constexpr bool kIsLinear = kIsModified || Spec::ScoreHook::kIsLinear;

  const Arguments& a;
  Shared& shared;
  const Work& task;
  Tokens<kRows>& stationary;
  const int warp;

  Mask mask{a.schedule, task, warp};
  StationaryRows<kHeadSize, Spec::kHeld> stationary_qk{stationary.qk, warp};
  StationaryRows<kValueSize, Spec::kHeldValues> stationary_vo{stationary.vo, warp};
  // A gradient that the launch does not give takes no registers.
  float d_qk[kHeadSize / 2] = {}, d_value[kValueSize / 2] = {};
  StationaryStats stats;  // If the rows are queries.
  RowSums row_sums;
  Parking qk_parking, value_parking;

  template <typename Note>
  DEVICE int query_head(const Note& note) const {
    return kIsKeyStationary ? note.head : task.corner.head;
  }

  DEVICE void hold() { stationary_qk.hold(), stationary_vo.hold(); }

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

  DEVICE void accumulate(const Tokens<kColumns>& streamed, LeftOperand& probs,
                         LeftOperand& d_scores) {
    if (kGivesValues) probs.accumulate(d_value, streamed.vo);
    if (kGivesQk) d_scores.accumulate(d_qk, streamed.qk);
    mma_commit();
  }

  // P comes after dropout. The epilogue applies dropout's factor, and dS's constant scale.
  template <typename Note>
  DEVICE void differentiate(const Tokens<kColumns>& streamed, const Note& note, u32 pipe_index,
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
      const auto row_max = by_query<false>(note.offsets(a), stats.offset);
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
      const auto row_max = by_query<false>(note.offsets(a), stats.offset);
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
};
