// Stores P and dS for each tile of a block. Both sides pass by, a panel at a time.
#pragma once

#include "sm90/wide_blocks.cuh"

struct WeightsArguments {
  TensorMap query, key, d_out, value, weights, d_scores;
  const TileStats* stats;
  Schedule schedule;  // Its counter is for the next launch.
  Block block;
  int group;
  ScoreArguments scores;
  BiasMap bias;
};

struct WeightsShared {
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

DEVICE void produce(const WeightsArguments& a, WeightsShared& shared) {
  // The SMs work on so many rows of tiles at a time, whose tokens then stay in the L2 cache.
  constexpr u32 kRun = 16;
  const Block& block = a.block;
  const u32 all_rows = block.heads() * block.row_tiles;
  if (blockIdx.x == 0) *a.schedule.taken = 0;
  u32 round = 0, turn = 0;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < all_rows * block.column_tiles; index += gridDim.x) {
    const u32 first = index / (kRun * block.column_tiles) * kRun,
              size = min(all_rows - first, kRun);
    const u32 within = index - first * block.column_tiles, column = within / size;
    // The shift keeps an SM from always getting the same few rows, which may be the longest.
    const u32 row = first + (within + column) % size;
    const Corner rows = block.queries(a.schedule, row / block.row_tiles, row % block.row_tiles);
    Step step;
    if (!find_step(step, a.schedule, rows, block.key(column))) continue;
    shared.survivors.ask(round, rows, step);
    const u32 stage = shared.tiles.acquire(round++);
    WeightsShared::Note& note = shared.tiles.notes[stage];
    Barrier& noted = shared.tiles.filled[stage];
    note.task = {rows, 1, band_of(a.schedule, rows.batch)};
    note.step = step, note.tile = row * block.column_tiles + column;
    noted.arrive_expecting(note.mask.load(a.schedule.masks, rows, step, rows.head, noted));

    const Corner columns = {key_copy(a.schedule, rows.batch), step.column,
                            int(u32(rows.head) / a.group)};
#pragma unroll 1
    for (int i = 0; i < kQkPanels + kVoPanels; ++i) {
      const bool is_qk = i < kQkPanels;
      const int first_column = (is_qk ? i : i - kQkPanels) * kPanelColumns;
      const u32 stage = shared.panels.acquire(turn++);
      Barrier& done = shared.panels.filled[stage];
      done.arrive_expecting(2 * sizeof(shared.rows[0]));
      shared.rows[stage].load(is_qk ? a.query : a.d_out, rows, done, first_column);
      shared.columns[stage].load(is_qk ? a.key : a.value, columns, done, first_column);
    }
  }
  const u32 stage = shared.tiles.acquire(round);
  shared.tiles.notes[stage].task.steps = -1;
  shared.tiles.filled[stage].arrive();
  shared.survivors.end(round);
}

// Starts one product. It releases each panel once the next is under way.
template <int kPanels>
DEVICE void start_product(float (&result)[kColumns / 2], WeightsShared& shared, u32& turn,
                          bool follows_one, int warp) {
#pragma unroll
  for (int i = 0; i < kPanels; ++i, ++turn) {
    const u32 stage = shared.panels.wait(turn);
    mma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      mma(result, shared.rows[stage].columns(k, warp / 4 * kWarpgroupRows),
          shared.columns[stage].columns(k), i + k > 0);
    }
    mma_commit();
    if (i > 0 || follows_one) mma_wait<1>(), shared.panels.release(turn - 1);
  }
}

DEVICE void consume(const WeightsArguments& a, WeightsShared& shared, int warp) {
  for (u32 round = 0, turn = 0;; ++round) {
    const WeightsShared::Note& note = shared.tiles.notes[shared.tiles.wait(round)];
    const Task task = read_task(note.task);
    if (task.steps < 0) return;
    const Corner own = task.corner, stored = {note.tile, warp * kWarpRows, 0};
    const Step step = note.step;
    TileMask<true> mask(a.schedule, task, warp);
    mask.look_ahead(step, note.mask, own.head);
    Kept kept = mask.is_full(step) ? Kept{} : mask.kept(step, note.mask);
    shared.tiles.release(round);
    const Kept survivors = shared.survivors.take(round, a.scores.dropout, own, warp, step);
    OwnStats stats;
    stats.read(a.stats + u64(own.batch * a.schedule.heads + own.head) * a.schedule.row_tiles,
               own.token + warp * kWarpRows, a.schedule.band.rows);

    float scores[kColumns / 2], d_weights[kColumns / 2];
    start_product<kQkPanels>(scores, shared, turn, false, warp);
    start_product<kVoPanels>(d_weights, shared, turn, true, warp);
    mma_wait<0>();
    pin(scores, d_weights);
    shared.panels.release(turn - 1);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (stats.lse.values[half] == infinity()) kept.bits[half] = 0;
    }
    const Scores tile(a.scores, a.schedule, own, warp, step);
    tile.modify(scores, 0, [&](int i, const Modified& x) {
      const float power = above(x.value, a.scores.unit(), stats.offset(i)) * kLog2E - stats.lse(i);
      const float weight = fast_exp2(kept(i) ? power : -infinity());
      const float factor = centred(d_weights[i], stats.delta(i), a.scores.dropout, survivors(i));
      // Where there is no weight, the rest may be anything.
      d_weights[i] = weight != 0 ? tile.scaled(weight * factor * x.slope) : 0;
      scores[i] = survivors(i) ? weight : 0;
    });
    u32 pairs[kColumns / 4];
    pack(pairs, scores), shared.staging[warp].strip(0).send(pairs, a.weights, stored);
    pack(pairs, d_weights), shared.staging[warp].strip(0).send(pairs, a.d_scores, stored);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_weights(const __grid_constant__ WeightsArguments a) {
  run_block<WeightsShared>(a);
}
