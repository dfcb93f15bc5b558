// Which rows a block takes, which tiles of them it visits, and what is hidden inside a tile.
//
// Rows are queries in the forward pass and keys in the backward pass. The main loops know a mask
// only through TileSchedule and TileMask.
#pragma once

#include "tile.cuh"

// One tile of rows of one head. Rank 0 has the most work.
struct Work {
  int batch, head, rank;
};

// Numbers all work. Heads, counted through the batch, go in sections that share the L2 cache.
// Within a section, long rows come first, so that short ones fill the gaps.
struct WorkOrder {
  int batch, heads, tiles;
  // The last section takes all heads that are left.
  int section_heads, last_section;

  DEVICE int count() const { return batch * heads * tiles; }

  DEVICE Work operator[](u32 index) const {
    const u32 section = min(index / u32(section_heads * tiles), u32(last_section));
    const u32 first_head = section * section_heads, within = index - first_head * tiles;
    const u32 size = section == last_section ? batch * heads - first_head : section_heads;
    const u32 head = first_head + within % size;
    return {int(head / heads), int(head % heads), int(within / size)};
  }
};

// Row r sees the columns from r + low to r + high, of those that exist.
struct Band {
  int rows, columns, low, high;
};

// The tiles that are not empty, from the last to the first. If all are, it has one that the mask
// then hides, so that no main loop needs a second way out.
template <int kRows, int kColumns>
class TileSchedule {
 public:
  DEVICE TileSchedule(const Band& band, int row) {
    const auto tile_of = [&](int column) {
      return u32(max(min(column, band.columns - 1), 0)) / kColumns;
    };
    last_ = tile_of(min(row + kRows, band.rows) - 1 + band.high);
    count_ = last_ - tile_of(row + band.low) + 1;
  }

  DEVICE int count() const { return count_; }
  DEVICE int column(int step) const { return (last_ - step) * kColumns; }

 private:
  int last_, count_;
};

// For a warp's 16 rows. A full tile costs two comparisons, and a partial one takes the predicate.
// Rows past the end hold zeros, and need hiding only where they would reach other rows' results.
template <int kColumns, bool kHidesMissingRows>
class TileMask {
 public:
  // Whether a thread's entry i of one tile is kept.
  struct Predicate {
    int first[2], last[2];

    DEVICE bool operator()(int i) const {
      return first[half_of(i)] <= column_step(i) && column_step(i) <= last[half_of(i)];
    }
  };

  DEVICE TileMask(const Band& band, int row)
      : band_(band),
        row_(row),
        first_full_(row + kWarpRows - 1 + band.low),
        last_full_(min(last_seen(row), last_seen(row + kWarpRows - 1)) - (kColumns - 1)) {}

  DEVICE bool is_full(int column) const { return first_full_ <= column && column <= last_full_; }

  DEVICE Predicate predicate(int column) const {
    const int origin = column + lane_column(), upper = row_ + lane_row(0), lower = upper + 8;
    return {{upper + band_.low - origin, lower + band_.low - origin},
            {last_seen(upper) - origin, last_seen(lower) - origin}};
  }

 private:
  DEVICE int last_seen(int row) const {
    return kHidesMissingRows && row >= band_.rows ? -1 : min(row + band_.high, band_.columns - 1);
  }

  const Band& band_;
  int row_, first_full_, last_full_;
};
