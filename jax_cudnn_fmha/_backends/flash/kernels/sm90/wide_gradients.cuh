// Multiplies a block's P and dS with the tokens. A job gives 128 rows of a slice of one gradient.
//
// Where rows span several blocks, their float32 sums wait in a workspace. Each has one writer, and
// the launches follow one another, so every sum has a fixed order.
#pragma once

#include "sm90/wide_probabilities.cuh"

constexpr int kSliceColumns = Spec::kSliceColumns;
constexpr int kQkSlices = ceil_div(kHeadSize, kSliceColumns);
constexpr int kKeySlices = kQkSlices + ceil_div(kValueSize, kSliceColumns);

enum Gradient { kDQuery, kDKey, kDValue, kNoMore };

// In the order of the registers.
struct SliceSums {
  float4 entries[kConsumerWarps][kSliceColumns / 8][32];
};

// For queries, and for keys: whether an earlier block has added to their sums, and a later one
// will.
struct Carry {
  SliceSums* sums;
  int is_continued, continues;
};

struct GradientsArguments {
  TensorMap weights, d_scores;
  TensorMap tokens[3], results[3];  // By Gradient. dK and dV have a head for each unit.
  Carry carries[2];
  const TileStats* stats;
  Schedule schedule;
  Block block;
  int group;
  float scale, survivors_factor;
};

struct Job {
  int gradient;
  Corner corner;
  int column, place;
  int has_tokens;  // A job's last turn has none.
};

struct GradientsShared {
  Ring<Job, Spec::kStages> ring;
  BiasRing<0> bias;
  struct {
    Tile<kWarpgroupRows, kPanelColumns> cells[2];
    Tile<kWarpgroupRows, kSliceColumns> tokens;
  } slots[Spec::kStages];
  Staging staging[kConsumerWarps];
  static constexpr int kUnusedBytes = 0;

  DEVICE void init() { ring.init(); }
};

class JobLoader {
 public:
  DEVICE JobLoader(const GradientsArguments& a, GradientsShared& shared) : a_(a), shared_(shared) {}

  // All start from the last query, so that they share the L2 cache.
  DEVICE void of_keys(u32 index) {
    const Block& block = a_.block;
    const int slice = index % kKeySlices, column = index / kKeySlices % block.column_tiles;
    const int unit = index / kKeySlices / block.column_tiles, key = block.key(column);
    const Corner first = block.queries(a_.schedule, unit * block.members, 0);
    const bool is_key = slice < kQkSlices;
    job_ = {is_key ? kDKey : kDValue,
            {first.batch, key, int(u32(first.head) / block.members)},
            (is_key ? slice : slice - kQkSlices) * kSliceColumns,
            (unit * a_.schedule.column_tiles + key / kColumns) * kKeySlices + slice};
#pragma unroll 1
    for (int row = block.row_tiles - 1; row >= 0; --row) {
#pragma unroll 1
      for (int member = 0; member < block.members; ++member) {
        const Corner queries = {first.batch, first.token + row * kRows, first.head + member};
        load(queries, key, block.tile(unit * block.members + member, row, column), queries);
      }
    }
    end();
  }

  DEVICE void of_queries(u32 index) {
    const Block& block = a_.block;
    const int head = index / kQkSlices / block.row_tiles;
    const int row = block.row_tiles - 1 - index / kQkSlices % block.row_tiles;
    job_ = {kDQuery, block.queries(a_.schedule, head, row), int(index % kQkSlices) * kSliceColumns,
            int(index)};
    Corner keys = {job_.corner.batch, 0, int(u32(job_.corner.head) / a_.group)};
#pragma unroll 1
    for (int column = 0; column < block.column_tiles; ++column) {
      keys.token = block.key(column);
      load(job_.corner, keys.token, block.tile(head, row, column), keys);
    }
    end();
  }

  DEVICE void finish() { job_ = {kNoMore}, announce(); }

 private:
  // Unless the tile is empty, in two turns of 64 passing tokens.
  DEVICE void load(Corner queries, int key, int tile, Corner passing) {
    Step step;
    if (!find_step(step, a_.schedule, queries, key)) return;
    job_.has_tokens = true;
#pragma unroll 1
    for (int half = 0; half < kRows; half += kWarpgroupRows, passing.token += kWarpgroupRows) {
      const u32 stage = shared_.ring.acquire(turn_++);
      Barrier& done = shared_.ring.filled[stage];
      auto& slot = shared_.slots[stage];
      shared_.ring.notes[stage].gradient = job_.gradient,
      shared_.ring.notes[stage].has_tokens = true;
      done.arrive_expecting(sizeof(slot));
      const TensorMap& cells = job_.gradient == kDValue ? a_.weights : a_.d_scores;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const bool by_query = job_.gradient == kDQuery;
        const int own = i * kWarpgroupRows;
        slot.cells[i].load(cells, {tile, by_query ? own : half, 0}, done, by_query ? half : own);
      }
      slot.tokens.load(a_.tokens[job_.gradient], passing, done, job_.column);
    }
  }

  DEVICE void end() {
    const Carry& carry = a_.carries[job_.gradient != kDQuery];
    if (job_.has_tokens || !carry.is_continued || !carry.continues) announce();
  }

  DEVICE void announce() {
    const u32 stage = shared_.ring.acquire(turn_++);
    job_.has_tokens = false;
    shared_.ring.notes[stage] = job_;
    shared_.ring.filled[stage].arrive();
  }

  const GradientsArguments& a_;
  GradientsShared& shared_;
  Job job_;
  u32 turn_ = 0;
};

// The keys' jobs are the longer ones, and come first.
DEVICE void produce(const GradientsArguments& a, GradientsShared& shared) {
  const u32 of_keys = a.block.units * a.block.column_tiles * kKeySlices;
  const u32 total = of_keys + a.block.heads() * a.block.row_tiles * kQkSlices;
  JobLoader loader(a, shared);
#pragma unroll 1
  for (u32 i = blockIdx.x; i < total; i = gridDim.x + atomicAdd(a.schedule.taken, 1)) {
    i < of_keys ? loader.of_keys(i) : loader.of_queries(i - of_keys);
  }
  loader.finish();
}

// Up to the job's last turn.
template <bool kByQuery>
DEVICE void add_products(float (&sums)[kSliceColumns / 2], GradientsShared& shared, u32& turn,
                         int warp) {
  const u32 first = turn;
  pin(sums);
#pragma unroll 1
  for (; __all_sync(kWholeWarp, shared.ring.notes[shared.ring.wait(turn)].has_tokens); ++turn) {
    const auto& slot = shared.slots[turn % Spec::kStages];
    mma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if constexpr (kByQuery) {
        mma(sums, slot.cells[warp / 4].columns(k), slot.tokens.rows(k), true);
      } else {
        mma(sums, slot.cells[warp / 4].rows(k), slot.tokens.rows(k), true);
      }
    }
    mma_commit();
    mma_wait<1>();
    if (turn != first) shared.ring.release(turn - 1);
  }
  mma_wait<0>();
  pin(sums);
  if (turn != first) shared.ring.release(turn - 1);
}

DEVICE void store(float (&sums)[kSliceColumns / 2], const GradientsArguments& a, const Job& job,
                  const Staging& staging, int warp) {
  const Carry& carry = a.carries[job.gradient != kDQuery];
  float4* const carried = carry.sums[job.place].entries[warp][0] + lane_index();
  if (carry.is_continued) {
#pragma unroll
    for (int i = 0; i < kSliceColumns / 2; i += 4) {
      const float4 x = carried[8 * i];
      sums[i] += x.x, sums[i + 1] += x.y, sums[i + 2] += x.z, sums[i + 3] += x.w;
    }
  }
  if (carry.continues) {
#pragma unroll
    for (int i = 0; i < kSliceColumns / 2; i += 4) {
      carried[8 * i] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    return;
  }
  const float factor =
      (job.gradient == kDValue ? a.survivors_factor : a.scale) * gradient_unit(a.stats);
  u32 pairs[kSliceColumns / 4];
  pack(pairs, sums, {{factor, factor}, {true, true}});
  staging.strip(0).send(pairs, a.results[job.gradient], corner_of({job.corner}, warp), job.column);
}

DEVICE void consume(const GradientsArguments& a, GradientsShared& shared, int warp) {
  for (u32 turn = 0;;) {
    const int gradient =
        __shfl_sync(kWholeWarp, shared.ring.notes[shared.ring.wait(turn)].gradient, 0);
    if (gradient == kNoMore) return;
    float sums[kSliceColumns / 2] = {};
    if (gradient == kDQuery) {
      add_products<true>(sums, shared, turn, warp);
    } else {
      add_products<false>(sums, shared, turn, warp);
    }
    const Job job = shared.ring.notes[turn % Spec::kStages];
    shared.ring.release(turn++);
    store(sums, a, job, shared.staging[warp], warp);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_gradients(const __grid_constant__ GradientsArguments a) {
  run_block<GradientsShared, false>(a);
}
