// Hopper's backward kernel that goes by queries.
//
// A block keeps a unit's Q and dO, and its dQ in registers. In each step, the two consumer
// warpgroups compute P and dS for 32 keys each, and swap them through shared memory. Each then has
// half of the columns of dQ, dK and dV. The last two are added to float32 sums, and for latents to
// the same ones. Those additions bound the kernel.
//
// They are twice as fast in the L2 cache as outside it. Lists ascend, so each task starts at the
// step that the first block has reached, and all blocks go through the keys together.
#pragma once
#include "by_query/loader.cuh"
#include "passes/prepare.cuh"
#include "score/term_sums.cuh"
#include "sm90/block.cuh"
#include "sparse/finish.cuh"
#include "sparse/sums.cuh"

constexpr bool kIsLatent = Spec::kIsLatent;
constexpr int kOwnKeys = kColumns / 2;
// The rows that exist, in steps of an MMA.
constexpr int kRowSteps = kPackedHeads < kRows ? ceil_div(kPackedHeads, 16) : kRows / 16;

struct ByQueryBackwardArguments {
  TensorMap query, d_out;
  KeyMap key;
  ValueMap value;
  const TileStats* stats;
  TokenView<u16> d_query;
  float *d_key, *d_value;  // [B, K, S] rows of the head size or the value size.
  ListSchedule schedule;
  // Latents add dS and P in one GEMM, so the scale goes in before their rounding. These two factors
  // are at most 1, and `of_gradients` has the rest.
  float of_d_scores, of_probs, of_gradients;
  Spec::ScoreHook hook;
};

struct TaskNote {
  u32 index;
  int steps;      // A negative number ends the block.
  u32 first_sum;  // The row of the key head's first key in the sums.
};

struct KeysNote {
  alignas(16) int rows[kColumns];
};

struct Queries {
  Tile<kRows, kHeadSize> query;
  Tile<kRows, kValueSize> d_out;
};

struct Shared {
  Ring<TaskNote, Spec::kStationaryStages> tasks;
  Ring<KeysNote, Spec::kStages> steps;
  Ring<char, 1> swapped;  // Guards `probs` and `d_scores`.
  BiasRing<> bias;
  u32 cursors[2];
  Queries queries[Spec::kStationaryStages];
  Tile<kRows, kColumns> probs, d_scores;
  Tile<kColumns, kHeadSize> keys[Spec::kStages];
  Tile<kColumns, kValueSize> values[Spec::kStages];
  static constexpr int kUnusedBytes = kIsLatent ? sizeof(values) : 0;

  DEVICE void init() {
    constexpr int kWarps = kConsumerWarps + kFollowerWarps;
    tasks.init(kWarps), steps.init(kWarps, kProducerWarps), swapped.init(kWarps, kWarps);
  }
};

DEVICE void load_queries(const ByQueryBackwardArguments& a, Shared& shared, const ListTask& task,
                         u32 task_index) {
  const auto& keys = a.key.entries;
  const u32 stage = shared.tasks.acquire(task_index);
  Barrier& done = shared.tasks.full[stage];
  shared.tasks.notes[stage] = {task.index, task.steps(),
                               u32(task.batch * keys.heads + task.key_head) * keys.tokens};
  done.arrive_expecting(sizeof(Queries));
  shared.queries[stage].query.load(a.query, task.queries(), done);
  shared.queries[stage].d_out.load(a.d_out, task.queries(), done);
}

DEVICE void produce(const ByQueryBackwardArguments& a, Shared& shared, int warp) {
  // It may hold anything at first, which changes only the order of the steps.
  volatile u32* const cursor = a.schedule.taken;
  u32 pipe_index = 0;
  const u32 tasks = a.schedule.for_each([&](const ListTask& task, u32 task_index) {
    if (threadIdx.x == 0) {
      shared.cursors[task_index % 2] = blockIdx.x == 0 ? 0 : *cursor;
      shared.queries[0].query.prefetch(a.query, task.queries());
      shared.queries[0].d_out.prefetch(a.d_out, task.queries());
    }
    sync_named_barrier<kProducerBarrier>(true);
    const auto finish_first_step = [&] {
      if (warp == 0 && is_leader()) load_queries(a, shared, task, task_index);
      __syncwarp();
    };
    if (task.keys == 0) return finish_first_step();
    const int first = shared.cursors[task_index % 2] % task.steps();
    for_each_step(task, first, [&](const ChosenRows& rows, int step) {
      const u32 stage = shared.steps.acquire(pipe_index++);
      rows.note(shared.steps.notes[stage].rows);
      gather(shared.keys[stage], a.key, task, rows);
      if (!kIsLatent) gather(shared.values[stage], a.value, task, rows);
      arrive_after_copies(shared.steps.full[stage]);
      if (blockIdx.x == 0 && threadIdx.x == 0) *cursor = step + 1;
      if (step == first) finish_first_step();
    });
  });
  if (threadIdx.x == 0) shared.tasks.post(tasks, {0, -1});
}

// A warpgroup's share of kSize columns: half of the panels, and half of an odd last one.
template <int kSize>
struct ColumnShare {
  static constexpr int kPanels = kSize / kPanelColumns / 2;
  static constexpr bool kHasHalf = kSize / kPanelColumns % 2;
  const int first, half;

  DEVICE explicit ColumnShare(int warpgroup)
      : first(warpgroup * kPanels * kPanelColumns),
        half(2 * kPanels * kPanelColumns + warpgroup * kPanelColumns / 2) {}
};

// One warp's part of a task.
class Gradients {
 public:
  DEVICE Gradients(const ByQueryBackwardArguments& a, Shared& shared, const Queries& queries,
                   const TaskNote& task, int warp)
      : a_(a),
        shared_(shared),
        queries_(queries),
        task_(task),
        warpgroup_(warp / 4),
        row_(warp % 4 * kWarpRows) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      stats_.read_row(half, a.stats[task.index], row_ + lane_row(half));
  }

  DEVICE void step(u32 pipe_index) {
    const u32 stage = shared_.steps.wait(pipe_index);
    const int* const rows = shared_.steps.notes[stage].rows;
    const int own_rows[] = {rows[row_ + lane_row(0)], rows[row_ + lane_row(1)]};
    u32 probs[kOwnKeys / 4], d_scores[kOwnKeys / 4];
    differentiate(stage, probs, d_scores);
    shared_.swapped.acquire(pipe_index);
    write(shared_.probs, probs), write(shared_.d_scores, d_scores);
    fence_async_proxy();
    __syncwarp();
    if (lane_index() == 0) shared_.swapped.full[0].arrive();
    shared_.swapped.wait(pipe_index);
    accumulate_d_query(shared_.keys[stage]);
    shared_.steps.release(pipe_index);
    add<kHeadSize, true, kIsLatent>(a_.d_key, own_rows);
    if constexpr (!kIsLatent) add<kValueSize, false, true>(a_.d_value, own_rows);
    shared_.swapped.release(pipe_index);
  }

  DEVICE void store() const {
    const float factor = a_.of_gradients * gradient_unit(a_.stats);
    const RowFactors factors = {{factor, factor},
                                {stats_.lse(0) != infinity(), stats_.lse(2) != infinity()}};
    const auto corner_of = [&](int row) {
      return Corner{int(task_.index / kRowTiles), int(task_.index % kRowTiles) * kRows + row_ + row,
                    0};
    };
    const Share share(warpgroup_);
    if (Share::kPanels) store_rows(d_query_, factors, a_.d_query.from(share.first), corner_of);
    if (Share::kHasHalf) store_rows(d_query_half_, factors, a_.d_query.from(share.half), corner_of);
  }

 private:
  using Share = ColumnShare<kHeadSize>;

  template <int kSize, typename Rows, typename Keys>
  DEVICE void start_gemm(float (&result)[kOwnKeys / 2], const Rows& rows, const Keys& keys) const {
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k)
      mma(result, rows.columns(k), keys.columns(k, warpgroup_ * kOwnKeys), k > 0);
    mma_commit();
  }

  // P and dS of the warpgroup's keys, with the conventions of passes/row_stats.cuh.
  DEVICE void differentiate(u32 stage, u32 (&probs)[kOwnKeys / 4],
                            u32 (&d_scores)[kOwnKeys / 4]) const {
    float scores[kOwnKeys / 2], d_probs[kOwnKeys / 2], wide[kOwnKeys / 2];
    const int* const rows = shared_.steps.notes[stage].rows + warpgroup_ * kOwnKeys + lane_column();
    mma_fence();
    start_gemm<kHeadSize>(scores, queries_.query, shared_.keys[stage]);
    if constexpr (kIsLatent) start_gemm<kValueSize>(d_probs, queries_.d_out, shared_.keys[stage]);
    if constexpr (!kIsLatent)
      start_gemm<kValueSize>(d_probs, queries_.d_out, shared_.values[stage]);
    mma_wait<1>();
    pin(scores);
#pragma unroll
    for (int i = 0; i < kOwnKeys / 2; ++i) {
      const Score score = a_.hook(scores[i]);
      const float power =
          above(score.value, a_.hook.unit, stats_.offset(i)) * kLog2E - stats_.lse(i);
      const float prob = fast_exp2(rows[column_step(i)] >= 0 ? power : -infinity());
      wide[i] = prob * a_.of_probs, scores[i] = prob * score.slope * a_.of_d_scores;
    }
    pack(probs, wide);
    mma_wait<0>();
    pin(d_probs);
#pragma unroll
    for (int i = 0; i < kOwnKeys / 2; ++i) scores[i] *= d_probs[i] - stats_.delta(i);
    pack(d_scores, scores);
  }

  DEVICE void write(Tile<kRows, kColumns>& tile, const u32 (&pairs)[kOwnKeys / 4]) const {
    const u32 lane = lane_index(), first = warpgroup_ * kOwnKeys / 8 + lane / 16;
#pragma unroll
    for (int k = 0; k < kOwnKeys / 16; ++k)
      store_matrices(tile.eight(row_ + lane % 16, first + 2 * k), pairs + 4 * k);
  }

  DEVICE void accumulate_d_query(const Tile<kColumns, kHeadSize>& keys) {
    const Share share(warpgroup_);
    pin(d_query_, d_query_half_);
    mma_fence();
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      const auto left = shared_.d_scores.columns(k);
      if (Share::kPanels) mma(d_query_, left, keys.rows(k, share.first), true);
      if (Share::kHasHalf) mma(d_query_half_, left, keys.rows(k, share.half), true);
    }
    mma_commit();
    mma_wait<0>();
    pin(d_query_, d_query_half_);
  }

  // Adds kWidth columns of dS^T Q, of P^T dO, or of their sum. The keys are the rows.
  template <int kSize, int kWidth, bool kOfKeys, bool kOfValues>
  DEVICE void add_columns(float* sums, const int (&rows)[2], int column) const {
    float x[kWidth / 2];
    mma_fence();
#pragma unroll
    for (int k = 0; k < kRowSteps; ++k) {
      if (kOfKeys) mma(x, shared_.d_scores.rows(k), queries_.query.rows(k, column), k > 0);
      if (kOfValues)
        mma(x, shared_.probs.rows(k), queries_.d_out.rows(k, column), k > 0 || kOfKeys);
    }
    mma_commit();
    mma_wait<0>();
    pin(x);
#pragma unroll
    for (int half = 0; half < 2; ++half) SumsLayout{kSize}.add(sums, rows[half], column, x, half);
  }

  // Adds the warpgroup's columns of one gradient. Its GEMMs overlap the other warpgroup's
  // additions.
  template <int kSize, bool kOfKeys, bool kOfValues>
  DEVICE void add(float* sums, const int (&rows)[2]) const {
    const ColumnShare<kSize> share(warpgroup_);
    sums += u64{task_.first_sum} * kSize;
#pragma unroll 1
    for (int i = 0; i < share.kPanels; ++i)
      add_columns<kSize, kPanelColumns, kOfKeys, kOfValues>(sums, rows,
                                                            share.first + i * kPanelColumns);
    // Latent values may end before the keys' odd panel.
    if constexpr (ColumnShare<kSize>::kHasHalf)
      add_columns<kSize, kPanelColumns / 2, kOfKeys, kOfValues && kValueSize == kSize>(sums, rows,
                                                                                       share.half);
  }

  const ByQueryBackwardArguments& a_;
  Shared& shared_;
  const Queries& queries_;
  const TaskNote& task_;
  const int warpgroup_, row_;
  StationaryStats stats_;
  float d_query_[Share::kPanels ? Share::kPanels * kPanelColumns / 2 : 16] = {};
  float d_query_half_[kPanelColumns / 4] = {};
};

DEVICE void consume(const ByQueryBackwardArguments& a, Shared& shared, int warp) {
  for (u32 task_index = 0, pipe_index = 0;; ++task_index) {
    const u32 stage = shared.tasks.wait(task_index);
    const TaskNote task = read_task(shared.tasks.notes[stage]);
    if (task.steps < 0) return;
    Gradients gradients(a, shared, shared.queries[stage], task, warp);
#pragma unroll 1
    for (const u32 end = pipe_index + task.steps; pipe_index != end; ++pipe_index)
      gradients.step(pipe_index);
    shared.tasks.release(task_index);
    gradients.store();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    flash_by_query_backward(const __grid_constant__ ByQueryBackwardArguments a) {
  run_block<Shared>(a);
}
