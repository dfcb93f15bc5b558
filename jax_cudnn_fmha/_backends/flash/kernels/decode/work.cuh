// The decode kernel's stream-K schedule.
//
// A sequence's rows are its queries times the query heads of a group, so that those share one
// reading of K and V. A packed tile is a tile of such rows for one key head. A work tile is
// `blocks_per_split` neighbouring packed tiles, and as many blocks go through its keys side by
// side. They then read neighbouring heads of the same tokens, which keeps DRAM pages open, or share
// one head's keys in the L2 cache.
//
// The steps of all work tiles lie on one line, which is cut into equal splits, one for each such
// set of blocks. So the work is even whatever the lengths, and only a work tile that spans several
// splits needs merging.
#pragma once

#include "scheduler/band.cuh"

struct WorkTile {
  Band band;  // With the queries as rows.
  // The sequence's tokens within its batch entry, padding included.
  int sequence, first_token, tokens;
  int first_packed_tile, row_tiles;
  // Its tiles of keys. Under a mask, `first_tile` counts in the sequence's list of tiles.
  int first_tile, steps;
};

// Where a split starts. It ends where the next one starts.
struct Split {
  int work_tile, step;
  // If this split starts a work tile that it does not finish: how many later splits hold partial
  // results for it.
  int later_splits;
};
