// Finds a KV cache's tokens.
#pragma once

#include "decode/rows.cuh"

constexpr bool kIsPaged = Spec::kPageSize > 0;
constexpr int kPageSize = kIsPaged ? Spec::kPageSize : 1;

struct Tables {
  const int* page_table;  // [sequences, table_size]
  const int* tile_lists;  // [sequences, list_size], under a mask. Twice a tile, plus 1 if padded.
  int table_size, list_size;
};

// Where the keys of this block's unit lie. Loaders ask a step ahead, since the tables may be as far
// away as the cache.
class Pages {
 public:
  const int head;

  DEVICE Pages(const Work& work, const Tables& tables, const WorkTile& work_tile)
      : head((work_tile.first_packed_tile + blockIdx.x % work.blocks_per_split) /
             work_tile.row_tiles),
        tables_(tables),
        reach_(work_tile.band),
        sequence_(work_tile.sequence),
        first_tile_(work_tile.first_tile) {}

  DEVICE Step step_of(int step) const {
    if (!kHasTable) return {(first_tile_ + step) * kColumns};
    const u32 entry = __ldg(tables_.tile_lists + u64(sequence_) * tables_.list_size + step);
    return {int(entry / 2 * kColumns), false, short(entry % 2)};
  }

  // Of so many keys that lie together, or -1 if they are out of reach. A dense cache has one
  // page, whose end TMA heeds by itself.
  DEVICE int page_of(int key, int count) const {
    const bool is_in_reach = key + count > reach_.first && key < reach_.end;
    if (!kIsPaged) return is_in_reach || !kIsPortable ? sequence_ : -1;
    const int* const table = tables_.page_table + u64(sequence_) * tables_.table_size;
    return is_in_reach ? __ldg(table + u32(key) / kPageSize) : -1;
  }

 private:
  const Tables& tables_;
  const KeysInReach reach_;
  const int sequence_, first_tile_;
};

struct PoolMaps {
  TensorMap key, value;
};

struct RawPools {
  TokenView<const Spec::Stored> key, value;
};

// A thread's rows of a step's tile, if so many threads copy it by themselves.
template <int kCopiers>
struct CopiedRows {
  // A copy has so many entries, and so many threads share a row of a panel.
  static constexpr int kEntries = 16 / sizeof(Spec::Stored), kLanes = kPanelColumns / kEntries;
  static constexpr int kRoundRows = kCopiers / kLanes, kRounds = ceil_div(kColumns, kRoundRows);

  Step step;
  int pages[kRounds];

  DEVICE static int row(int round) { return round * kRoundRows + threadIdx.x % kCopiers / kLanes; }

  // Of its first entry in a Tile.
  template <typename Slot>
  DEVICE static u32 place(const Slot& slot, int panel, int round, int eight = 0) {
    return slot.eight(row(0), threadIdx.x % kLanes * (kEntries / 8) + eight) +
           panel * Slot::kPanelBytes + round * kRoundRows * kRowBytes;
  }

  // For a copy of 8-bit entries.
  template <typename Slot>
  DEVICE static void store_widened(const Slot& slot, int panel, int round, uint4 x) {
    if constexpr (kEntries == 16) {
      store_shared(place(slot, panel, round), widened<Spec::Element, Spec::Stored>(x.x, x.y));
      store_shared(place(slot, panel, round, 1), widened<Spec::Element, Spec::Stored>(x.z, x.w));
    }
  }

  DEVICE CopiedRows(const Pages& given, int index) : step(given.step_of(index)) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) pages[i] = given.page_of(step.column + row(i), 1);
  }

  // To `to(panel, round)`. What is out of reach becomes zeros, so there is no padding to clear.
  template <int kPanels, typename To>
  DEVICE void copy(const RawPools& pools, bool is_value, int head, int first_entry, To to) const {
    const auto& pool = is_value ? pools.value : pools.key;
    const int entry = first_entry + threadIdx.x % kLanes * kEntries;
    const int entries = pool.size - entry;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const u32 key = step.column + row(i);
      const auto* const from =
          pool.row({pages[i], int(kIsPaged ? key % kPageSize : key), head}) + entry;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        start_copy(to(panel, i), from + panel * kPanelColumns,
                   pages[i] >= 0 && panel * kPanelColumns < entries);
      }
    }
  }
};
