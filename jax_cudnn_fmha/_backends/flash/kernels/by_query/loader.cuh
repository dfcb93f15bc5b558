// The producer's loader of chosen keys and values, a panel of 64 keys and 64 columns at a time.
//
// Eight threads share a row of a panel, and each thread has four neighbouring rows. Entries of 8
// bits land in the first half of their 16 bytes, where the same thread then widens and scales them.
#pragma once
#include "by_query/schedule.cuh"

using Stored = Spec::Stored;
constexpr bool kIsNarrow = sizeof(Stored) == 1;
using KeyPanel = Tile<kColumns, kPanelColumns>;

// Keys or values. A scale's row has one entry, and an axis that broadcasts has the stride 0.
template <typename Scale>
struct ChosenMap {
  TokenView<const Stored> entries;
  TokenView<const Scale> scales;
};

using KeyMap = ChosenMap<Spec::KeyScale>;
using ValueMap = ChosenMap<Spec::ValueScale>;

// A producer thread's rows of one step.
class ChosenRows {
 public:
  DEVICE ChosenRows(const ListTask& task, int step)
      : rows_(__ldg(reinterpret_cast<const int4*>(task.rows + step * kColumns) + threadIdx.x / 8)) {
  }

  DEVICE void note(int* rows) const {
    if (threadIdx.x % 8 == 0) reinterpret_cast<int4*>(rows)[threadIdx.x / 8] = rows_;
  }

  // Calls `visit(copy)`, where `copy(panel, column)` starts the loads of one panel of that array.
  template <typename Map, typename Visit>
  DEVICE void from(const Map& map, const ListTask& task, Visit visit) const {
    const Stored* starts[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) starts[i] = map.entries.row(corner(task, i)) + own_column();
    visit([&](KeyPanel& panel, int column) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool is_wanted = row(i) >= 0 && column + own_column() < map.entries.size;
        if (kIsNarrow) start_half_copy(place(panel, i), starts[i] + column, is_wanted);
        if (!kIsNarrow) start_copy(place(panel, i), starts[i] + column, is_wanted);
      }
    });
  }

  // Each row's scale, or 0 where there is no row.
  template <typename Map>
  DEVICE float4 scales(const Map& map, const ListTask& task) const {
    const auto of = [&](int i) {
      return row(i) >= 0 ? widen(*map.scales.row(corner(task, i))) : 0;
    };
    return {of(0), of(1), of(2), of(3)};
  }

  // Call it once this thread's copies have landed.
  template <typename From = Stored>
  DEVICE static void widen_in_place(KeyPanel& panel, float4 scales) {
    const float factors[] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 bytes = load_shared(place(panel, i));
      const uint4 x = widened<Spec::Element, From>(bytes.x, bytes.y);
      const auto scaled = [&](u32 pair) {
        const float2 wide = unpack(pair, Spec::Element{});
        return pack(wide.x * factors[i], wide.y * factors[i]);
      };
      store_shared(place(panel, i), {scaled(x.x), scaled(x.y), scaled(x.z), scaled(x.w)});
    }
  }

 private:
  DEVICE static int own_column() { return threadIdx.x % 8 * 8; }

  DEVICE static u32 place(KeyPanel& panel, int i) {
    return (panel.eight(threadIdx.x / 8 * 4, threadIdx.x % 8) ^ 16 * i) + i * kRowBytes;
  }

  DEVICE int row(int i) const {
    return i == 0 ? rows_.x : i == 1 ? rows_.y : i == 2 ? rows_.z : rows_.w;
  }

  DEVICE Corner corner(const ListTask& task, int i) const {
    constexpr u32 kSize = Spec::kPageSize ? Spec::kPageSize : 1;
    if (Spec::kPageSize == 0) return {task.batch, row(i), task.key_head};
    return {int(row(i) / kSize), int(row(i) % kSize), task.key_head};
  }

  int4 rows_;
};

// Starts the loads of a whole tile.
template <int kSize, typename Map>
DEVICE void gather(Tile<kColumns, kSize>& tile, const Map& map, const ListTask& task,
                   const ChosenRows& rows) {
  rows.from(map, task, [&](auto copy) {
#pragma unroll 1
    for (int i = 0; i < tile.kPanels; ++i)
      copy(reinterpret_cast<KeyPanel*>(&tile)[i], i * kPanelColumns);
  });
}

// Calls `load(rows, step)` for a task's steps, from the step `first` on and around.
template <typename Load>
DEVICE void for_each_step(const ListTask& task, int first, Load load) {
  ChosenRows next(task, first);
#pragma unroll 1
  for (int step = first, left = task.steps(); left > 0; --left) {
    const ChosenRows rows = next;
    const int own = step;
    step = step + 1 == task.steps() ? 0 : step + 1;
    next = ChosenRows(task, step);
    load(rows, own);
  }
}
