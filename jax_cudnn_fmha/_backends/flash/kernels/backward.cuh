// The backward pass on Hopper.
//
// A block owns rows of one side, and the other side passes by, so the rows' gradients never leave
// its registers. Each consumer warpgroup owns 64 rows. It recomputes their P and dS, which feed the
// gradients from registers. A block that owns keys goes through several query heads of their group.
//
// One launch can give all three gradients: it owns keys, and adds each tile's dQ to sums in global
// memory, one step late so that neither warpgroup waits for the other. Or a second launch owns the
// queries. That costs two more products, but needs no sums and fewer registers.
#pragma once

#include "query_rows.cuh"
#include "row_sums.cuh"
#include "term_sums.cuh"
#include "turns.cuh"

// Which gradients of the block's own rows it computes.
constexpr bool kGivesQk = Variant::kGivesQk, kGivesValues = Variant::kGivesValues;
// Whether the logit's derivative by the scaled product is 1. If it takes more than the hook's to
// find it, or there are sums to add to, one loop does all for an entry once both products are in.
constexpr bool kAddsOnly = Variant::kAddsOnly, kInOneLoop = Variant::kInOneLoop;
constexpr bool kSumsOwnRows = kIsAccurate && !kOwnsKeys;
static_assert(!kOwnsKeys || kQueries == kColumns);

// Of either side: the queries or keys, and the values or the output's cotangent.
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
  Maps<TensorMap> own, passing;
  Maps<ResultMap> gradients;
  TileStats* stats;
  QuerySums* sums;
  float* row_sums;  // [B, N, query_tiles * kQueries, kRowSums]
  AllScales scales;
  Schedule schedule;
  // So many of the schedule's heads share a key head. With a group of query heads split among
  // several blocks, dK and dV have a head for each split.
  int sharing;
  int query_tiles;
  float scale;
  Term term_sums[kSums > 0 ? kSums : 1];
  ScoreArguments scores;
  Variant::BiasMap bias;
};

struct Passing {
  RowStats<kOwnsKeys ? kQueries : 1> stats;  // If queries pass by.
  Step step;
  int head;
  u32 in_workspace;
  MaskNote<> mask;
};

struct Shared {
  Ring<Passing, Variant::kStages> steps;
  Ring<Task, Variant::kOwnStages> tasks;
  Exchange exchange;
  Handover handovers[2];
  BiasRing<> bias;
  Survivors<> survivors;
  Tokens<kRows> own[Variant::kOwnStages];
  Tokens<kColumns> passing[Variant::kStages];
  Staging staging[kConsumerWarps];
  Exchange::Tiles d_scores;
  Ones ones;
  static constexpr int kUnusedBytes = (kHasStaging ? 0 : sizeof(staging)) +
                                      (kSumsQueries ? 0 : sizeof(d_scores)) +
                                      (kSumsQueries && kIsAccurate ? 0 : sizeof(ones));

  DEVICE void init() {
    steps.init(), tasks.init(kConsumerWarps + kAdderWarps), exchange.init(), bias.init(),
        survivors.init();
    for (int i = 0; i < kAdderWarps; ++i) handovers[i].init();
    if (kSumsQueries && kIsAccurate) ones.init();
  }
};

DEVICE u32 in_workspace(const BackwardArguments& a, Corner queries) {
  const u32 head = queries.batch * a.schedule.heads * a.schedule.members + queries.head;
  return head * a.query_tiles + u32(queries.token) / kQueries;
}

DEVICE void load_passing(const BackwardArguments& a, Shared& shared, u32 turn, Step step,
                         const Task& task, int head) {
  const int batch = task.corner.batch;
  shared.survivors.ask(turn, {batch, task.corner.token, kOwnsKeys ? head : task.corner.head}, step);
  const Corner at = {kOwnsKeys ? batch : key_copy(a.schedule, batch), step.column, head};
  const u32 stage = shared.steps.acquire(turn), place = kOwnsKeys ? in_workspace(a, at) : 0;
  Passing& note = shared.steps.notes[stage];
  Barrier& done = shared.steps.filled[stage];
  note.step = step, note.head = at.head, note.in_workspace = place;
  const int mask_bytes = note.mask.load(a.schedule.masks, task.corner, step,
                                        kOwnsKeys ? head : task.corner.head, done);
  done.arrive_expecting(sizeof(Tokens<kColumns>) + kOwnsKeys * sizeof(note.stats) + mask_bytes);
  shared.passing[stage].qk.load(a.passing.qk, at, done);
  shared.passing[stage].vo.load(a.passing.vo, at, done);
  if (kOwnsKeys) bulk_load(note.stats, a.stats + place, done);
  if (kBiasStages == 0) return;
  const Position tile = kOwnsKeys
                            ? Position{batch, head, step.column, task.corner.token}
                            : Position{batch, task.corner.head, task.corner.token, step.column};
  shared.bias.load(turn, a.bias, in_bias(a.schedule, a.scores.bias, tile));
}

DEVICE void load_own(const BackwardArguments& a, Shared& shared, u32 round, const Task& task,
                     Corner at) {
  const u32 stage = shared.tasks.acquire(round);
  Tokens<kRows>& own = shared.own[stage];
  Barrier& done = shared.tasks.filled[stage];
  shared.tasks.notes[stage] = task;
  done.arrive_expecting(kGivesQk ? sizeof(own) : sizeof(own.qk));
  own.qk.load(a.own.qk, at, done);
  if (kGivesQk) own.vo.load(a.own.vo, at, done);
}

DEVICE void produce(const BackwardArguments& a, Shared& shared) {
  u32 round = 0, turn = 0;
  for_each_task(a.schedule, [&](Task task, Walk& walk) {
    if (task.steps == 0) return announce(shared.tasks, round++, task);
    const int key_head = u32(task.corner.head) / a.sharing;
    const Corner own = {kOwnsKeys ? key_copy(a.schedule, task.corner.batch) : task.corner.batch,
                        task.corner.token, kOwnsKeys ? key_head : task.corner.head};
    const int first_head = kOwnsKeys ? task.corner.head * a.schedule.members : key_head;
    shared.own[0].qk.prefetch(a.own.qk, own);
    if (kGivesQk) shared.own[0].vo.prefetch(a.own.vo, own);
    if (!kWalksHeads) task.steps *= a.schedule.members;
    Step step = walk.next();
    int member = walk.member();
    load_passing(a, shared, turn++, step, task, first_head + member);
    // Only now, since the consumers may still be using this slot.
    load_own(a, shared, round++, task, own);
#pragma unroll 1
    for (const u32 end = turn + task.steps - 1; turn != end; ++turn) {
      if (!kOwnsKeys || kWalksHeads || ++member == a.schedule.members) {
        step = walk.next(), member = walk.member();
      }
      load_passing(a, shared, turn, step, task, first_head + member);
    }
  });
  announce(shared.tasks, round, {{}, -1});
  shared.survivors.end(turn);
}

DEVICE void add_in_turns(const BackwardArguments& a, Shared& shared, int warpgroup) {
  for (u32 round = 0, turn = 0;; ++round) {
    const Task task = read_task(shared.tasks.notes[shared.tasks.wait(round)]);
    shared.tasks.release(round);
    if (task.steps < 0) return;
    const auto [batch, key, head] = task.corner;
    // Each tile of keys starts from the last query.
    const u32 first_head = in_workspace(a, {batch, 0, head * a.schedule.members});
#pragma unroll 1
    for (u32 i = 0; i < task.steps; ++i) {
      const u32 place =
          first_head + (i % a.schedule.members + 1) * a.query_tiles - 1 - i / a.schedule.members;
      shared.handovers[warpgroup].add(turn++, a.sums[place].warps + 4 * warpgroup,
                                      shared.staging + 4 * warpgroup,
                                      a.stats[place].turns + warpgroup, u32(key) / kRows);
    }
  }
}

template <bool kFirst, typename First, typename Second>
DEVICE auto either(First first, Second second) {
  if constexpr (kFirst) {
    return first();
  } else {
    return second();
  }
}

// One warp's share of a task.
struct Rows {
  static constexpr int kCount = kColumns / 2;
  static constexpr bool kIsLinear = kIsModified || Variant::ScoreHook::kIsLinear;

  const BackwardArguments& a;
  Shared& shared;
  const Task& task;
  Tokens<kRows>& own;
  const int warp;

  TileMask<(kSumsQueries || kSums > 0)> mask{a.schedule, task, warp};
  OwnRows<kHeadSize, Variant::kHeld> own_qk{own.qk, warp};
  OwnRows<kValueSize, Variant::kHeldValues> own_vo{own.vo, warp};
  // One that the launch does not give takes no registers.
  float d_qk[kHeadSize / 2] = {}, d_value[kValueSize / 2] = {};
  OwnStats stats;  // If the rows are queries.
  RowSums row_sums;

  DEVICE int query_head(const Passing& note) const {
    return kOwnsKeys ? note.head : task.corner.head;
  }

  DEVICE void begin() {
    if (!kOwnsKeys) {
      stats.read(a.stats + in_workspace(a, {task.corner.batch, 0, task.corner.head}),
                 corner_of(task, warp).token, a.schedule.band.rows);
    }
    if (kSumsQueries && (kHasBands || kHasIds)) {
      const int row = warp * kWarpRows + lane_index() % kWarpRows;
      clear_rows(row, lane_index() < kWarpRows && mask.is_padding(task.corner.token + row), own.qk,
                 own.vo);
    }
    own_qk.hold(), own_vo.hold();
  }

  DEVICE void clear_padding(Tokens<kColumns>& passing, const Passing& note) const {
    const int row = threadIdx.x % 128;
    if (kOwnsKeys && Variant::kHasDeadRows && note.stats.has_dead_rows) {
      clear_rows(row, row < kColumns && note.stats.lse[row] == infinity(), passing.qk, passing.vo);
    } else if (!kOwnsKeys && mask.has_padding(note.step)) {
      clear_rows(row, mask.is_padding(note.step, row), passing.qk, passing.vo);
    }
  }

  // Leaves P times the hook's slope in place of the scores. Unless that is P, also rounds P.
  template <typename Round, typename Keeps, typename Exponent>
  DEVICE void weigh(float (&scores)[kCount], Round round_weights, Keeps keeps,
                    Exponent exponent) const {
    float wide[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Score score = kIsModified ? Score{scores[i], 1} : a.scores.hook(scores[i]);
      const float power = exponent(score.value, i);
      wide[i] = fast_exp2(keeps(i) ? power : -infinity());
      scores[i] = wide[i] * score.slope;
    }
    if (!kIsLinear) round_weights(wide);
  }

  // P after dropout but without its factor, and dS without the scale.
  DEVICE void differentiate(const Tokens<kColumns>& passing, const Passing& note, u32 turn,
                            Left& weights, Left& d_scores) {
    using Column = ByColumn<Variant::kReadsAhead>;
    // First, since these loads would queue behind the products' reads of shared memory.
    const Step step = note.step;
    const bool has_coarse_rows =
        kOwnsKeys ? note.stats.has_coarse_rows
                  : __any_sync(kWholeWarp, stats.offset(0) != 0 || stats.offset(2) != 0);
    const auto shift =
        either<kOwnsKeys>([&] { return Column(note.stats.lse); }, [&] { return stats.lse; });
    const Corner own = {task.corner.batch, task.corner.token, query_head(note)};
    const Scores tile(a.scores, a.schedule, own, warp, step);
    const Kept survivors = shared.survivors.take(turn, a.scores.dropout, own, warp, step);
    const Scales of_qk(a.scales.query, a.scales.key, a.schedule, own, warp, step);
    const Scales of_vo(a.scales.d_out, a.scales.value, a.schedule, own, warp, step);
    const auto round_weights = [&](const float (&x)[kCount]) {
      float kept[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) kept[i] = x[i];
      drop(kept, survivors);
      if (kGivesValues) weights.round(kept, of_vo);
    };

    float scores[kCount], d_weights[kCount];
    mma_fence();
    own_qk.start_product(scores, passing.qk);
    if (kGivesQk) own_vo.start_product(d_weights, passing.vo);
    const bool is_full = mask.is_full(step);
    const Kept kept = is_full ? Kept{} : mask.kept(step, note.mask);
    const auto peaks = [&] {
      return either<kOwnsKeys>([&] { return ByColumn<false>(a.stats[note.in_workspace].offset); },
                               [&] { return stats.offset; });
    };
    const u32 bias_stage = shared.bias.wait(turn);
    mma_wait<kGivesQk && !kInOneLoop>();
    pin(scores);
    of_qk.apply(scores);

    if constexpr (kInOneLoop) {
      pin(d_weights);
      of_vo.apply(d_weights);
      const auto peak = peaks();
      const auto mean = either<kOwnsKeys>([&] { return ByColumn<false>(note.stats.delta); },
                                          [&] { return stats.delta; });
      TermSums sums(a.term_sums, tile.position(0));
      tile.modify(scores, bias_stage, [&](int i, const Modified& x) {
        const float logit = kIsModified ? x.value : __fmul_rn(x.value, a.scores.unit());
        const float power = (logit - (has_coarse_rows ? peak(i) : 0)) * kLog2E - shift(i);
        const float weight = fast_exp2(kept(i) ? power : -infinity());
        const float d_score =
            weight * centred(d_weights[i], mean(i), a.scores.dropout, survivors(i));
        // Where there is no weight, a derivative may be anything.
        sums.add(i, x, d_score, weight != 0);
        scores[i] = weight, d_weights[i] = kAddsOnly     ? d_score
                                           : weight != 0 ? d_score * x.slope
                                                         : 0;
        if (kSumsOwnRows)
          row_sums.add(i, d_score, d_weights[i], weight != 0 ? weight * x.slope : 0);
      });
      shared.bias.release(turn);
      round_weights(scores), d_scores.round(d_weights, of_qk);
      return sums.finish();
    }

    if (kIsModified) tile.modify(scores, bias_stage), shared.bias.release(turn);
    const float unit = a.scores.unit(), unit_log2 = unit * kLog2E;
    const auto fine = [&](float score, int i) { return score * unit_log2 - shift(i); };
    if (has_coarse_rows) {
      const auto peak = peaks();
      weigh(scores, round_weights, kept,
            [&](float score, int i) { return above(score, unit, peak(i)) * kLog2E - shift(i); });
    } else if (is_full) {
      weigh(scores, round_weights, [](int) { return true; }, fine);
    } else {
      weigh(scores, round_weights, kept, fine);
    }
    const auto mean =
        either<kOwnsKeys>([&] { return Column(note.stats.delta); }, [&] { return stats.delta; });
    if (kGivesQk) {
      pin(scores);
      mma_wait<0>();
      pin(d_weights);
      of_vo.apply(d_weights);
    }
    if (kIsLinear) round_weights(scores);
    if (kGivesQk) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        scores[i] *= centred(d_weights[i], mean(i), a.scores.dropout, survivors(i));
      }
      d_scores.round(scores, of_qk);
    }
  }

  DEVICE void start_d_query(QueryShare& share, u32 turn) const {
    shared.exchange.start_product(share, shared.d_scores, turn, own.qk, shared.ones,
                                  Share(warp / 4));
  }

  DEVICE void add_d_query(QueryShare& share, u32 turn, u32 in_workspace) const {
    pin(share.d_query);
    if (kTakesTurns)
      return shared.handovers[warp / 4].give(turn, share.d_query, shared.staging[warp]);
    a.sums[in_workspace].warps[warp].add(share.d_query, shared.staging[warp]);
    if (!kIsAccurate) return;
    pin(share.row_sums);
    const int half = lane_index() % 4,
              row = Share(warp / 4).row + warp % 4 * kWarpRows + lane_row(half);
    if (half >= 2) return;
    add_atomically(a.row_sums + u64{in_workspace} * kQueries + row,
                   half ? share.row_sums[2] : share.row_sums[0]);
  }

  DEVICE void store_row_sums() const {
    const auto [batch, first, head] = corner_of(task, warp);
    const u64 row = u64{in_workspace(a, {batch, 0, head})} * kQueries + first;
    row_sums.store(a.row_sums + row * kRowSums, a.schedule.band.rows - first);
  }

  // With kLags, also adds dQ of the step before at `place`. Leaves this step's place there.
  template <bool kLags>
  DEVICE void step(u32 turn, u32& place) {
    const u32 stage = shared.steps.wait(turn);
    Tokens<kColumns>& passing = shared.passing[stage];
    const Passing& note = shared.steps.notes[stage];
    if (!kSumsQueries && __all_sync(kWholeWarp, mask.is_empty(note.step))) {
      shared.bias.wait(turn), shared.bias.release(turn);
      shared.survivors.take(turn, a.scores.dropout, task.corner, warp, note.step);
      return shared.steps.release(turn);
    }
    clear_padding(passing, note);
    mask.look_ahead(note.step, note.mask, query_head(note));
    Left weights, d_scores;
    QueryShare d_query;
    differentiate(passing, note, turn, weights, d_scores);
    if (kSumsOwnRows) d_scores.add_rows(row_sums.rounded);

    const auto pin_operands = [&] {
      if (kGivesValues) weights.pin_registers(), pin(d_value);
      if (kGivesQk) d_scores.pin_registers(), pin(d_qk);
    };
    pin_operands();
    kLags ? start_d_query(d_query, turn - 1) : mma_fence();
    if (kGivesValues) weights.start_adding(d_value, passing.vo);
    if (kGivesQk) d_scores.start_adding(d_qk, passing.qk);
    mma_commit();
    if (kSumsQueries) shared.exchange.write(shared.d_scores, turn, warp, d_scores.pairs);
    if (kLags) mma_wait<1>(), add_d_query(d_query, turn - 1, place);
    place = note.in_workspace;
    mma_wait<0>();
    pin_operands();
    shared.steps.release(turn);
  }

  template <int kCount, typename Own>
  DEVICE void store(const float (&gradient)[kCount], float factor, const Own& tile,
                    const ResultMap& map) const {
    const auto is_live = [&](int half) {
      return kOwnsKeys ? !mask.is_padding(mask.row(half))
                       : !Variant::kHasDeadRows || stats.lse.values[half] != infinity();
    };
    const RowFactors factors = {{factor, factor}, {is_live(0), is_live(1)}};
    send(gradient, factors, map, task, warp, shared.staging, tile);
  }
};

DEVICE void consume(const BackwardArguments& a, Shared& shared, int warp) {
  for (u32 round = 0, turn = 0;; ++round) {
    const u32 stage = shared.tasks.wait(round);
    const Task task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Rows rows{a, shared, task, shared.own[stage], warp};
    if (task.steps > 0) {
      const u32 end = turn + task.steps;
      u32 place;
      rows.begin();
      if (kSumsQueries) rows.step<false>(turn++, place);
#pragma unroll 1
      for (; turn != end; ++turn) rows.step<kSumsQueries>(turn, place);
      rows.own_qk.let_go(a.schedule.members == 0), rows.own_vo.let_go(a.schedule.members == 0);
      if (kSumsQueries) {
        QueryShare d_query;
        rows.start_d_query(d_query, turn - 1);
        mma_wait<0>();
        shared.tasks.release(round);
        rows.add_d_query(d_query, turn - 1, place);
        if (kTakesTurns) shared.handovers[warp / 4].wait_until_free(turn);
      }
    }
    if (kFreesRowsEarly && !(kSumsQueries && task.steps > 0)) shared.tasks.release(round);
    if (kGivesQk) rows.store(rows.d_qk, a.scale, rows.own.qk, a.gradients.qk);
    if (kGivesValues) {
      rows.store(rows.d_value, a.scores.survivors_factor(), rows.own.vo, a.gradients.vo);
    }
    if (kSumsOwnRows) rows.store_row_sums();
    if (!kFreesRowsEarly) wait_until_stores_have_read(), shared.tasks.release(round);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_backward(const __grid_constant__ BackwardArguments a) {
  run_block<Shared>(a);
}
