// The mask inside one tile. The main loops know a mask only through TileMask and their Steps.
#pragma once
#include "mask/block_mask.cuh"
#include "scheduler/band.cuh"
#include "scheduler/schedule.cuh"

// Which entries of a tile a thread keeps: a word of bits for each of its two rows.
struct Kept {
  static_assert(kColumns <= 128);
  u32 bits[2] = {~0u, ~0u};

  DEVICE bool operator()(int i) const { return bits[half_of(i)] >> bit_in_half(i) & 1; }
  DEVICE void operator&=(Kept other) { bits[0] &= other.bits[0], bits[1] &= other.bits[1]; }

  // Sets the bits of the i-th 64 columns from a word of MaskBlockBits.
  DEVICE void add_mask_block(u32 i, u32 word) {
    bits[0] |= (word & 0xFFFF) << 16 * i, bits[1] |= word >> 16 << 16 * i;
  }

  // One row's bits for the columns from `first` to `last`, in a tile that starts at `column`.
  DEVICE static u32 between(int first, int last, int column) {
    const int origin = column + lane_column();
    return before(last + 1 - origin) & ~before(first - origin);
  }

 private:
  // The bits of a thread's entries that lie less than `columns` after its first.
  DEVICE static u32 before(int columns) {
    columns = max(columns, 0);
    return __funnelshift_lc(~0u, 0, (columns >> 3) * 2 + min(columns & 7, 2));
  }
};

DEVICE void hide(float (&scores)[kColumns / 2], Kept kept) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) scores[i] = kept(i) ? scores[i] : -infinity();
}

// Zeroes the rows of a step's streamed tiles that `mask` calls padding. See clear_rows.
template <typename Mask, typename... Tiles>
DEVICE void clear_padding(const Mask& mask, const Step& step, Tiles&... tiles) {
  const int row = threadIdx.x % 128;
  if (mask.has_padding(step)) clear_rows(row, mask.is_padding(step, row), tiles...);
}

// How many mask blocks a tile may touch along each side.
constexpr int kRowMaskBlocks = kRows / kMaskBlock,
              kColumnMaskBlocks = kMaskBlock % kColumns == 0 ? 1 : 2;

// A tile's Kept, from `word_in(i)`: this thread's word of the tile's i-th mask block.
template <int kUnrolled, typename Word>
DEVICE Kept from_mask_blocks(Step step, Word word_in) {
  const u32 offset = kColumns % kMaskBlock == 0 ? 0 : u32(step.column) % kMaskBlock;
  Kept kept = {{0, 0}};
#pragma unroll kUnrolled
  for (u32 i = 0; i < kColumnMaskBlocks && i * kMaskBlock < offset + kColumns; ++i) {
    kept.add_mask_block(i, word_in(i));
  }
  return {{kept.bits[0] >> offset / 4, kept.bits[1] >> offset / 4}};
}

DEVICE const int* row_ids(const Schedule& s, int batch_index) {
  return s.row_ids + u64(batch_index) * s.row_tiles * kRows;
}

DEVICE const int* column_ids(const Schedule& s, int batch_index) {
  return s.column_ids + u64(batch_index) * s.column_tiles * kColumns;
}

template <bool kIsUsed>
struct IdNote {
  alignas(16) int of_rows[kRows], of_columns[kColumns];

  DEVICE int load(const Schedule& s, Corner corner, Step step, Barrier& done) {
    // Counted in tiles, the places fit 32 bits, and the producer's few registers.
    const u32 row = corner.batch * s.row_tiles + u32(corner.token) / kRows;
    const u32 column = corner.batch * s.column_tiles + u32(step.column) / kColumns;
    bulk_load(of_rows, s.row_ids + u64{row} * kRows, done);
    bulk_load(of_columns, s.column_ids + u64{column} * kColumns, done);
    return sizeof(*this);
  }
};

template <>
struct IdNote<false> {
  DEVICE int load(const Schedule&, Corner, Step, Barrier&) { return 0; }
};

template <bool kIsUsed>
struct BlockNote {
  alignas(16) char bits[kHasBits ? kRowMaskBlocks : 1][kColumnMaskBlocks]
                       [kHasBits ? sizeof(MaskBlockBits) : 1];
  i8 kinds[kRowMaskBlocks][kColumnMaskBlocks];

  DEVICE int load(const Masks& masks, Corner corner, Step step, Barrier& done) {
    const int batch = corner.batch, head = corner.head;
#pragma unroll
    for (int i = 0; i < kRowMaskBlocks; ++i) {
#pragma unroll
      for (int j = 0; j < kColumnMaskBlocks; ++j) {
        const int row = u32(corner.token) / kMaskBlock + i,
                  column = u32(step.column) / kMaskBlock + j;
        if (kHasBits) bulk_load(bits[i][j], masks.bits.at(batch, head, row, column), done);
        if (!kHasMaskMod) continue;
        const int query = kIsKeyStationary ? column : row, key = kIsKeyStationary ? row : column;
        const int place = kHasSpans ? max(key - query + masks.kinds.columns / 2, 0) : key;
        kinds[i][j] = __ldg(masks.kinds.at(batch, head, query, place));
      }
    }
    return kHasBits * sizeof(bits);
  }
};

template <>
struct BlockNote<false> {
  DEVICE int load(const Masks&, Corner, Step, Barrier&) { return 0; }
};

// The ids, bits and kinds of a mixed tile. The producer fetches them, so that no consumer waits for
// global memory.
template <typename Ids = IdNote<kHasIds>, typename Blocks = BlockNote<kHasBits || kHasMaskMod>>
struct MaskNote : Ids, Blocks {
  // Returns the bytes that `done` must then expect. `corner` has the query head.
  DEVICE int load(const Schedule& s, Corner corner, Step step, Barrier& done) {
    if (!kHasTable || !step.is_mixed) return 0;
    return Ids::load(s, corner, step, done) + Blocks::load(s.masks, corner, step, done);
  }
};

// The mask of a warp's 16 rows. A full tile costs two comparisons. kHidesPadding also masks rows of
// padding, which matters only where they would reach other rows' results.
template <bool kHidesPadding>
class TileMask {
 public:
  DEVICE TileMask(const Schedule& s, const Task& task, int warp)
      : s_(s),
        band_(kHasBands ? task.band : s.band),
        warp_(warp),
        batch_(task.corner.batch),
        row_(task.corner.token + warp * kWarpRows),
        first_full_(first_seen(row_ + kWarpRows - 1)),
        last_full_(min(last_seen(row_), last_seen(row_ + kWarpRows - 1)) - (kColumns - 1)) {}

  DEVICE int row(int half) const { return row_ + lane_row(half); }

  DEVICE bool is_padding(int row) const {
    return kHasIds ? __ldg(row_ids(s_, batch_) + row) < 0 : kHasBands && row >= band_.rows;
  }

  DEVICE bool is_padding(Step step, int column) const {
    if (column >= kColumns) return false;
    column += step.column;
    if (is_never_seen(s_.masks, batch_, column)) return true;
    return kHasIds ? __ldg(column_ids(s_, batch_) + column) < 0 : column >= band_.columns;
  }

  DEVICE bool has_padding(Step step) const {
    return kMayLoadPadding && (kHasTable ? step.is_padded : step.column + kColumns > band_.columns);
  }

  DEVICE bool is_full(Step step) const {
    return is_inside_band(step) && !(kHasTable && step.is_mixed);
  }

  // Whether the band hides the tile from the whole warpgroup.
  DEVICE bool is_empty(Step step) const {
    const int top = row_ & -kWarpgroupRows, bottom = top + kWarpgroupRows - 1;
    return top >= band_.rows || top + band_.low >= step.column + kColumns ||
           bottom + band_.high < step.column;
  }

  // Evaluates the mask_mod, before a step's GEMMs start. Their results leave no registers for
  // arbitrary code, and a call in it would make ptxas serialise them.
  //
  // A mask_mod has no bits, so each pass evaluates it again in each partial mask block. Where it
  // cuts through most tiles, the same mask as an array is faster: 1.3x for video tiles of 80 tokens
  // on an H200.
  template <typename Note>
  DEVICE void look_ahead(const Step& step, const Note& note, int head) {
    if constexpr (kHasMaskMod) {
      by_mask_mod_ = {};
      if (!step.is_mixed) return;
      by_mask_mod_ = from_mask_blocks<1>(step, [&](u32 i) {
        return mask_mod_word(u32(step.column) / kMaskBlock + i,
                             note.kinds[warp_ / kMaskBlockWarps][i], head);
      });
    }
  }

  template <typename Note>
  DEVICE Kept kept(Step step, const Note& note) const {
    Kept kept;
    if (!kHasTable || !is_inside_band(step)) kept = by_band(step);
    if constexpr (kHasIds) {
      if (step.is_mixed) hide_other_segments(kept, note);
    }
    if constexpr (kHasBits) {
      if (step.is_mixed) {
        kept &= from_mask_blocks<2>(step, [&](u32 i) {
          const MaskBlockBits& mask_block =
              reinterpret_cast<const MaskBlockBits&>(note.bits[warp_ / kMaskBlockWarps][i]);
          return mask_block.words[warp_ % kMaskBlockWarps][lane_index()];
        });
      }
    }
    if (kHasMaskMod) kept &= by_mask_mod_;
    return kept;
  }

 private:
  DEVICE bool is_inside_band(Step step) const {
    return first_full_ <= step.column && step.column <= last_full_;
  }

  DEVICE Kept by_band(Step step) const {
    Kept kept;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      kept.bits[half] = Kept::between(first_seen(row(half)), last_seen(row(half)), step.column);
    }
    return kept;
  }

  DEVICE int first_seen(int row) const { return max(row + band_.low, 0); }

  DEVICE int last_seen(int row) const {
    return kHidesPadding && row >= band_.rows ? -1 : min(row + band_.high, band_.columns - 1);
  }

  // Lane i compares the four columns that bit i stands for in a quad, so a ballot gives a whole
  // word. That is repeated for each id among the warp's rows, of which there are few.
  template <typename Note>
  DEVICE void hide_other_segments(Kept& kept, const Note& note) const {
    const int* const of_warp = note.of_rows + warp_ * kWarpRows;
    const int lane = lane_index(), of_rows[] = {of_warp[lane_row(0)], of_warp[lane_row(1)]};
    const int* const ids = note.of_columns + min(lane / 2 * 8, kColumns - 8) + lane % 2;
    const int of_columns[] = {ids[0], ids[2], ids[4], ids[6]};
    const int own = lane % 2 ? of_rows[1] : of_rows[0];
    u32 pending = kWholeWarp;
#pragma unroll 1
    do {
      const int id = __shfl_sync(kWholeWarp, own, 31 - __clz(pending));
      u32 equal = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 word = __ballot_sync(kWholeWarp, of_columns[i] == id);
        if (i == lane % 4) equal = word;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (of_rows[half] == id) kept.bits[half] &= equal;
      }
      pending &= __ballot_sync(kWholeWarp, own != id);
    } while (pending != 0);
  }

  // The terms end with the last mask block, so nothing may be evaluated beyond it.
  DEVICE u32 mask_mod_word(u32 mask_block, i8 kind, int head) const {
    const int column = mask_block * kMaskBlock;
    if (row_ >= band_.rows || column >= band_.columns) return 0;
    if (kind != kPartial) return kind == kFull ? ~0u : 0;
    return word_of([&](int stationary, int streamed) {
      return mask_mod(s_.masks.terms,
                      position_of({batch_, row_ + stationary, head}, column + streamed));
    });
  }

  const Schedule& s_;
  const Band band_;
  const int warp_, batch_, row_, first_full_, last_full_;
  Kept by_mask_mod_;
};
