// The backward pass for head sizes above 256 goes through the scores in large blocks.
//
// No SM can hold the gradients of a tile's keys, and slices of them would each recompute the
// scores. So wide_probabilities.cuh stores a block's P and dS, and wide_gradients.cuh multiplies
// them. Both skip the empty tiles.
#pragma once

#include "passes/prepare_finish.cuh"
#include "score/scores.cuh"
#include "sm90/block.cuh"

static_assert(kRows == 128 && kColumns == 128);

// A unit is a key head of one example, with `members` of its query heads. Those are counted through
// the batch too. The workspaces are [the block's tiles, 128, 1, 128].
struct Chunk {
  int first_head_group, head_groups, members;
  int first_row_tile, row_tiles, first_column_tile, column_tiles;

  DEVICE u32 heads() const { return head_groups * members; }

  // These take a head, a row of tiles and a column that count from the block's first.
  DEVICE Corner queries(const Schedule& s, u32 head, int row) const {
    head += first_head_group * members;
    return {int(head / s.heads), (first_row_tile + row) * kRows, int(head % s.heads)};
  }

  DEVICE int key(int column) const { return (first_column_tile + column) * kColumns; }

  DEVICE int tile(int head, int row, int column) const {
    return (head * row_tiles + row) * column_tiles + column;
  }
};
