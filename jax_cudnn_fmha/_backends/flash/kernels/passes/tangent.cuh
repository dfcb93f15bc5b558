// Forward-mode differentiation, as both families compute it.
//
// With P from the forward pass's logsumexp, and C = P times the logits' tangent, the output's
// tangent is P dV + C V - rowsum(C) O, and the logsumexp's is rowsum(C). Each consumer warpgroup
// keeps 64 queries and their tangents, under the ring `tasks`. K and V stream past with their
// tangents, under the ring `steps`.
//
// A constant in a row of the logits' tangent cancels, but would swamp C when that is rounded. So C
// counts from the row's anchor: the tangent's mean over the first tile whose P is not negligible.
#pragma once
#include "common/operands.cuh"
#include "common/parking.cuh"
#include "common/softmax.cuh"
#include "epilogue/remainder.cuh"
#include "epilogue/store.cuh"
#include "mask/block_mask.cuh"
#include "mask/tile_mask.cuh"
#include "scheduler/schedule.cuh"
#include "score/bias.cuh"
#include "score/dropout.cuh"
#include "score/scores.cuh"

struct TokenMaps {
  TensorMap query, key, value;
};

struct TangentArguments {
  TokenMaps primals, tangents;
  ResultMap d_out;
  TokenView<const Either<kIsFloat32, float, Spec::Element>> out;
  Remainders remainders;
  const float *lse, *offset;  // [B, N, T]
  float* d_lse;
  AllScales scales, tangent_scales;
  Schedule schedule;
  Grid<const BiasElement> d_bias;
  Grid<const float> d_head_scales;
  int group;
  float scale;
  ScoreArguments scores;
  BiasMap bias;
};

template <int kCount, int kSize>
struct Dual {
  TokenTile<kCount, kSize> primal, tangent;

  DEVICE void load(const TensorMap& primals, const TensorMap& tangents, Corner at, Barrier& done) {
    primal.load(primals, at, done), tangent.load(tangents, at, done);
  }
};

struct StepNote {
  Step step;
  MaskNote<> mask;
};

struct Shared {
  Ring<StepNote, Spec::kStages> steps;
  Ring<Task, Spec::kStationaryStages> tasks;
  BiasRing<> bias;
  Survivors<> survivors;
  Dual<kRows, kHeadSize> queries[Spec::kStationaryStages];
  Dual<kColumns, kHeadSize> keys[Spec::kStages];
  Dual<kColumns, kValueSize> values[Spec::kStages];
  Staging staging[kConsumerWarps];
  static constexpr int kUnusedBytes = kHasStaging ? 0 : sizeof(staging);

  DEVICE void init() { steps.init(), tasks.init(), bias.init(), survivors.init(); }
};

DEVICE void load_streamed(const TangentArguments& a, Shared& shared, u32 pipe_index, Corner corner,
                          Step step) {
  shared.survivors.ask(pipe_index, corner, step);
  const Corner at = keys_for(a.schedule, corner, step.column, a.group);
  const u32 stage = shared.steps.acquire(pipe_index);
  StepNote& note = shared.steps.notes[stage];
  Barrier& done = shared.steps.full[stage];
  note.step = step;
  const int mask_bytes = note.mask.load(a.schedule, corner, step, done);
  done.arrive_expecting(sizeof(shared.keys[0]) + sizeof(shared.values[0]) + mask_bytes);
  shared.keys[stage].load(a.primals.key, a.tangents.key, at, done);
  shared.values[stage].load(a.primals.value, a.tangents.value, at, done);
  const Position tile = in_bias(a.schedule, a.scores.bias, position_of(corner, step.column));
  shared.bias.load(pipe_index, a.bias, tile);
}

DEVICE float2 load_pair(const float* from) { return __ldg(reinterpret_cast<const float2*>(from)); }

DEVICE float2 load_pair(const Spec::Element* from) {
  return unpack(__ldg(reinterpret_cast<const u32*>(from)), Spec::Element{});
}

// One warp's 16 queries of a task, with their output's tangent.
struct Rows {
  static constexpr int kCount = kColumns / 2;
  // An anchor may still move while its tile's sum of P is below this, since the error of moving is
  // then lost in rounding.
  static constexpr float kNegligible = 0x1p-30f;

  const TangentArguments& a;
  Shared& shared;
  const Task& task;
  const Dual<kRows, kHeadSize>& stationary;
  const int warp;

  TileMask<false> mask{a.schedule, task, warp};
  StationaryRows<kHeadSize, Spec::kHeld> queries{stationary.primal, warp};
  StationaryRows<kHeadSize, 0> d_queries{stationary.tangent, warp};
  float d_out[kValueSize / 2] = {};
  ProbSums row_sums;  // Of C.
  // The sum of C as it was rounded, before dropout, cancels a dominant key's C V exactly.
  float rounded_sums[2] = {};
  // In base 2. It is +inf in a row without keys, which makes P zero.
  float lse[2] = {infinity(), infinity()}, offset[2] = {};
  float anchors[2] = {}, anchored_mass[2] = {};
  // With kLifts, the factor on each row's P and C. It falls as the row's C grows.
  float lifts[2] = {0x1p14f, 0x1p14f};
  float2 decay = {1, 1};
  Parking parking;

  DEVICE u64 in_stats(int half) const {
    const u64 head = task.corner.batch * a.schedule.heads + task.corner.head;
    return head * a.schedule.band.rows + mask.row(half);
  }

  DEVICE void read_stats() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (mask.row(half) >= a.schedule.band.rows) continue;
      const float given = __ldg(a.lse + in_stats(half));
      lse[half] = given == -infinity() ? infinity() : given * kLog2E;
      offset[half] = __ldg(a.offset + in_stats(half));
    }
  }

  template <typename Change>
  DEVICE void move_anchors(const float (&probs)[kCount], Change change) {
    if (!__any_sync(kWholeWarp, fminf(anchored_mass[0], anchored_mass[1]) < kNegligible)) return;
    float totals[2] = {}, weighted[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      totals[half_of(i)] += probs[i];
      weighted[half_of(i)] += probs[i] != 0 ? probs[i] * change(i, 0) : 0;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = quad_sum(totals[half]),
                  mean = fast_quotient(quad_sum(weighted[half]), total);
      if (anchored_mass[half] < kNegligible && total > anchored_mass[half]) {
        anchors[half] = mean, anchored_mass[half] = total;
      }
    }
  }

  // Scales P and C so that the larger fills float16's range, and rescales the sums so far to match.
  DEVICE void lift(float (&probs)[kCount], float (&changes)[kCount]) {
    float amaxes[2] = {1, 1}, ratios[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      amaxes[half_of(i)] = fmaxf(amaxes[half_of(i)], fabsf(changes[i]));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Scale scale(quad_max(amaxes[half]));
      ratios[half] = fminf(scale.inverse * fast_reciprocal(lifts[half]), 1);
      lifts[half] *= ratios[half], rounded_sums[half] *= ratios[half];
    }
    if (__any_sync(kWholeWarp, ratios[0] != 1 || ratios[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kValueSize / 2; ++i) d_out[i] *= ratios[half_of(i)];
    }
    decay = {ratios[0], ratios[1]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) probs[i] *= lifts[half_of(i)], changes[i] *= lifts[half_of(i)];
  }

  // Computes P, and C as `changes`. Both come after dropout but lack its factor.
  DEVICE void compute_probs(const Dual<kColumns, kHeadSize>& keys, const StepNote& note,
                            u32 pipe_index, LeftOperand& probs, LeftOperand& changes) {
    const Step step = note.step;
    const auto scales = [&](const TokenScales& of_queries, const TokenScales& of_keys) {
      return Scales(of_queries, of_keys, a.schedule, task.corner, warp, step);
    };
    const Scales of_scores = scales(a.scales.query, a.scales.key);
    const Scales by_query = scales(a.tangent_scales.query, a.scales.key);
    const Scales by_key = scales(a.scales.query, a.tangent_scales.key);
    const Scores tile(a.scores, a.schedule, task.corner, warp, step);
    const Kept survivors =
        shared.survivors.take(pipe_index, a.scores.dropout, task.corner, warp, step);

    // In float32, dQ K and Q dK have different scales, so they cannot share an accumulator.
    float scores[kCount], d_scores[kCount], second_term[kCount], slopes[kCount], qk[kCount];
    mma_fence();
    queries.start_gemm(scores, keys.primal);
    d_queries.start_gemm(d_scores, keys.primal);
    queries.start_gemm(kIsFloat32 ? second_term : d_scores, keys.tangent, !kIsFloat32);
    const bool is_full = mask.is_full(step);
    const Kept kept = is_full ? Kept{} : mask.kept(step, note.mask);
    const u32 bias_stage = shared.bias.wait(pipe_index);
    mma_wait<2>();
    pin(scores);
    of_scores.apply(scores);
    tile.modify(scores, bias_stage, [&](int i, const Modified& x) {
      qk[i] = scores[i];
      scores[i] = above(x.value, a.scores.unit(), offset[half_of(i)]);
      slopes[i] = Spec::kAddsOnly ? a.scale : a.scale * x.slope;
    });
    shared.bias.release(pipe_index);
    if (!is_full) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = kept(i) ? scores[i] : -infinity();
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = fast_exp2(scores[i] * kLog2E - lse[half_of(i)]);
    pin(scores);

    mma_wait<0>();
    pin(d_scores);
    if (kIsFloat32) pin(second_term), by_query.apply(d_scores), by_key.apply(second_term);
    const Position matrix = in_bias(a.schedule, a.d_bias, tile.position(0));
    const float d_scale = Spec::kHasScaleTangent
                              ? __ldg(a.d_head_scales.at(task.corner.batch, task.corner.head, 0, 0))
                              : 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float change = tile.scaled(kIsFloat32 ? d_scores[i] + second_term[i] : d_scores[i]);
      if (Spec::kHasScaleTangent) change += d_scale * qk[i];
      d_scores[i] = change;
    }
    const auto change = [&](int i, float anchor) {
      const float x = fmaf(d_scores[i], slopes[i], -anchor);
      return Spec::kHasBiasTangent ? x + load_bias(a.d_bias, matrix, tile.position(i)) : x;
    };
    move_anchors(scores, change);
    row_sums.add([&](float (&sums)[2]) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        // Where P is 0, a tangent may be NaN.
        d_scores[i] = scores[i] != 0 ? scores[i] * change(i, anchors[half_of(i)]) : 0;
        sums[half_of(i)] += d_scores[i];
      }
    });
    if (kLifts) lift(scores, d_scores);
    probs.round(scores, scales(a.scales.query, a.tangent_scales.value));
    changes.round(d_scores, scales(a.scales.query, a.scales.value));
    if (!kIsFloat32 && kDrops) add_rows(rounded_sums, changes.pairs);
    drop(probs, survivors), drop(changes, survivors);
  }

  DEVICE void step(u32 pipe_index, ParkedSums<kValueSize / 2>& parked) {
    const u32 stage = shared.steps.wait(pipe_index);
    const StepNote& note = shared.steps.notes[stage];
    auto& values = shared.values[stage];
    clear_padding(mask, note.step, values.primal, values.tangent);
    mask.look_ahead(note.step, note.mask, task.corner.head);
    LeftOperand probs, changes;
    compute_probs(shared.keys[stage], note, pipe_index, probs, changes);

    const auto pin_operands = [&] { pin(d_out), probs.pin_registers(), changes.pin_registers(); };
    pin_operands();
    mma_fence();
    probs.accumulate(d_out, values.tangent);
    changes.accumulate(d_out, values.primal);
    mma_commit();
    if (!kIsFloat32 && !kDrops) add_rows_by_mma(rounded_sums, changes.pairs);
    mma_wait<0>();
    pin_operands();
    shared.steps.release(pipe_index);
    parking.step(d_out, parked, decay);
  }

  DEVICE void store(ParkedSums<kValueSize / 2>& parked) {
    parking.finish(d_out, parked);
    const auto unit = [&](int half) { return kLifts ? fast_reciprocal(lifts[half]) : 1; };
    const RowFactors factors = {{unit(0), unit(1)}, {lse[0] != infinity(), lse[1] != infinity()}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(row_sums.totals[half]);
      rounded_sums[half] = kIsFloat32 ? sum : quad_sum(rounded_sums[half]);
      if (lane_column() != 0 || mask.row(half) >= a.schedule.band.rows) continue;
      a.d_lse[in_stats(half)] = factors.is_live[half] ? sum + anchors[half] : 0;
    }
#pragma unroll
    for (int i = 0; i < kValueSize / 2; i += 2) {
      // Columns past the end are not stored. Unlike a branch, a clamp lets the loads overlap.
      const int half = half_of(i), column = min(lane_column() + column_step(i), a.out.size - 2);
      const Corner at = {task.corner.batch, min(mask.row(half), a.out.tokens - 1),
                         task.corner.head};
      float2 out = load_pair(a.out.row(at) + column);
      if (kKeepsRemainder) {
        const float2 rest = a.remainders.pair(at, column, column_step(i) / kRemainderRun);
        out.x += rest.x, out.y += rest.y;
      }
      d_out[i] = d_out[i] * a.scores.survivors_factor() - rounded_sums[half_of(i)] * out.x;
      d_out[i + 1] = d_out[i + 1] * a.scores.survivors_factor() - rounded_sums[half_of(i)] * out.y;
    }
    send(d_out, factors, a.d_out, task, warp, shared.staging, stationary.primal);
  }
};
