// The gradient of a bias that varies with the query and the key, as both families compute it.
//
// A block keeps one tile of the gradient, with 16 queries in each consumer warp. It streams the
// tile's members: the pairs of a batch entry and a head that share the tile. Each takes a slot of
// the ring `members` with its Q, dO, K and V, and two GEMMs. So the sum stays in float32 registers,
// has a fixed order, needs no atomics, and is rounded and written once.
#pragma once
#include "common/operands.cuh"
#include "mask/block_mask.cuh"
#include "mask/tile_mask.cuh"
#include "passes/row_stats.cuh"
#include "scheduler/schedule.cuh"
#include "score/bias.cuh"
#include "score/dropout.cuh"
#include "score/scores.cuh"

using Result = Spec::BiasResult;

struct BiasGradientArguments {
  TensorMap query, d_out, key, value;
  const TileStats* stats;
  Grid<Result> result;  // [parts of the sum * the bias's copies, heads, T, S]
  const int* sharers;   // [copies, batch entries of each], if not in order.
  AllScales scales;
  Schedule schedule;  // Its `members` counts those of one tile.
  int group, query_tiles;
  ScoreArguments scores;
  BiasMap bias;
};

struct Member {
  Task task;  // It has no steps if the tile is masked for every member.
  Step step;
  bool is_last;
  MaskNote<> mask;
};

struct Shared {
  Ring<Member, Spec::kStages> members;
  BiasRing<> bias;
  Survivors<> survivors;
  struct {
    TokenTile<kRows, kHeadSize> query;
    TokenTile<kRows, kValueSize> d_out;
    TokenTile<kColumns, kHeadSize> key;
    TokenTile<kColumns, kValueSize> value;
  } tokens[Spec::kStages];
  static constexpr int kUnusedBytes = 0;

  DEVICE void init() { members.init(), bias.init(), survivors.init(); }
};

// Calls `visit` with the corner of each tile of the result that this block gets.
template <typename Visit>
DEVICE void for_each_tile(const BiasGradientArguments& a, Visit visit) {
  const u32 columns = a.schedule.column_tiles, tiles = a.schedule.row_tiles * columns;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < a.result.batch * a.result.heads * tiles;
       index += gridDim.x) {
    const u32 matrix = index / tiles, row = index % tiles / columns;
    // Shifting each row keeps a block from always getting the same column, which may be empty.
    const u32 column = (index + row) % columns;
    visit(Position{int(matrix / a.result.heads), int(matrix % a.result.heads), int(row * kRows),
                   int(column * kColumns)});
  }
}

// Iterates over the members in one part of a tile's sum, except those for which the tile is empty.
class Sharers {
 public:
  DEVICE Sharers(const BiasGradientArguments& a, Position tile) : a_(a), tile_(tile) {
    const u32 copies = a.scores.bias.batch, parts = u32(a.result.batch) / copies;
    const u32 part = u32(tile.batch) / copies, each = a.schedule.members / parts;
    const u32 rest = a.schedule.members % parts;
    tile_.batch = u32(tile.batch) % copies;
    member_ = tile_.batch * a.schedule.members + part * each + min(part, rest);
    end_ = member_ + each + (part < rest);
    skip_masked_ones();
  }

  DEVICE Position tile() const { return tile_; }
  DEVICE bool is_done() const { return member_ == end_; }
  DEVICE Corner corner() const { return corner_; }
  DEVICE Step step() const { return step_; }
  DEVICE void advance() { ++member_, skip_masked_ones(); }

 private:
  DEVICE void skip_masked_ones() {
    const u32 heads = a_.result.heads == 1 ? a_.schedule.heads : 1;
#pragma unroll 1
    for (; member_ != end_; ++member_) {
      const int batch_index = member_ / heads;
      corner_ = {Spec::kSharesBias ? __ldg(a_.sharers + batch_index) : batch_index, tile_.query,
                 int(tile_.head + member_ % heads)};
      if (find_step(step_, a_.schedule, corner_, tile_.key)) return;
    }
  }

  const BiasGradientArguments& a_;
  Position tile_;
  u32 member_, end_;
  Corner corner_;
  Step step_;
};

// Starts the next member's loads, and advances `sharers` past it.
DEVICE void load_member(const BiasGradientArguments& a, Shared& shared, Sharers& sharers,
                        u32 pipe_index, u32 steps) {
  const Corner rows = sharers.corner();
  const Step step = sharers.step();
  sharers.advance();
  shared.survivors.ask(steps, rows, step);
  const Corner columns = keys_for(a.schedule, rows, step.column, a.group);
  const u32 stage = shared.members.acquire(pipe_index);
  Member& note = shared.members.notes[stage];
  Barrier& done = shared.members.full[stage];
  auto& tokens = shared.tokens[stage];
  note.task = {rows, 1, band_of(a.schedule, rows.batch)};
  note.step = step, note.is_last = sharers.is_done();
  const int mask_bytes = note.mask.load(a.schedule, rows, step, done);
  done.arrive_expecting(sizeof(tokens) + mask_bytes);
  tokens.query.load(a.query, rows, done), tokens.key.load(a.key, columns, done);
  tokens.d_out.load(a.d_out, rows, done), tokens.value.load(a.value, columns, done);
}

// Adds one member's dS. Nothing here sums over tokens, so padding need not be cleared.
DEVICE void add_member(float (&sums)[kColumns / 2], const BiasGradientArguments& a, Shared& shared,
                       u32 bias_index, u32 pipe_index, u32 steps, int warp) {
  const Member& note = shared.members.notes[pipe_index % Spec::kStages];
  const auto& tokens = shared.tokens[pipe_index % Spec::kStages];
  const Corner corner = note.task.corner;
  const Step step = note.step;
  const Scores tile(a.scores, a.schedule, corner, warp, step);
  TileMask<true> mask(a.schedule, note.task, warp);
  StationaryStats stats;
  stats.read(a.stats + u64(corner.batch * a.schedule.heads + corner.head) * a.query_tiles,
             corner.token + warp * kWarpRows, a.schedule.band.rows);
  mask.look_ahead(step, note.mask, corner.head);
  Kept kept = mask.is_full(step) ? Kept{} : mask.kept(step, note.mask);
  const Kept survivors = shared.survivors.take(steps, a.scores.dropout, corner, warp, step);
  const Scales of_qk(a.scales.query, a.scales.key, a.schedule, corner, warp, step);
  const Scales of_vo(a.scales.d_out, a.scales.value, a.schedule, corner, warp, step);

  float qk[kColumns / 2], d_probs[kColumns / 2];
  mma_fence();
  StationaryRows<kHeadSize, 0>(tokens.query, warp).start_gemm(qk, tokens.key);
  StationaryRows<kValueSize, 0>(tokens.d_out, warp).start_gemm(d_probs, tokens.value);
  const u32 bias_stage = shared.bias.wait(bias_index);
  mma_wait<0>();
  pin(qk, d_probs);
  shared.members.release(pipe_index);
  of_qk.apply(qk), of_vo.apply(d_probs);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (stats.lse.values[half] == infinity()) kept.bits[half] = 0;
  }
  tile.modify(qk, bias_stage, [&](int i, const Modified& x) {
    const float prob = fast_exp2((x.value - stats.offset(i)) * kLog2E - stats.lse(i));
    const float factor = centred(d_probs[i], stats.delta(i), a.scores.dropout, survivors(i));
    if (kept(i)) sums[i] = fmaf(prob, factor, sums[i]);
  });
}

// Rounds and stores a tile. Neighbouring lanes trade, so that each has four adjacent columns.
DEVICE void store(const float (&sums)[kColumns / 2], const BiasGradientArguments& a, Position tile,
                  int warp) {
  const Grid<Result>& result = a.result;
  const float unit = gradient_unit(a.stats);
  struct alignas(4 * sizeof(Result)) Four {
    Result entries[4];
  };
  const bool is_odd = lane_index() % 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile.query + warp * kWarpRows + lane_row(half);
    Result* const to = result.at(tile.batch, tile.head, row, 0);
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      const int column = tile.key + 16 * k + 8 * is_odd + (lane_index() & 2) * 2;
      Four four;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float left = sums[8 * k + 2 * half + j] * unit;
        const float right = sums[8 * k + 4 + 2 * half + j] * unit;
        const float theirs = __shfl_xor_sync(kWholeWarp, is_odd ? left : right, 1);
        narrow(four.entries[j], is_odd ? theirs : left);
        narrow(four.entries[2 + j], is_odd ? right : theirs);
      }
      if (row >= result.rows || column >= result.columns) continue;
      if (Spec::kBiasIsAligned && sizeof(BiasElement) <= 4) {
        *reinterpret_cast<Four*>(to + column) = four;
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (column + j < result.columns) to[column + j] = four.entries[j];
        }
      }
    }
  }
}
