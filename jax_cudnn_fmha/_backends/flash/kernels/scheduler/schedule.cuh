// The tile scheduler: a thread block's stationary tiles, and the streamed tiles that each meets.
//
// A task is one work tile: a stationary tile of one head, with its steps. A piece is what a block
// takes at once: one task, or two if it is folded. On Hopper, one persistent block on each SM takes
// pieces from an atomic counter. A portable block has a single piece.
//
// Blocks wait for each other only at dQ's semaphore, and only for an earlier piece. A running block
// has taken that, so there is no deadlock.
#pragma once
#include "common/pipeline.cuh"
#include "mask/block_mask.cuh"
#include "scheduler/band.cuh"

constexpr bool kIsKeyStationary = Spec::kIsKeyStationary;
constexpr bool kHasBands = Spec::kHasBands, kHasIds = Spec::kHasIds;
constexpr bool kHasBits = Spec::kHasBits, kHasMaskMod = Spec::kHasMaskMod;
constexpr bool kMasksByHead = Spec::kMasksByHead, kHasRealKeys = Spec::kHasRealKeys;
// Whether a table names the tiles to visit. TileBits have a bit for each streamed query head with
// kWalksHeads, and otherwise one for all of them. In long rows they start at a Span, and with ids
// alone that Span is the whole table.
constexpr bool kHasTable = kHasIds || kHasBits || kHasMaskMod, kHasSpans = Spec::kHasSpans;
constexpr bool kHasTileBits = kHasSpans ? kHasMaskMod : kHasTable;
constexpr bool kWalksHeads = kIsKeyStationary && kMasksByHead;
// Whether a table gives the order of work, and whether it ranks the tasks of each head separately.
constexpr bool kIsRanked = kHasBands || kHasTable;
constexpr bool kRanksHeads = (kHasBits || kHasMaskMod) && (kIsKeyStationary || kMasksByHead);

// Whether streamed tiles start at multiples of their width. Otherwise they end with the band, which
// needs the fewest tiles and loads no padding.
constexpr bool kIsOnGrid = Spec::kIsOnGrid;
constexpr bool kMayLoadPadding = kHasTable || (kIsOnGrid && kHasBands);

// A bit for each of 32 streamed tiles: whether it is not empty, whether the ids or a mask hide some
// of it, and whether some of its keys are padding.
struct TileBits {
  u32 visited, mixed, padded;
};

// A row of tiles is empty but for `tiles` tiles from `first` on. With TileBits, that is as many in
// every row. Without, all of those are visited, and all are mixed but for `full_tiles` from
// `first_full` on, which counts from `first`.
struct Span {
  int first, tiles, first_full, full_tiles, has_padding;
};

struct Schedule {
  // Counts the pieces handed out. Without kUsesSemaphore, a block's first piece is its blockIdx.
  u32* taken;
  const Band* bands;  // [B], with kHasBands.
  // With kIsRanked, all rows of tiles in the order in which to take them. With kRanksHeads an entry
  // is twice its row's number, plus 1 if that is folded; or -1 past the last piece.
  const int* ranked;
  // With kHasTable: how many tiles each task visits, and which.
  const int* counts;     // [B, heads or 1, row_tiles]
  const TileBits* bits;  // [B, heads or 1, row_tiles, words]
  const Span* spans;     // [B, row_tiles], with kHasSpans.
  // Segment ids in whole tiles. Padding is -1 in rows and -2 in columns, so it never matches.
  const int *row_ids, *column_ids;
  // [B]: which copy of K and V, and of the bias, a batch entry reads, if some entries share one.
  const int *key_copies, *bias_copies;
  Masks masks;
  Band band;
  int batch, heads, row_tiles, column_tiles;
  // The pieces of one head: one for each row of tiles, or for each two if they are folded.
  int pieces;
  // See by_sections. The last section takes all heads that are left.
  int section_heads, last_section;
  int members;  // The query heads that a key-stationary task streams.
};

// The notes in which the producer tells the consumers of a stationary tile, and of a streamed one.
struct Task {
  Corner corner;
  int steps;  // A negative number ends the block.
  Band band;
  bool is_padded;  // With kHasIds or kHasRealKeys: whether some stationary keys are padding.
};

struct Step {
  int column;
  short is_mixed, is_padded;
};

DEVICE Band band_of(const Schedule& s, int batch_index) {
  return kHasBands ? s.bands[batch_index] : s.band;
}

DEVICE bool is_never_seen(const Masks& masks, int batch_index, int key) {
  return kHasRealKeys && !__ldg(masks.real_keys.at(batch_index, 0, 0, key));
}

DEVICE int key_copy(const Schedule& s, int batch_index) {
  return Spec::kSharesKeys ? __ldg(s.key_copies + batch_index) : batch_index;
}

// The corner of the streamed K and V that a tile of queries meets at `column`.
DEVICE Corner keys_for(const Schedule& s, Corner queries, int column, int group) {
  return {key_copy(s, queries.batch), column, int(u32(queries.head) / group)};
}

// The score of a stationary row, which has the query head, with a streamed column.
DEVICE Position position_of(Corner row, int column) {
  return kIsKeyStationary ? Position{row.batch, row.head, column, row.token}
                          : Position{row.batch, row.head, row.token, column};
}

// A task's row in the tables `counts` and `bits`.
DEVICE u32 row_of(const Schedule& s, Corner corner) {
  const u32 head = kMasksByHead ? corner.batch * s.heads + corner.head : corner.batch;
  return head * s.row_tiles + u32(corner.token) / kRows;
}

DEVICE const Span& span_of(const Schedule& s, Corner corner) {
  return s.spans[u32(corner.batch) * s.row_tiles + u32(corner.token) / kRows];
}

DEVICE short bit_of(const u32& word, u32 tile) { return __ldg(&word) >> tile % 32 & 1; }

// `tile` counts from the span's first.
DEVICE short is_mixed(const Span& span, u32 tile) {
  return tile - __ldg(&span.first_full) >= u32(__ldg(&span.full_tiles));
}

// Fills in the Step of one tile, for a query-stationary kernel that picks its own tiles. Returns
// false if the tile is empty.
DEVICE bool find_step(Step& step, const Schedule& s, Corner corner, int column) {
  step = {column};
  if constexpr (kHasTable) {
    u32 tile = u32(column) / kColumns, tiles = s.column_tiles;
    if constexpr (kHasSpans) {
      const Span& span = span_of(s, corner);
      tile -= __ldg(&span.first), tiles = __ldg(&span.tiles);
      if (tile >= tiles) return false;
      step.is_mixed = is_mixed(span, tile);
      if (!kHasTileBits) return true;
    }
    const TileBits& bits = s.bits[u64{row_of(s, corner)} * ceil_div(tiles, 32) + tile / 32];
    step.is_mixed = bit_of(bits.mixed, tile);
    return bit_of(bits.visited, tile);
  } else {
    const Band band = band_of(s, corner.batch);
    const int bottom = min(corner.token + kRows, band.rows) - 1;
    return corner.token <= bottom && corner.token + band.low < column + kColumns &&
           column <= min(bottom + band.high, band.columns - 1);
  }
}

// The shuffle tells the compiler that loops over the task's steps are warp-uniform.
template <typename Work>
DEVICE Work read_task(Work task) {
  task.steps = __shfl_sync(kWholeWarp, task.steps, 0);
  return task;
}

DEVICE Corner corner_of(const Task& task, int warp) {
  return {task.corner.batch, task.corner.token + warp * kWarpRows, task.corner.head};
}

struct Piece {
  int batch, head;
  int rank;  // Rank 0 has the most work. A negative one has none, nor have later pieces.
  bool is_folded;
};

// The static order of work. Heads, counted through the batch, go in sections that share the L2
// cache. Within a section, long rows come first, so that short ones fill the gaps. With
// kGoesByHead, batch entries that share a bias are neighbours.
DEVICE Piece by_sections(const Schedule& s, u32 index) {
  const u32 section = min(index / u32(s.section_heads * s.pieces), u32(s.last_section));
  const u32 first_head = section * s.section_heads, within = index - first_head * s.pieces;
  const u32 size = section == s.last_section ? s.batch * s.heads - first_head : s.section_heads;
  const u32 head = first_head + within % size;
  const bool is_folded = kIsKeyStationary && !kUsesSemaphore && s.pieces < s.row_tiles;
  if (Spec::kGoesByHead) {
    return {int(head % s.batch), int(head / s.batch), int(within / size), is_folded};
  }
  return {int(head / s.heads), int(head % s.heads), int(within / size), is_folded};
}

// The order of work from the table `ranked`. The piece's rank is then the row of tiles itself.
DEVICE Piece by_ranking(const Schedule& s, u32 index) {
  if (kRanksHeads) {
    const int entry = __ldg(s.ranked + index);
    const u32 row = u32(entry) / 2, head = row / s.pieces;
    return {int(head / s.heads), int(head % s.heads), entry < 0 ? -1 : int(row % s.pieces),
            kIsKeyStationary && entry % 2 == 1};
  }
  // Neighbouring rows of one head share most of their columns in the L2 cache. So a head goes
  // through this many rows before the next head does.
  constexpr u32 kRun = 16;
  const u32 first = index / (kRun * s.heads) * kRun, within = index - first * s.heads;
  const u32 size = min(s.batch * s.pieces - first, kRun);
  const u32 row = __ldg(s.ranked + first + within % size);
  return {int(row / s.pieces), int(within / size), int(row % s.pieces)};
}

// Iterates over a task's nonempty streamed tiles, from the last to the first unless `upward`.
//
// Q, dO and the sums of dQ stay in the L2 cache only for a few steps. So key-stationary blocks keep
// to the same queries: in a window, each starts where its neighbours do, and wraps around.
class Walk {
 public:
  DEVICE Walk(const Schedule& s, const Band& band, Corner corner, bool upward)
      : bits_(s.bits), direction_(upward ? 1 : -1), members_(kWalksHeads ? s.members : 1) {
    const int end = min(corner.token + kRows, band.rows);
    const int first = max(corner.token + band.low, 0);
    const int last = min(end - 1 + band.high, band.columns - 1);
    if (!kIsOnGrid) origin_ = int(u32(last) % kColumns) + 1 - kColumns;
    first_ = u32(first - origin_) / kColumns, last_ = u32(last - origin_) / kColumns;
    count_ = corner.token < end && first <= last ? last_ - first_ + 1 : 0;
    if (kHasSpans) {
      span_ = &span_of(s, corner);
      origin_ = __ldg(&span_->first) * kColumns, first_ = 0, last_ = __ldg(&span_->tiles) - 1;
    }
    tile_ = upward ? first_ : last_;
    if (kRotates && !upward && count_ > 0) rotate(s, band);
    if (kWalksHeads) {
      first_ *= members_, last_ = (last_ + 1) * members_ - 1;
      tile_ = upward ? first_ : last_;
    }
    if (kHasTable) {
      const u32 row = row_of(s, corner);
      const int words = ceil_div(kHasSpans ? last_ + 1 : s.column_tiles * members_, 32);
      // Beside ids, the producer spills least with an index of 32 bits, and else with a pointer.
      if (kHasIds) first_word_ = row * words;
      if (!kHasIds) bits_ += u64{row} * words;
      count_ = __ldg(s.counts + row);
    }
  }

  DEVICE int count() const { return count_; }

  // Call it at most `count()` times.
  DEVICE Step next() {
    if (kRotates && tile_ < first_) tile_ = last_;
    if (kHasTileBits) skip_empty_tiles();
    const int tile = tile_;
    tile_ += direction_;
    if (!kHasTable) return {origin_ + tile * kColumns};
    const int column = origin_ + int(u32(tile) / members_) * kColumns;
    if (!kHasTileBits) {
      const short mixed = is_mixed(*span_, tile);
      return {column, mixed, short(mixed & __ldg(&span_->has_padding))};
    }
    const TileBits& bits = bits_at(tile);
    return {column, bit_of(bits.mixed, tile), bit_of(bits.padded, tile)};
  }

  // The query head, among the schedule's members, of the last step. It is 0 without kWalksHeads.
  DEVICE int member() const { return u32(tile_ - direction_) % members_; }

 private:
  static constexpr bool kRotates = kIsKeyStationary && !kWalksHeads && !kHasSpans;

  DEVICE const TileBits& bits_at(u32 tile) const { return bits_[first_word_ + tile / 32]; }

  DEVICE void rotate(const Schedule& s, const Band& band) {
    const u32 offset = u32(band.low % kColumns + kColumns) % kColumns;
    const u32 period = (kRows + band.high - band.low + offset + kColumns - 1) / kColumns;
    const int back = period - u32(s.column_tiles - 1 - last_) % period;
    if (back < count_) tile_ -= back;
  }

  DEVICE void skip_empty_tiles() {
    for (u32 word; kIsKeyStationary && kRanksHeads && direction_ > 0;) {
      word = __ldg(&bits_at(tile_).visited) >> (tile_ & 31);
      tile_ += word == 0 ? 32 - (tile_ & 31) : __ffs(word) - 1;
      if (word != 0) return;
    }
    for (u32 word; true;) {
      word = __ldg(&bits_at(tile_).visited) << (31 - (tile_ & 31));
      tile_ -= word == 0 ? (tile_ & 31) + 1 : __clz(word);
      if (word != 0) return;
      if (kRotates && tile_ < first_) tile_ = last_;
    }
  }

  const TileBits* bits_;
  u32 first_word_ = 0;
  const Span* span_;
  const int direction_, members_;
  int origin_ = 0, first_, last_, count_, tile_;
};

// Calls `visit(task, walk)` for each task that this block gets.
//
// Folding serves causal masks. A folded piece takes a short row from the last query down, and then
// the matching long row from the diagonal up, so all pieces take equally long and stay in step.
template <typename Visit>
DEVICE void for_each_task(const Schedule& s, Visit visit) {
  const u32 total = s.batch * s.heads * s.pieces;
  const u32 given = kUsesSemaphore ? 0 : gridDim.x;
  const auto take = [&] { return given + atomicAdd(s.taken, 1); };
  bool is_second = false;
#pragma unroll 1
  for (u32 index = kUsesSemaphore ? take() : blockIdx.x; index < total;) {
    const Piece piece = kIsRanked ? by_ranking(s, index) : by_sections(s, index);
    if (kRanksHeads && piece.rank < 0) return;
    const bool from_end = piece.is_folded ? !is_second : !kIsKeyStationary && !kIsRanked;
    const int row_tile = from_end ? s.row_tiles - 1 - piece.rank : piece.rank;
    const Corner corner = {piece.batch, row_tile * kRows, piece.head};
    const Band band = band_of(s, piece.batch);
    Walk walk(s, band, corner, is_second);
    is_second = piece.is_folded && row_tile > piece.rank;
    visit(Task{corner, walk.count(), band}, walk);
    if (!is_second) index = !kIsPortable && total > given ? take() : total;
  }
}

struct ResetArguments {
  u32* taken;
};

// Zeroes the scheduler's counter before a persistent kernel, since a workspace may hold anything.
extern "C" __global__ void flash_reset(const ResetArguments a) { *a.taken = 0; }
