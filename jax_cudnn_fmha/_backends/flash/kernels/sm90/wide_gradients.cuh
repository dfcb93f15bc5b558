// The second kernel of the wide backward pass: a chunk's dQ = dS K, dK = dS^T Q and dV = P^T dO.
//
// A job gives 128 rows and kSliceColumns columns of one gradient, with 64 rows in each consumer
// warpgroup. One producer thread takes jobs from the scheduler's counter, and streams both operands
// through one ring.
//
// Where rows span several chunks, their float32 sums wait in a workspace. Each has one writer, and
// the launches follow one another, so every sum has a fixed order.
#pragma once
#include "passes/row_stats.cuh"
#include "scheduler/schedule.cuh"
#include "score/bias.cuh"
#include "sm90/block.cuh"
#include "sm90/wide_chunks.cuh"
#include "sm90/wide_probabilities.cuh"

constexpr int kSliceColumns = Spec::kSliceColumns;
constexpr int kQkSlices = ceil_div(kHeadSize, kSliceColumns);
constexpr int kKeySlices = kQkSlices + ceil_div(kValueSize, kSliceColumns);

enum Gradient { kDQuery, kDKey, kDValue, kNoMore };

// A job's float32 sums, in the order of the accumulator registers.
struct SliceSums {
  float4 entries[kConsumerWarps][kSliceColumns / 8][32];
};

// The sums of dQ, or of dK and dV: whether an earlier chunk has added to them, and whether a later
// one will.
struct Carry {
  SliceSums* sums;
  int is_continued, continues;
};

struct GradientsArguments {
  TensorMap probs, d_scores;
  TensorMap tokens[3], results[3];  // By Gradient. dK and dV have a head for each head group.
  Carry carries[2];
  const TileStats* stats;
  Schedule schedule;
  Chunk chunk;
  int group;
  float scale, survivors_factor;
};

struct Job {
  int gradient;
  Corner corner;
  int column, place;
  int has_tokens;  // False in a job's last slot, which only names the result.
};

struct GradientsShared {
  Ring<Job, Spec::kStages> ring;
  BiasRing<0> bias;
  struct {
    Tile<kWarpgroupRows, kPanelColumns> left[2];
    Tile<kWarpgroupRows, kSliceColumns> tokens;
  } slots[Spec::kStages];
  Staging staging[kConsumerWarps];
  static constexpr int kUnusedBytes = 0;

  DEVICE void init() { ring.init(); }
};

class JobLoader {
 public:
  DEVICE JobLoader(const GradientsArguments& a, GradientsShared& shared) : a_(a), shared_(shared) {}

  // Loads a job of dK or dV. All such jobs start from the last query, to share the L2 cache.
  DEVICE void of_keys(u32 index) {
    const Chunk& chunk = a_.chunk;
    const int slice = index % kKeySlices, column = index / kKeySlices % chunk.column_tiles;
    const int head_group = index / kKeySlices / chunk.column_tiles, key = chunk.key(column);
    const Corner first = chunk.queries(a_.schedule, head_group * chunk.members, 0);
    const bool is_key = slice < kQkSlices;
    job_ = {is_key ? kDKey : kDValue,
            {first.batch, key, int(u32(first.head) / chunk.members)},
            (is_key ? slice : slice - kQkSlices) * kSliceColumns,
            (head_group * a_.schedule.column_tiles + key / kColumns) * kKeySlices + slice};
#pragma unroll 1
    for (int row = chunk.row_tiles - 1; row >= 0; --row) {
#pragma unroll 1
      for (int member = 0; member < chunk.members; ++member) {
        const Corner queries = {first.batch, first.token + row * kRows, first.head + member};
        load(queries, key, chunk.tile(head_group * chunk.members + member, row, column), queries);
      }
    }
    end();
  }

  DEVICE void of_queries(u32 index) {
    const Chunk& chunk = a_.chunk;
    const int head = index / kQkSlices / chunk.row_tiles;
    const int row = chunk.row_tiles - 1 - index / kQkSlices % chunk.row_tiles;
    job_ = {kDQuery, chunk.queries(a_.schedule, head, row), int(index % kQkSlices) * kSliceColumns,
            int(index)};
    Corner keys = {job_.corner.batch, 0, int(u32(job_.corner.head) / a_.group)};
#pragma unroll 1
    for (int column = 0; column < chunk.column_tiles; ++column) {
      keys.token = chunk.key(column);
      load(job_.corner, keys.token, chunk.tile(head, row, column), keys);
    }
    end();
  }

  DEVICE void finish() { shared_.ring.post(pipe_index_, {kNoMore}); }

 private:
  // Loads one tile of P or dS, unless it is empty, into two slots of 64 streamed tokens each.
  DEVICE void load(Corner queries, int key, int tile, Corner streamed) {
    Step step;
    if (!find_step(step, a_.schedule, queries, key)) return;
    job_.has_tokens = true;
#pragma unroll 1
    for (int half = 0; half < kRows; half += kWarpgroupRows, streamed.token += kWarpgroupRows) {
      const u32 stage = shared_.ring.acquire(pipe_index_++);
      Barrier& done = shared_.ring.full[stage];
      auto& slot = shared_.slots[stage];
      shared_.ring.notes[stage].gradient = job_.gradient,
      shared_.ring.notes[stage].has_tokens = true;
      done.arrive_expecting(sizeof(slot));
      const TensorMap& left = job_.gradient == kDValue ? a_.probs : a_.d_scores;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const bool by_query = job_.gradient == kDQuery;
        const int stationary = i * kWarpgroupRows;
        slot.left[i].load(left, {tile, by_query ? stationary : half, 0}, done,
                          by_query ? half : stationary);
      }
      slot.tokens.load(a_.tokens[job_.gradient], streamed, done, job_.column);
    }
  }

  // Posts the job's last slot, unless this chunk would leave its carried sums as they are.
  DEVICE void end() {
    const Carry& carry = a_.carries[job_.gradient != kDQuery];
    if (!job_.has_tokens && carry.is_continued && carry.continues) return;
    job_.has_tokens = false;
    shared_.ring.post(pipe_index_++, job_);
  }

  const GradientsArguments& a_;
  GradientsShared& shared_;
  Job job_;
  u32 pipe_index_ = 0;
};

// The jobs of dK and dV are the longer ones, so they come first.
DEVICE void produce(const GradientsArguments& a, GradientsShared& shared) {
  const u32 of_keys = a.chunk.head_groups * a.chunk.column_tiles * kKeySlices;
  const u32 total = of_keys + a.chunk.heads() * a.chunk.row_tiles * kQkSlices;
  JobLoader loader(a, shared);
#pragma unroll 1
  for (u32 i = blockIdx.x; i < total; i = gridDim.x + atomicAdd(a.schedule.taken, 1)) {
    i < of_keys ? loader.of_keys(i) : loader.of_queries(i - of_keys);
  }
  loader.finish();
}

// Runs a job's GEMM, up to its last slot.
template <bool kByQuery>
DEVICE void accumulate(float (&sums)[kSliceColumns / 2], GradientsShared& shared, u32& pipe_index,
                       int warp) {
  const u32 first = pipe_index;
  pin(sums);
#pragma unroll 1
  for (; __all_sync(kWholeWarp, shared.ring.receive(pipe_index).has_tokens); ++pipe_index) {
    const auto& slot = shared.slots[pipe_index % Spec::kStages];
    mma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if constexpr (kByQuery) {
        mma(sums, slot.left[warp / 4].columns(k), slot.tokens.rows(k), true);
      } else {
        mma(sums, slot.left[warp / 4].rows(k), slot.tokens.rows(k), true);
      }
    }
    mma_commit();
    mma_wait<1>();
    if (pipe_index != first) shared.ring.release(pipe_index - 1);
  }
  mma_wait<0>();
  pin(sums);
  if (pipe_index != first) shared.ring.release(pipe_index - 1);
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
  for (u32 pipe_index = 0;;) {
    const int gradient = __shfl_sync(kWholeWarp, shared.ring.receive(pipe_index).gradient, 0);
    if (gradient == kNoMore) return;
    float sums[kSliceColumns / 2] = {};
    if (gradient == kDQuery) {
      accumulate<true>(sums, shared, pipe_index, warp);
    } else {
      accumulate<false>(sums, shared, pipe_index, warp);
    }
    const Job job = shared.ring.notes[pipe_index % Spec::kStages];
    shared.ring.release(pipe_index++);
    store(sums, a, job, shared.staging[warp], warp);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_gradients(const __grid_constant__ GradientsArguments a) {
  run_block<GradientsShared, false>(a);
}
