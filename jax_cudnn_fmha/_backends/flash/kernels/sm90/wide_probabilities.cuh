// The first kernel of the wide backward pass: it stores P and dS for each tile of a chunk.
//
// Each consumer warpgroup has 64 of a tile's queries. Nothing is stationary: one producer thread
// streams Q and K, then dO and V, through the ring `panels`. The ring `tiles` carries each tile's
// position and mask.
#pragma once
#include "common/softmax.cuh"
#include "mask/tile_mask.cuh"
#include "passes/row_stats.cuh"
#include "scheduler/schedule.cuh"
#include "score/bias.cuh"
#include "score/dropout.cuh"
#include "score/scores.cuh"
#include "sm90/block.cuh"
#include "sm90/wide_chunks.cuh"

struct ProbabilitiesArguments {
  TensorMap query, key, d_out, value, probs, d_scores;
  const TileStats* stats;
  Schedule schedule;  // This kernel zeroes the counter for flash_gradients.
  Chunk chunk;
  int group;
  ScoreArguments scores;
  BiasMap bias;
};

struct ProbabilitiesShared {
  struct Note {
    Task task;
    Step step;
    int tile;
    MaskNote<> mask;
  };

  Ring<Note, 2> tiles;
  Ring<char, Spec::kPanelStages> panels;
  BiasRing<0> bias;
  Survivors<> survivors;
  Tile<kRows, kPanelColumns> rows[Spec::kPanelStages], columns[Spec::kPanelStages];
  Staging staging[kConsumerWarps];
  static constexpr int kUnusedBytes = 0;

  DEVICE void init() { tiles.init(), panels.init(), survivors.init(); }
};

constexpr int kQkPanels = kHeadSize / kPanelColumns, kVoPanels = kValueSize / kPanelColumns;

DEVICE void produce(const ProbabilitiesArguments& a, ProbabilitiesShared& shared) {
  // The SMs work on kRun rows of tiles at a time, whose tokens then stay in the L2 cache.
  constexpr u32 kRun = 16;
  const Chunk& chunk = a.chunk;
  const u32 all_rows = chunk.heads() * chunk.row_tiles;
  if (blockIdx.x == 0) *a.schedule.taken = 0;
  u32 tile_index = 0, pipe_index = 0;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < all_rows * chunk.column_tiles; index += gridDim.x) {
    const u32 first = index / (kRun * chunk.column_tiles) * kRun,
              size = min(all_rows - first, kRun);
    const u32 within = index - first * chunk.column_tiles, column = within / size;
    // The shift keeps an SM from always getting the same few rows, which may be the longest.
    const u32 row = first + (within + column) % size;
    const Corner rows = chunk.queries(a.schedule, row / chunk.row_tiles, row % chunk.row_tiles);
    Step step;
    if (!find_step(step, a.schedule, rows, chunk.key(column))) continue;
    shared.survivors.ask(tile_index, rows, step);
    const u32 stage = shared.tiles.acquire(tile_index++);
    ProbabilitiesShared::Note& note = shared.tiles.notes[stage];
    Barrier& noted = shared.tiles.full[stage];
    note.task = {rows, 1, band_of(a.schedule, rows.batch)};
    note.step = step, note.tile = row * chunk.column_tiles + column;
    noted.arrive_expecting(note.mask.load(a.schedule, rows, step, noted));

    const Corner columns = keys_for(a.schedule, rows, step.column, a.group);
#pragma unroll 1
    for (int i = 0; i < kQkPanels + kVoPanels; ++i) {
      const bool is_qk = i < kQkPanels;
      const int first_column = (is_qk ? i : i - kQkPanels) * kPanelColumns;
      const u32 stage = shared.panels.acquire(pipe_index++);
      Barrier& done = shared.panels.full[stage];
      done.arrive_expecting(2 * sizeof(shared.rows[0]));
      shared.rows[stage].load(is_qk ? a.query : a.d_out, rows, done, first_column);
      shared.columns[stage].load(is_qk ? a.key : a.value, columns, done, first_column);
    }
  }
  const u32 stage = shared.tiles.acquire(tile_index);
  shared.tiles.notes[stage].task.steps = -1;
  shared.tiles.full[stage].arrive();
  shared.survivors.end(tile_index);
}

// Starts one GEMM over kPanels panels, and releases each once the next one's MMAs are in flight.
template <int kPanels>
DEVICE void start_gemm(float (&result)[kColumns / 2], ProbabilitiesShared& shared, u32& pipe_index,
                       bool follows_one, int warp) {
#pragma unroll
  for (int i = 0; i < kPanels; ++i, ++pipe_index) {
    const u32 stage = shared.panels.wait(pipe_index);
    mma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      mma(result, shared.rows[stage].columns(k, warp / 4 * kWarpgroupRows),
          shared.columns[stage].columns(k), i + k > 0);
    }
    mma_commit();
    if (i > 0 || follows_one) mma_wait<1>(), shared.panels.release(pipe_index - 1);
  }
}

DEVICE void consume(const ProbabilitiesArguments& a, ProbabilitiesShared& shared, int warp) {
  for (u32 tile_index = 0, pipe_index = 0;; ++tile_index) {
    const ProbabilitiesShared::Note& note = shared.tiles.receive(tile_index);
    const Task task = read_task(note.task);
    if (task.steps < 0) return;
    const Corner corner = task.corner, stored = {note.tile, warp * kWarpRows, 0};
    const Step step = note.step;
    TileMask<true> mask(a.schedule, task, warp);
    mask.look_ahead(step, note.mask, corner.head);
    Kept kept = mask.is_full(step) ? Kept{} : mask.kept(step, note.mask);
    shared.tiles.release(tile_index);
    const Kept survivors = shared.survivors.take(tile_index, a.scores.dropout, corner, warp, step);
    StationaryStats stats;
    stats.read(a.stats + u64(corner.batch * a.schedule.heads + corner.head) * a.schedule.row_tiles,
               corner.token + warp * kWarpRows, a.schedule.band.rows);

    float scores[kColumns / 2], d_probs[kColumns / 2];
    start_gemm<kQkPanels>(scores, shared, pipe_index, false, warp);
    start_gemm<kVoPanels>(d_probs, shared, pipe_index, true, warp);
    mma_wait<0>();
    pin(scores, d_probs);
    shared.panels.release(pipe_index - 1);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (stats.lse.values[half] == infinity()) kept.bits[half] = 0;
    }
    const Scores tile(a.scores, a.schedule, corner, warp, step);
    tile.modify(scores, 0, [&](int i, const Modified& x) {
      const float power = above(x.value, a.scores.unit(), stats.offset(i)) * kLog2E - stats.lse(i);
      const float prob = fast_exp2(kept(i) ? power : -infinity());
      const float factor = centred(d_probs[i], stats.delta(i), a.scores.dropout, survivors(i));
      // Where P is 0, the other factors may be NaN.
      d_probs[i] = prob != 0 ? tile.scaled(prob * factor * x.slope) : 0;
      scores[i] = survivors(i) ? prob : 0;
    });
    u32 pairs[kColumns / 4];
    pack(pairs, scores), shared.staging[warp].strip(0).send(pairs, a.probs, stored);
    pack(pairs, d_probs), shared.staging[warp].strip(0).send(pairs, a.d_scores, stored);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_probabilities(const __grid_constant__ ProbabilitiesArguments a) {
  run_block<ProbabilitiesShared>(a);
}
