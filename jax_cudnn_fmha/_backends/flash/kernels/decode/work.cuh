// How the work on KV caches is laid out for the blocks.
//
// A sequence's rows are its queries times the query heads of a group, so that those share one
// reading of the keys. A unit is a tile of such rows for one key head. A few neighbouring units
// form a bundle, and as many blocks, a team, go through its keys side by side. They then read
// neighbouring heads of the same tokens, or share one head's keys in the L2 cache.
//
// All bundles' steps lie on one line, which is cut into equal parts for the teams. So the work is
// even whatever the lengths, and only a bundle that is cut needs merging.
#pragma once

#include "scheduler/band.cuh"

struct WorkTile {
  Band band;  // With the queries as rows.
  // Which of an example's tokens the sequence owns, padding included.
  int sequence, first_token, tokens;
  int first_packed_tile, row_tiles;
  // Under a mask, the first counts in the sequence's list of tiles.
  int first_tile, steps;
};

// Where a team starts.
struct Split {
  int work_tile, step;
  // If its last bundle starts with it and goes on, among how many of the next teams.
  int later_splits;
};
