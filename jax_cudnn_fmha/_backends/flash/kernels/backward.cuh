// The backward pass on Hopper.
//
// A block owns one tile of keys at a time, and goes through the queries that see them in several
// heads of their group, so dK and dV never leave its registers. A producer thread loads the keys
// and values, and Q, dO and the rows' statistics for each step. Two consumer warpgroups own 64 keys
// each. They hold the scores transposed, so that P and dS feed dV and dK from registers.
//
// dQ needs the dS of both, which they exchange in shared memory. Each computes half of its columns,
// one step late so that neither waits for the other, and adds them to float32 sums in global
// memory.
#pragma once

#include "hooks.cuh"
#include "query_rows.cuh"
#include "schedule.cuh"

constexpr int kKeys = Variant::kKeys;
static_assert(kKeys == kConsumerWarps * kWarpRows);

using Schedule = TileSchedule<kKeys, kQueries>;

struct BackwardArguments {
  // With a group split among several blocks, dK and dV have a head for each split.
  TensorMap query, key, value, d_out, d_key, d_value;
  const RowStats* stats;
  QuerySums* sums;
  // Its heads are the splits. If it has fewer tiles than there are, a block takes two.
  WorkOrder order;
  Band band;
  int splits_per_group, heads_per_split, query_tiles, key_tiles;
  int period;  // The most tiles that a schedule has.
  float scale;
  Variant::ScoreHook hook;
};

struct QuerySlot {
  Tile<kQueries, kHeadSize> query, d_out;
  RowStats stats;
};

// A warpgroup writes a step's dS only after the other has written the one before, and so has read
// the one three steps back. Hence three tiles need no barrier for being free.
struct Exchange {
  static constexpr int kStages = 3;
  Tile<kKeys, kQueries> tiles[kStages];
  Barrier filled[kStages];

  DEVICE void init() {
    for (Barrier& barrier : filled) barrier.init(kConsumerWarps);
  }

  DEVICE void write(u32 turn, int row, const u32 (&d_scores)[kQueries / 4]) {
    tiles[turn % kStages].write(row, d_scores);
    if (lane_index() == 0) filled[turn % kStages].arrive();
  }

  DEVICE const Tile<kKeys, kQueries>& wait(u32 turn) {
    filled[turn % kStages].wait(turn / kStages);
    return tiles[turn % kStages];
  }
};

struct KeySlot {
  Tile<kKeys, kHeadSize> key, value;
};

struct Shared {
  Pipeline<KeySlot, 1> keys;
  Pipeline<QuerySlot, Variant::kStages> queries;
  Exchange d_scores;
  QuerySums d_query;

  DEVICE void init() { keys.init(), queries.init(), d_scores.init(); }
};

// The steps for one tile of keys: for each tile of its schedule, each of the block's heads.
//
// Q, dO and the sums of dQ stay in the L2 cache only for a few steps, so their order keeps the
// blocks that run together on the same queries. In a window, each starts where its neighbours do,
// and wraps around. Under a causal mask, a block first takes a short row of tiles from the last
// query down, and then the matching long one from the diagonal up, so that all blocks take equally
// long too.
class Steps {
 public:
  DEVICE static int rounds(const BackwardArguments& a, Work work) {
    return a.order.tiles < a.key_tiles && 2 * work.rank + 1 != a.key_tiles ? 2 : 1;
  }

  DEVICE Steps(const BackwardArguments& a, Work work, int round)
      : a_(a),
        keys_{work.batch, key_tile(a, work, round) * kKeys, work.head},
        schedule_(a.band, keys_.token),
        direction_(round == 0 ? 1 : -1) {
    const u32 from_end = a.query_tiles - 1 - u32(schedule_.column(0)) / kQueries;
    const int aligned = a.period - from_end % a.period;
    tile_ = round == 1 ? schedule_.count() - 1 : aligned < schedule_.count() ? aligned : 0;
  }

  DEVICE u32 count() const { return schedule_.count() * a_.heads_per_split; }

  DEVICE void advance() {
    if (++member_ < a_.heads_per_split) return;
    member_ = 0;
    tile_ += direction_;
    if (tile_ == schedule_.count()) tile_ = 0;
  }

  // Its head is the split.
  DEVICE Corner keys() const { return keys_; }

  DEVICE Corner queries() const {
    return {keys_.batch, schedule_.column(tile_), keys_.head * a_.heads_per_split + member_};
  }

  DEVICE u32 in_workspace() const {
    const Corner at = queries();
    const u32 head = at.batch * a_.order.heads * a_.heads_per_split + at.head;
    return head * a_.query_tiles + u32(at.token) / kQueries;
  }

 private:
  DEVICE static int key_tile(const BackwardArguments& a, Work work, int round) {
    return a.order.tiles < a.key_tiles && round == 0 ? a.key_tiles - 1 - work.rank : work.rank;
  }

  const BackwardArguments& a_;
  const Corner keys_;
  const Schedule schedule_;
  const int direction_;
  int tile_, member_ = 0;
};

DEVICE void load_keys(const BackwardArguments& a, Shared& shared, u32 round, Corner at) {
  KeySlot& slot = shared.keys.acquire(round);
  Barrier& done = shared.keys.done(round);
  at.head = u32(at.head) / a.splits_per_group;
  done.arrive_expecting(sizeof(slot));
  slot.key.load(a.key, at, done);
  slot.value.load(a.value, at, done);
}

DEVICE void load_queries(const BackwardArguments& a, Shared& shared, u32 turn, const Steps& steps) {
  QuerySlot& slot = shared.queries.acquire(turn);
  Barrier& done = shared.queries.done(turn);
  done.arrive_expecting(sizeof(slot.query) + sizeof(slot.d_out) + sizeof(slot.stats));
  slot.query.load(a.query, steps.queries(), done);
  slot.d_out.load(a.d_out, steps.queries(), done);
  bulk_load(slot.stats, a.stats + steps.in_workspace(), done);
}

DEVICE void produce(const BackwardArguments& a, Shared& shared, Work work) {
#pragma unroll 1
  for (u32 round = 0, turn = 0; round < Steps::rounds(a, work); ++round) {
    Steps steps(a, work, round);
#pragma unroll 1
    for (u32 step = 0; step < steps.count(); ++step, ++turn, steps.advance()) {
      load_queries(a, shared, turn, steps);
      // Only now, since the consumers may still be storing from there.
      if (step == 0) load_keys(a, shared, round, steps.keys());
    }
  }
}

// One warp's share of the block's keys.
struct Rows {
  static constexpr int kCount = kQueries / 2;
  static constexpr bool kIsLinear = Variant::ScoreHook::kIsLinear;
  // Shared memory's bandwidth bounds a step, so the registers that are left hold this many times 16
  // columns of K. One more would spill.
  static constexpr int kHeld = kIsLinear ? 3 : 0;

  const BackwardArguments& a;
  Shared& shared;
  KeySlot& keys;
  const Corner corner;
  const int warp;

  const int warpgroup = warp / 4, row = warp * kWarpRows;
  const TileMask<kQueries, true> mask{a.band, corner.token + row};
  float d_key[kHeadSize / 2] = {}, d_value[kHeadSize / 2] = {};
  u32 held_keys[kHeld > 0 ? 4 * kHeld : 1];

  DEVICE void hold_keys() {
    if constexpr (kHeld > 0) keys.key.read(row, held_keys), pin(held_keys);
  }

  // Starts this warpgroup's rows of one tile, times all rows of the other.
  template <int kFromRegisters>
  DEVICE void start_product(float (&result)[kCount], const Tile<kKeys, kHeadSize>& own,
                            const Tile<kQueries, kHeadSize>& queries) const {
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) {
      if (k < kFromRegisters) {
        mma(result, held_keys + 4 * k, queries.columns(k), k > 0);
      } else {
        mma(result, own.columns(k, warpgroup * kWarpgroupRows), queries.columns(k), k > 0);
      }
    }
    mma_commit();
  }

  // Each entry's statistic, of which a thread needs two in every eight.
  DEVICE static void read_stats(float2 (&pairs)[kCount / 4], const float (&stats)[kQueries]) {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      pairs[i] = *reinterpret_cast<const float2*>(&stats[8 * i + lane_column()]);
    }
  }

  DEVICE static float stat_of(const float2 (&pairs)[kCount / 4], int i) {
    return i % 2 ? pairs[i / 4].y : pairs[i / 4].x;
  }

  // Leaves P times the hook's slope in place of the scores. Unless that is P, also rounds P.
  template <typename Predicate>
  DEVICE void weigh(float (&scores)[kCount], u32 (&weights)[kCount / 2],
                    const float2 (&lse)[kCount / 4], Corner queries, Predicate keeps) const {
    const float unit_log2 = a.hook.unit * kLog2E;
    float wide[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Position at = {queries.batch, queries.head,
                           queries.token + lane_column() + column_step(i),
                           corner.token + row + lane_row(half_of(i))};
      const Score score = a.hook(scores[i], at);
      wide[i] = keeps(i) ? fast_exp2(score.value * unit_log2 - stat_of(lse, i)) : 0;
      scores[i] = wide[i] * score.slope;
    }
    if (!kIsLinear) pack(weights, wide);
  }

  // P, and dS without the scale.
  DEVICE void differentiate(const QuerySlot& slot, Corner queries, u32 (&weights)[kCount / 2],
                            u32 (&d_scores)[kCount / 2]) const {
    float scores[kCount], d_weights[kCount];
    float2 stats[kCount / 4];
    mma_fence();
    start_product<kHeld>(scores, keys.key, slot.query);
    start_product<0>(d_weights, keys.value, slot.d_out);
    read_stats(stats, slot.stats.lse);
    mma_wait<1>();
    pin(scores);

    if (mask.is_full(queries.token)) {
      weigh(scores, weights, stats, queries, [](int) { return true; });
    } else {
      weigh(scores, weights, stats, queries, mask.predicate(queries.token));
    }
    read_stats(stats, slot.stats.delta);
    pin(scores);
    mma_wait<0>();
    pin(d_weights);
    if (kIsLinear) pack(weights, scores);

#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] *= d_weights[i] - stat_of(stats, i);
    pack(d_scores, scores);
  }

  DEVICE void start_d_query(float (&d_query)[kPanelColumns / 2], u32 turn) const {
    const Tile<kKeys, kQueries>& d_scores = shared.d_scores.wait(turn);
    mma_fence();
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      mma(d_query, d_scores.rows(k), keys.key.rows(k, warpgroup), k > 0);
    }
    mma_commit();
  }

  // A bulk addition from shared memory is much faster than atomics from registers.
  template <int kStillRunning>
  DEVICE void finish_d_query(float (&x)[kPanelColumns / 2], u32 in_workspace) const {
    mma_wait<kStillRunning>();
    pin(x);
    WarpSums& staged = shared.d_query.warps[warp];
    wait_until_stores_have_read();
#pragma unroll
    for (int i = 0; i < kPanelColumns / 8; ++i) {
      staged.entries[i][lane_index()] = {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
    }
    fence_async_proxy();
    __syncwarp();
    if (lane_index() != 0) return;
    bulk_add(&a.sums[in_workspace].warps[warp], staged);
    commit_stores();
  }

  // Also computes dQ of the step before, whose place in the workspace is `previous`.
  template <bool kIsFirst>
  DEVICE void step(u32 turn, Corner queries, u32 previous) {
    const QuerySlot& slot = shared.queries.wait(turn);
    u32 weights[kCount / 2], d_scores[kCount / 2];
    float d_query[kPanelColumns / 2];
    differentiate(slot, queries, weights, d_scores);

    pin(weights, d_scores, d_key, d_value);
    kIsFirst ? mma_fence() : start_d_query(d_query, turn - 1);
#pragma unroll
    for (int k = 0; k < kQueries / 16; ++k) mma(d_value, weights + 4 * k, slot.d_out.rows(k), true);
#pragma unroll
    for (int k = 0; k < kQueries / 16; ++k) mma(d_key, d_scores + 4 * k, slot.query.rows(k), true);
    mma_commit();
    shared.d_scores.write(turn, row, d_scores);
    if (!kIsFirst) finish_d_query<1>(d_query, previous);
    mma_wait<0>();
    pin(weights, d_scores, d_key, d_value);
    shared.queries.release(turn);
  }

  // dK and dV leave through the memory of K and V, once no product reads that.
  DEVICE void store() {
    u32 rounded[kHeadSize / 4];
    sync_threads<1, 32 * kConsumerWarps>();
#pragma unroll
    for (float& entry : d_key) entry *= a.scale;
    pack(rounded, d_key);
    keys.key.store(row, rounded, a.d_key, corner);
    pack(rounded, d_value);
    keys.value.store(row, rounded, a.d_value, corner);
    wait_until_stores_have_read();
  }
};

DEVICE void consume(const BackwardArguments& a, Shared& shared, Work work, int warp) {
#pragma unroll 1
  for (u32 round = 0, turn = 0; round < Steps::rounds(a, work); ++round) {
    Steps steps(a, work, round);
    Rows rows{a, shared, shared.keys.wait(round), steps.keys(), warp};
    rows.hold_keys();
    const u32 end = turn + steps.count();
    rows.step<true>(turn, steps.queries(), 0);
#pragma unroll 1
    while (++turn < end) {
      const u32 previous = steps.in_workspace();
      steps.advance();
      rows.step<false>(turn, steps.queries(), previous);
    }
    float d_query[kPanelColumns / 2];
    rows.start_d_query(d_query, turn - 1);
    rows.finish_d_query<0>(d_query, steps.in_workspace());
    rows.store();
    shared.keys.release(round);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_backward(const __grid_constant__ BackwardArguments a) {
  Shared& shared = start_block<Shared>();
  const Work work = a.order[blockIdx.x];
  const int warp = warp_index();
  if (warp < kProducerWarps) {
    shrink_registers<24>();
    if (threadIdx.x == 0) produce(a, shared, work);
  } else {
    grow_registers<240>();
    consume(a, shared, work, warp - kProducerWarps);
  }
}
