// What the prepare and finish kernels share: a block of each takes one tile of queries of one head.
#pragma once
#include "passes/row_stats.cuh"

// The grid. Neighbouring blocks take neighbouring heads, which lie side by side in memory.
struct QueryBlocks {
  int tokens, heads, tiles;

  DEVICE u32 head() const { return blockIdx.x % heads; }
  DEVICE u32 tile() const { return blockIdx.x / heads % tiles; }
  DEVICE u32 batch() const { return blockIdx.x / heads / tiles; }
  DEVICE u32 in_workspace() const { return (batch() * heads + head()) * tiles + tile(); }
  DEVICE int first_token() const { return tile() * kQueries; }
  DEVICE Corner corner(int token) const { return {int(batch()), token, int(head())}; }

  // A token's index in an array [B, N, T].
  DEVICE u64 in_stats(int token) const { return u64{batch() * heads + head()} * tokens + token; }
};

// A row as runs of eight entries.
template <typename Eight, typename T>
DEVICE Eight* eights(const TokenView<T>& view, Corner at) {
  static_assert(sizeof(Eight) == 8 * sizeof(T));
  return reinterpret_cast<Eight*>(view.row(at));
}
