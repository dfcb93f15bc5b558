// The backward pass for head sizes above 256 goes through the scores in large chunks.
//
// No SM can hold the gradients of a tile's keys, and slices of them would each recompute the
// scores. So wide_probabilities.cuh stores a chunk's P and dS, and wide_gradients.cuh multiplies
// them with the tokens. That is five GEMMs, as for narrow heads. Both kernels skip the empty tiles.
#pragma once
#include "passes/finish.cuh"
#include "passes/prepare.cuh"
#include "scheduler/schedule.cuh"

static_assert(kRows == 128 && kColumns == 128);

// A range of heads, rows and columns of the scores. A head group is `members` query heads that
// share a key head, and head groups are counted through the batch. The workspaces of P and dS are
// [the chunk's tiles, 128, 1, 128].
struct Chunk {
  int first_head_group, head_groups, members;
  int first_row_tile, row_tiles, first_column_tile, column_tiles;

  DEVICE u32 heads() const { return head_groups * members; }

  // The arguments `head`, `row` and `column` count from the chunk's first, the last two in tiles.
  DEVICE Corner queries(const Schedule& s, u32 head, int row) const {
    head += first_head_group * members;
    return {int(head / s.heads), (first_row_tile + row) * kRows, int(head % s.heads)};
  }

  DEVICE int key(int column) const { return (first_column_tile + column) * kColumns; }

  DEVICE int tile(int head, int row, int column) const {
    return (head * row_tiles + row) * column_tiles + column;
  }
};
