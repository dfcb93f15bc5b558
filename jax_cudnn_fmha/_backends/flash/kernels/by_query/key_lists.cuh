// The kernel that lists the keys which a query chose and sees: ascending, and each once.
//
// A block takes one query's entries of one group. It marks their keys in a bitmap, a window of keys
// at a time, and reads them off in order. So the attention kernels need no mask and no page table.
// The includer defines kBlockSize, kPageSize (0 for a dense array), kWindow and kMostInWindow.
#pragma once
#include "ptx/basics.cuh"

constexpr int kListingWarps = 8, kListingThreads = 32 * kListingWarps, kStepKeys = 64;

struct KeyListsArguments {
  const int* indices;              // [lists, count]
  const int *firsts, *ends;        // [B * T]: the range of keys that each query sees.
  const int *query_ids, *key_ids;  // [B * T] and [B, keys], or null.
  const int *sequences, *table;    // [B * T] and [sequences, pages], with kPageSize.
  // [lists, length]: the keys, or their places in the pool. -1 fills the last step.
  int* rows;
  int* counts;
  int count, groups, queries, keys, pages, length;
};

// The sum of x over the block's earlier threads, and that over all of them.
DEVICE int2 prefix_sum(int x, int (&of_warps)[kListingWarps]) {
  int through = x;
#pragma unroll
  for (int shift = 1; shift < 32; shift *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, through, shift);
    if (lane_index() >= shift) through += earlier;
  }
  if (lane_index() == 31) of_warps[threadIdx.x / 32] = through;
  __syncthreads();
  int2 sums = {through - x, 0};
#pragma unroll
  for (int warp = 0; warp < kListingWarps; ++warp) {
    if (warp < threadIdx.x / 32) sums.x += of_warps[warp];
    sums.y += of_warps[warp];
  }
  return sums;
}

// Sets the bits of the chosen keys from `first` up to `end`.
DEVICE void mark(u32* bitmap, const KeyListsArguments& a, u32 query, int first, int end) {
  const int* const entries = a.indices + u64{blockIdx.x} * a.count;
  const int id = a.query_ids ? __ldg(a.query_ids + query) : 0;
#pragma unroll 8
  for (u32 i = threadIdx.x; i < a.count * kBlockSize; i += kListingThreads) {
    const int key = __ldg(entries + i / kBlockSize) * kBlockSize + int(i % kBlockSize);
    if (key < first || key >= end) continue;
    if (a.key_ids && __ldg(a.key_ids + u64{query / a.queries} * a.keys + key) != id) continue;
    atomicOr(bitmap + u32(key - first) / 32, 1u << (key - first) % 32);
  }
}

DEVICE int row_of(const KeyListsArguments& a, u32 query, u32 key) {
  constexpr u32 kSize = kPageSize ? kPageSize : 1;
  if (kPageSize == 0) return key;
  const int* const pages = a.table + u64(__ldg(a.sequences + query)) * a.pages;
  return __ldg(pages + key / kSize) * kSize + key % kSize;
}

extern "C" __global__ void __launch_bounds__(kListingThreads)
    flash_key_lists(const KeyListsArguments a) {
  __shared__ u32 bitmap[kWindow / 32];
  __shared__ unsigned short found[kMostInWindow];
  __shared__ int of_warps[kListingWarps];
  const u32 query = blockIdx.x / a.groups;
  const int end = __ldg(a.ends + query);
  int* const rows = a.rows + u64{blockIdx.x} * a.length;
  int listed = 0;
  for (int first = __ldg(a.firsts + query); first < end; first += kWindow) {
    const int words = ceil_div(min(end - first, kWindow), 32);
    for (int i = threadIdx.x; i < words; i += kListingThreads) bitmap[i] = 0;
    __syncthreads();
    mark(bitmap, a, query, first, min(end, first + kWindow));
    __syncthreads();
    const int each = ceil_div(words, kListingThreads), own = threadIdx.x * each;
    const int own_end = min(own + each, words);
    int bits = 0;
    for (int i = own; i < own_end; ++i) bits += __popc(bitmap[i]);
    auto [place, total] = prefix_sum(bits, of_warps);
    for (int i = own; i < own_end; ++i) {
      for (u32 word = bitmap[i]; word != 0; word &= word - 1)
        found[place++] = 32 * i + __ffs(word) - 1;
    }
    __syncthreads();
#pragma unroll 8
    for (int i = threadIdx.x; i < total; i += kListingThreads)
      rows[listed + i] = row_of(a, query, first + found[i]);
    listed += total;
  }
  if (listed + threadIdx.x < ceil_div(listed, kStepKeys) * kStepKeys)
    rows[listed + threadIdx.x] = -1;
  if (threadIdx.x == 0) a.counts[blockIdx.x] = listed;
}
