// From a tile's QK to its logits: the hook, the score_mod and the bias.
#pragma once
#include "mask/block_mask.cuh"
#include "scheduler/schedule.cuh"
#include "score/bias.cuh"
#include "score/dropout.cuh"
#include "score/hooks.cuh"

// Unmodified scores are the hook's values, whose unit the softmax applies.
constexpr bool kIsModified = Spec::kHasScoreMod || kHasBias;

// Whether the scale is run-time data. It may then have any sign, so it multiplies QK before the row
// max is found.
constexpr bool kHasHeadScales = Spec::kHasHeadScales;

struct ScoreArguments {
  Term terms[kScoreTerms];
  Grid<const BiasElement> bias;
  Grid<const float> head_scales;  // [B, N, 1, 1]
  Dropout dropout;
  Spec::ScoreHook hook;

  DEVICE float unit() const { return kIsModified ? 1 : hook.unit; }
  DEVICE float survivors_factor() const { return kDrops ? dropout.factor : 1; }

  DEVICE float head_scale(int batch_index, int head) const {
    return kHasHeadScales ? __ldg(head_scales.at(batch_index, head, 0, 0)) : 1;
  }

  // Each rounding is spelled out, so that all kernels get the same logit.
  DEVICE Modified modified(float qk, const float& bias, Position at, Indices indices) const {
    const Score score = hook(qk);
    if constexpr (Spec::kHasScoreMod) {
      Modified x = score_mod(terms, score.value, hook.unit, at, indices);
      if (kHasBias) x.value = __fadd_rn(x.value, bias);
      x.slope *= score.slope;
      return x;
    } else {
      return {kHasBias ? fmaf(score.value, hook.unit, bias) : score.value, score.slope};
    }
  }
};

// Turns QK into logits, for a warp's 16 rows of one tile.
class Scores {
 public:
  // `corner` has the stationary tile's first row and the query head.
  DEVICE Scores(const ScoreArguments& a, const Schedule& s, Corner corner, int warp, Step step)
      : a_(a),
        s_(s),
        rows_{corner.batch, corner.token + warp * kWarpRows, corner.head},
        warp_(warp),
        step_(step),
        head_scale_(a.head_scale(corner.batch, corner.head)) {}

  // Multiplies by the head's run-time scale. A Modified's slope does not include that factor.
  DEVICE float scaled(float x) const { return kHasHeadScales ? __fmul_rn(x, head_scale_) : x; }

  DEVICE Position position(int i) const {
    const int row = rows_.token + lane_row(half_of(i));
    const int column = step_.column + lane_column() + column_step(i);
    return position_of({rows_.batch, row, rows_.head}, column);
  }

  // Calls `take(i, modified)` for each entry. For a masked entry, `modified` may hold anything.
  template <typename Take>
  DEVICE void modify(const float (&qk)[kColumns / 2], u32 bias_stage, Take take) const {
    const Position matrix = in_bias(s_, a_.bias, position(0));
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      float bias[8];
      if constexpr (kBiasStages > 0)
        read_bias(bias, bias_slot(bias_stage), warp_, k, BiasElement{});
#pragma unroll
      for (int i = 8 * k; i < 8 * k + 8; ++i) {
        if (kHasBias && kBiasStages == 0) bias[i % 8] = load_bias(a_.bias, matrix, position(i));
        take(i, a_.modified(scaled(qk[i]), bias[i % 8], position(i), indices(i)));
      }
    }
  }

  // Replaces QK by the logits over ScoreArguments::unit().
  DEVICE void modify(float (&scores)[kColumns / 2], u32 bias_stage) const {
    modify(scores, bias_stage, [&](int i, const Modified& x) { scores[i] = x.value; });
  }

 private:
  // In this form the compiler sees that half of a thread's distances are those of the other half.
  DEVICE Indices indices(int i) const {
    const Position first = position(0);
    const i64 down = 8 * half_of(i), right = column_step(i);
    const i64 distance = opaque(first.key - first.query);
    const i64 queries = kIsKeyStationary ? right : down, keys = kIsKeyStationary ? down : right;
    return {first.query + queries, first.key + keys, distance + (keys - queries)};
  }

  const ScoreArguments& a_;
  const Schedule& s_;
  const Corner rows_;
  const int warp_;
  const Step step_;
  const float head_scale_;
};
