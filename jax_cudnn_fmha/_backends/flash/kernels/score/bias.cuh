// How a warp reads its entries of the bias, in the user's dtype and layout.
//
// On Hopper, TMA brings whole tiles if the array suits it. Otherwise each thread loads for itself.
#pragma once
#include "mask/block_mask.cuh"
#include "ptx/floats.cuh"
#include "scheduler/schedule.cuh"

using BiasElement = Spec::BiasElement;
constexpr bool kHasBias = Spec::kHasBias;
constexpr int kBiasStages = Spec::kBiasStages;
using BiasMap = Either<(kBiasStages > 0), TensorMap, const void*>;

// A bias tile's rows are queries, whichever side is stationary. Tile counts columns of two bytes.
constexpr int kBiasPanelKeys = kRowBytes / sizeof(BiasElement);
using BiasTile = Tile<kIsKeyStationary ? kColumns : kRows,
                      (kIsKeyStationary ? kRows : kColumns) * sizeof(BiasElement) / 2>;

DEVICE BiasTile& bias_slot(u32 stage) {
  char* const end = shared_memory() + Spec::kSharedBytes;
  return (reinterpret_cast<BiasTile*>(end) - kBiasStages)[stage];
}

// Turns a position's batch index and head into those of the bias matrix that it reads.
DEVICE Position in_bias(const Schedule& s, const Grid<const BiasElement>& bias, Position at) {
  const int copy = Spec::kSharesBias ? __ldg(s.bias_copies + at.batch) : at.batch;
  return {min(copy, bias.batch - 1), min(at.head, bias.heads - 1), at.query, at.key};
}

template <int kStages = kBiasStages>
struct BiasRing : Ring<char, kStages> {
  static constexpr int kSlotBytes = kStages * sizeof(BiasTile);

  // Loads one tile. The map is of [B, N, T, S], so the Corner has (batch, head, query).
  DEVICE void load(u32 pipe_index, const OpaqueMap& map, Position at) {
    const u32 stage = this->acquire(pipe_index);
    this->full[stage].arrive_expecting(sizeof(BiasTile));
#pragma unroll
    for (int i = 0; i < BiasTile::kPanels; ++i) {
      tma_load(shared_address(bias_slot(stage).panels[i]), map, {at.batch, at.head, at.query},
               at.key + i * kBiasPanelKeys, this->full[stage]);
    }
  }
};

template <>
struct BiasRing<0> {
  static constexpr int kSlotBytes = 0;

  DEVICE void init() {}
  DEVICE void load(u32, const void*, Position) {}
  DEVICE u32 wait(u32) { return 0; }
  DEVICE void release(u32) {}
};

// The swizzled address of one entry of the tile.
DEVICE const char* in_tile(const BiasTile& tile, u32 query, u32 key) {
  const u32 byte = key % kBiasPanelKeys * sizeof(BiasElement);
  return tile.panels[key / kBiasPanelKeys] + query * kRowBytes + (byte ^ query % 8 * 16);
}

// Reads a thread's eight entries of the k-th 16 streamed columns, in accumulator order.
template <typename Element>
DEVICE void read_bias(float (&x)[8], const BiasTile& tile, int warp, int k, Element element) {
  const u32 lane = lane_index(), row = warp * kWarpRows, column = 16 * k;
  if constexpr (sizeof(Element) == 2) {
    u32 pairs[4];
    if (kIsKeyStationary) {
      const char* const from = in_tile(tile, column + lane / 16 * 8 + lane % 8, row + (lane & 8));
      load_transposed_matrices(shared_address(from), pairs);
    } else {
      load_matrices(shared_address(in_tile(tile, row + lane % 16, column + lane / 16 * 8)), pairs);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack(pairs[i], element);
      x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const u32 stationary = row + lane_row(half_of(i)),
                streamed = column + lane_column() + column_step(i);
      if (kIsKeyStationary) {
        x[i] = *reinterpret_cast<const float*>(in_tile(tile, streamed, stationary));
        x[i + 1] = *reinterpret_cast<const float*>(in_tile(tile, streamed + 1, stationary));
      } else {
        const float2 pair = *reinterpret_cast<const float2*>(in_tile(tile, stationary, streamed));
        x[i] = pair.x, x[i + 1] = pair.y;
      }
    }
  }
}

// Loads one entry from global memory. Past the array's end, it repeats the last entry.
DEVICE float load_bias(const Grid<const BiasElement>& bias, Position matrix, Position at) {
  const int query = Spec::kBiasByQuery ? at.query : 0, key = Spec::kBiasByKey ? at.key : 0;
  using Bits = Spec::BiasBits;
  const auto* const entry = bias.at(matrix.batch, matrix.head, query, key);
  return widen(bit_cast<BiasElement>(__ldg(reinterpret_cast<const Bits*>(entry))));
}
