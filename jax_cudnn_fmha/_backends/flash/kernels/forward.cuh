// The forward pass on Hopper.
//
// One persistent block on each SM takes tiles of queries from a counter. A producer thread loads
// the queries, then the keys and values of each tile in their schedule. Two consumer warpgroups own
// 64 queries each, and hold those, their scores and their output in registers. While a warpgroup
// works out one tile's softmax, the tensor cores multiply the weights of the tile before by its
// values.
#pragma once

#include "hooks.cuh"
#include "pipeline.cuh"
#include "schedule.cuh"
#include "softmax.cuh"

constexpr int kQueries = Variant::kQueries, kKeys = Variant::kKeys, kHeadSize = Variant::kHeadSize;
static_assert(kQueries == kConsumerWarps * kWarpRows);

using Schedule = TileSchedule<kQueries, kKeys>;
using KeyTile = Tile<kKeys, kHeadSize>;

struct ForwardArguments {
  TensorMap query, key, value, out;
  float* lse;  // [B, N, T]
  // How much work was handed out beyond each block's first. Unused if that is all.
  u32* taken;
  WorkOrder order;
  Band band;
  int group;
  Variant::ScoreHook hook;
};

struct QuerySlot {
  Tile<kQueries, kHeadSize> tile;
  Corner corner;  // A negative token ends the block.
};

struct Shared {
  Pipeline<QuerySlot, 1> queries;
  Pipeline<KeyTile, Variant::kStages> keys, values;
  Tile<kQueries, kHeadSize> out;

  DEVICE void init() { queries.init(), keys.init(), values.init(); }
};

DEVICE void load(Pipeline<KeyTile, Variant::kStages>& to, u32 turn, const TensorMap& map,
                 Corner at) {
  KeyTile& tile = to.acquire(turn);
  to.done(turn).arrive_expecting(sizeof(tile));
  tile.load(map, at, to.done(turn));
}

DEVICE void produce(const ForwardArguments& a, Shared& shared) {
  const u32 total = a.order.count();
  u32 round = 0, turn = 0;
  for (u32 index = blockIdx.x; index < total; ++round) {
    const Work work = a.order[index];
    const Corner corner = {work.batch, (a.order.tiles - 1 - work.rank) * kQueries, work.head};
    QuerySlot& queries = shared.queries.acquire(round);
    queries.corner = corner;
    shared.queries.done(round).arrive_expecting(sizeof(queries.tile));
    queries.tile.load(a.query, corner, shared.queries.done(round));

    const Schedule schedule(a.band, corner.token);
    const int key_head = u32(work.head) / a.group;
#pragma unroll 1
    for (int step = 0; step < schedule.count(); ++step, ++turn) {
      const Corner keys = {work.batch, schedule.column(step), key_head};
      load(shared.keys, turn, a.key, keys);
      load(shared.values, turn, a.value, keys);
    }
    index = total > gridDim.x ? gridDim.x + atomicAdd(a.taken, 1) : total;
  }
  shared.queries.acquire(round).corner.token = -1;
  shared.queries.done(round).arrive();
}

// One warp's share of a tile of queries.
struct Rows {
  const ForwardArguments& a;
  Shared& shared;
  const Corner corner;
  const int row;  // In the tile.

  const TileMask<kKeys, false> mask{a.band, corner.token + row};
  OnlineSoftmax softmax{a.hook.unit};
  u32 query[kHeadSize / 4], weights[kKeys / 4];
  float scores[kKeys / 2], out[kHeadSize / 2] = {};

  DEVICE Rows(const ForwardArguments& a, Shared& shared, const QuerySlot& queries, int row)
      : a(a), shared(shared), corner(queries.corner), row(row) {
    queries.tile.read(row, query);
  }

  DEVICE void start_scores(u32 turn) {
    const KeyTile& keys = shared.keys.wait(turn);
    pin(scores, query);
    mma_fence();
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) mma(scores, query + 4 * k, keys.columns(k), k > 0);
    mma_commit();
  }

  template <int kStillRunning>
  DEVICE void finish_scores(u32 turn) {
    mma_wait<kStillRunning>();
    pin(scores);
    shared.keys.release(turn);
  }

  DEVICE void start_output(u32 turn) {
    const KeyTile& values = shared.values.wait(turn);
    pin(out, weights);
    mma_fence();
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) mma(out, weights + 4 * k, values.rows(k), true);
    mma_commit();
  }

  DEVICE void finish_output(u32 turn) {
    mma_wait<0>();
    pin(out, weights);
    shared.values.release(turn);
  }

  DEVICE void weigh(int column) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const Position at = {corner.batch, corner.head, corner.token + row + lane_row(half_of(i)),
                           column + lane_column() + column_step(i)};
      scores[i] = a.hook(scores[i], at).value;
    }
    if (!mask.is_full(column)) {
      const auto keeps = mask.predicate(column);
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i] = keeps(i) ? scores[i] : -infinity();
    }
    softmax.absorb(scores);
    pin(scores);
  }

  DEVICE void store_logsumexp() const {
    float* const lse = a.lse + u64(corner.batch * a.order.heads + corner.head) * a.band.rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = corner.token + row + lane_row(half);
      if (lane_column() == 0 && token < a.band.rows) lse[token] = softmax.logsumexp(half);
    }
  }

  DEVICE void store_output() {
    u32 rounded[kHeadSize / 4];
    softmax.normalize(rounded, out);
    wait_until_stores_have_read();
    shared.out.store(row, rounded, a.out, corner);
  }
};

DEVICE void consume(const ForwardArguments& a, Shared& shared, int warp) {
  for (u32 round = 0, turn = 0;; ++round, ++turn) {
    const QuerySlot& queries = shared.queries.wait(round);
    if (queries.corner.token < 0) break;
    Rows rows(a, shared, queries, warp * kWarpRows);
    const Schedule schedule(a.band, rows.corner.token);

    rows.start_scores(turn);
    rows.finish_scores<0>(turn);
    shared.queries.release(round);
    rows.weigh(schedule.column(0));
    pack(rows.weights, rows.scores);

#pragma unroll 1
    for (int step = 1; step < schedule.count(); ++step, ++turn) {
      rows.start_scores(turn + 1);
      rows.start_output(turn);
      rows.finish_scores<1>(turn + 1);
      rows.weigh(schedule.column(step));
      rows.finish_output(turn);
      pack(rows.weights, rows.scores);
      rows.softmax.rescale(rows.out);
    }

    rows.start_output(turn);
    rows.softmax.finish();
    rows.store_logsumexp();
    rows.finish_output(turn);
    rows.store_output();
  }
  wait_until_stores_have_read();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_forward(const __grid_constant__ ForwardArguments a) {
  Shared& shared = start_block<Shared>();
  const int warp = warp_index();
  if (warp < kProducerWarps) {
    shrink_registers<24>();
    if (threadIdx.x == 0) produce(a, shared);
  } else {
    grow_registers<240>();
    consume(a, shared, warp - kProducerWarps);
  }
}

struct ResetArguments {
  u32* taken;
};

// Runs first, since a workspace may hold anything.
extern "C" __global__ void flash_reset(const ResetArguments a) { *a.taken = 0; }
