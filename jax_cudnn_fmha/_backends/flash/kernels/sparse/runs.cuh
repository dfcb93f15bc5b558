// The schedule of the kernels that go by keys.
//
// _core/token_lists.py lists the queries that chose each block of keys. Each entry of a list stands
// for kPackedHeads rows, one for each query head that shares its keys and its choice. A run is a
// range of a list's rows that all chose one block. schedule/runs.py cuts the lists into runs.
#pragma once
#include "common/operands.cuh"
#include "scheduler/schedule.cuh"

constexpr int kBlockSize = Spec::kBlockSize, kChosen = Spec::kChosen;
constexpr int kPackedHeads = Spec::kPackedHeads;
// A tile's queries and keys, and the tiles of keys in a block.
constexpr int kTileQueries = kIsKeyStationary ? kColumns : kRows;
constexpr int kTileKeys = kIsKeyStationary ? kRows : kColumns;
constexpr int kKeyTiles = ceil_div(kBlockSize, kTileKeys);

struct Run {
  // With queries as rows. Its columns end with the block, or earlier with the keys' length.
  Band band;
  int batch, key_head, first_key;
  int block_id;  // The segment id that all of the block's keys have, or one that no query has.
  int list, first_token, first_head;
  int first_row, end_row;  // The first run that has no rows ends the schedule.
  int first_partial;       // Where the list's entries start in sparse/partials.cuh.
};

// A gathered tile of queries that meets its block's keys, or a tile of keys that meets a run.
struct RunTask {
  Corner corner;  // Of the first key.
  int steps;      // A negative number ends the block.
  int slot, first_row;
};

// The runs that a thread block is working on. They start its shared memory, since a load from
// global memory would queue behind the epilogue's stores.
struct RunSlots {
  // Consumers may still use a run after they have released its last task.
  static constexpr int kCount = Spec::kStationaryStages + 2;
  Run runs[kCount];
  int key_tiles[kCount];  // Where keys are stationary, which of its block's tiles a piece has.
};

DEVICE RunSlots& run_slots() { return *reinterpret_cast<RunSlots*>(shared_memory()); }
DEVICE const Run& run_of(const RunTask& task) { return run_slots().runs[task.slot]; }

// What a row past the end of its run has for its entry's place in the chunk.
constexpr u32 kNoPlace = ~0u;

struct GatheredRow {
  int token;  // It is negative past the end of the run.
  int head;
  u32 partial;

  DEVICE static GatheredRow of(const Run& run, u32 row, u32 place) {
    const u32 member = row % kPackedHeads;
    return {place == kNoPlace ? -1 : run.first_token + int(place / kChosen),
            run.first_head + int(member), (run.first_partial + place) * kPackedHeads + member};
  }
};

// Of its base, only the counter is in use.
struct RunSchedule : Schedule {
  const Run* runs;
  const u32* lists;
  // [B, queries] and [B, keys], with kHasIds. Padding is -1 in the first and -2 in the second.
  const int *query_ids, *key_ids;
  int pieces_in_all, list_length, place_mask, query_heads, queries, keys;

  DEVICE u32 place_of(const Run& run, int row) const {
    const u32* const list = lists + u64(u32(run.list)) * u32(list_length);
    return row < run.end_row ? __ldg(list + u32(row) / kPackedHeads) & place_mask : kNoPlace;
  }

  // A row's index among its batch entry's [T * N], or -1.
  DEVICE int in_batch(GatheredRow row) const {
    return row.token < 0 ? -1 : row.token * query_heads + row.head;
  }

  DEVICE int query_id(int batch_index, int token) const {
    return kHasIds ? __ldg(query_ids + u64(batch_index) * queries + max(token, 0)) : 0;
  }

  DEVICE int key_id(int batch_index, int key) const {
    return kHasIds ? __ldg(key_ids + u64(batch_index) * keys + key) : 0;
  }

  // A tile may reach past its block, into keys that nobody chose.
  DEVICE bool is_padding(const Run& run, int key) const {
    return key >= run.band.columns || key_id(run.batch, key) < 0;
  }

  DEVICE bool may_have_padding(const Run& run, int first_key) const {
    return first_key + kTileKeys > run.band.columns || (kHasIds && run.block_id < 0);
  }
};

// A piece of work is a run, and where keys are stationary, one tile of its block.
constexpr u32 kRunPieces = kIsKeyStationary ? kKeyTiles : 1;

// One warp copies the schedule's index-th piece to a slot.
DEVICE void fetch_piece(const RunSchedule& s, u32 index, int slot) {
  const int* const from = reinterpret_cast<const int*>(s.runs + index / kRunPieces);
  int* const to = reinterpret_cast<int*>(run_slots().runs + slot);
  const int lane = lane_index();
  if (lane < sizeof(Run) / 4) to[lane] = index < s.pieces_in_all ? __ldg(from + lane) : 0;
  if (lane == 0) run_slots().key_tiles[slot] = index % kRunPieces;
}

// Calls `visit(task)` for each task of the piece in a slot. Returns false if the schedule has
// ended.
template <typename Visit>
DEVICE bool visit_piece(int slot, Visit visit) {
  // The shuffles tell the compiler that these can stay in uniform registers, which the producer
  // needs.
  const auto uniform = [](int x) { return __shfl_sync(kWholeWarp, x, 0); };
  const Run& run = run_slots().runs[slot];
  const int first = uniform(run.first_row), end = uniform(run.end_row);
  if (first == end) return false;
  const int first_key = run.first_key + run_slots().key_tiles[slot] * kTileKeys;
  const Corner corner = {uniform(run.batch), uniform(first_key), uniform(run.key_head)};
  if constexpr (kIsKeyStationary) {
    visit(RunTask{corner, ceil_div(end - first, kColumns), slot, first});
  } else {
#pragma unroll 1
    for (int row = first; row < end; row += kRows) visit(RunTask{corner, kKeyTiles, slot, row});
  }
  return true;
}
