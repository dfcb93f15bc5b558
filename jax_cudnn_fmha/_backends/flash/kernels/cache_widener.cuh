// Loads pages of 8 bits, and widens them to the query's dtype, which is exact.
//
// Each thread of the producer copies its own bytes to shared memory, and some loads later widens
// them into the consumers' slots. So the raw slots need no barriers, and pages may have any size.
#pragma once

#include "cache_loader.cuh"

constexpr int kRawStages = Variant::kRawStages;
constexpr int kProducerThreads = 32 * kProducerWarps;
// Four threads share a row of a panel.
constexpr int kRoundRows = kProducerThreads / 4, kRowRounds = ceil_div(kColumns, kRoundRows);

// [pages, page size, heads, size]
struct RawPools {
  const u8 *key, *value;
  int heads, key_size, value_size;
  int value_columns;  // Fewer than that size if the values are a part of the keys.
};

struct alignas(1024) RawSlot {
  uint4 sixteens[Variant::kRawPanels][kRowRounds][kProducerThreads];
};

template <typename Arguments, typename Shared>
class Widener {
 public:
  DEVICE Widener(const Arguments& a, Shared& shared, int) : a_(a), shared_(shared) {}

  DEVICE bool is_idle() const { return false; }

  DEVICE void load(const Pages& pages, int first, int end) {
    Found next = find(pages, first);
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      const Found found = next;
      next = find(pages, min(step + 1, end - 1));
#pragma unroll 1
      for (int i = 0; i < kLoads; ++i, ++fetched_) {
        widen_oldest();
        shared_.slots.with_load(shared_.rings, 0, i, [&](auto&, auto* slots, Load load) {
          fetch(*slots, load, found, pages.head);
        });
        commit_copies();
      }
    }
  }

  DEVICE void finish() {
#pragma unroll 1
    for (int i = 0; i < kRawStages; ++i, ++fetched_) widen_oldest(), commit_copies();
  }

 private:
  struct Found {
    int column, pages[kRowRounds];
  };

  DEVICE static int row_of(int round) { return round * kRoundRows + threadIdx.x / 4; }

  DEVICE static Found find(const Pages& pages, int step) {
    Found found = {pages.column_of(step)};
#pragma unroll
    for (int i = 0; i < kRowRounds; ++i)
      found.pages[i] = pages.page_of(found.column + row_of(i), 1);
    return found;
  }

  // What is out of reach becomes zeros, so the consumers have no padding to clear.
  template <typename Slot>
  DEVICE void fetch(const Slot&, Load load, const Found& found, int head) {
    const RawPools& pools = a_.pools;
    const u32 stage = fetched_ % kRawStages,
              size = load.is_value ? pools.value_size : pools.key_size;
    const int column = load.column + (load.is_value ? a_.first_column : 0) + threadIdx.x % 4 * 16;
    const int columns = (load.is_value ? pools.value_columns : pools.key_size) - column;
    const u8* const pool = (load.is_value ? pools.value : pools.key) + head * size + column;
    if (threadIdx.x == 0) shared_.raw_columns[stage] = found.column;
#pragma unroll
    for (int i = 0; i < kRowRounds; ++i) {
      const u64 token =
          u64{u32(found.pages[i])} * kPageSize + u32(found.column + row_of(i)) % kPageSize;
      const u8* const from = pool + token * (pools.heads * size);
#pragma unroll
      for (int panel = 0; panel < Slot::kPanels; ++panel) {
        start_copy(shared_address(&shared_.raw[stage].sixteens[panel][i][threadIdx.x]),
                   from + panel * kPanelColumns,
                   found.pages[i] >= 0 && panel * kPanelColumns < columns);
      }
    }
  }

  // That frees its raw slot for the next load.
  DEVICE void widen_oldest() {
    if (fetched_ < kRawStages) return;
    const u32 oldest = fetched_ - kRawStages, raw = oldest % kRawStages;
    wait_for_copies<kWidens ? kRawStages - 1 : 0>();
    const auto fill = [&](auto& ring, auto* slots, Load load) {
      const u32 stage = ring.acquire(load.turn);
      if (threadIdx.x == 0) ring.notes[stage] = {shared_.raw_columns[raw]};
      widen_into(slots[stage], shared_.raw[raw]);
      __syncwarp();
      if (lane_index() == 0) ring.filled[stage].arrive();
    };
    shared_.slots.with_load(shared_.rings, oldest / kLoads, oldest % kLoads, fill);
  }

  template <typename Slot>
  DEVICE static void widen_into(Slot& slot, const RawSlot& raw) {
    const auto widened = [](u32 first, u32 second) {
      const uint2 x = in_float16(first, Variant::Stored{}),
                  y = in_float16(second, Variant::Stored{});
      constexpr Variant::Element kTo{};
      return uint4{exactly(x.x, kTo), exactly(x.y, kTo), exactly(y.x, kTo), exactly(y.y, kTo)};
    };
    // Each load is under way while the one before is widened.
    uint4 next = raw.sixteens[0][0][threadIdx.x];
#pragma unroll
    for (int i = 0; i < Slot::kPanels * kRowRounds; ++i) {
      const uint4 x = next;
      if (i + 1 < Slot::kPanels * kRowRounds) {
        next = raw.sixteens[(i + 1) / kRowRounds][(i + 1) % kRowRounds][threadIdx.x];
      }
      const u32 offset =
          i / kRowRounds * Slot::kPanelBytes + i % kRowRounds * kRoundRows * kRowBytes;
      store_shared(slot.eight(row_of(0), threadIdx.x % 4 * 2) + offset, widened(x.x, x.y));
      store_shared(slot.eight(row_of(0), threadIdx.x % 4 * 2 + 1) + offset, widened(x.z, x.w));
    }
  }

  const Arguments& a_;
  Shared& shared_;
  u32 fetched_ = 0;
};
