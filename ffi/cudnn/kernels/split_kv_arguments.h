// The arguments and constants of the kernels in split_kv.cuh. The host includes this too.
#pragma once

namespace fmha::cudnn::split_kv {

// cuDNN takes this many keys at a time.
constexpr int kTile = 128;
// A warp holds a head, eight entries to a thread.
constexpr int kLargestHead = 256;

struct Arguments {
  const unsigned short *q, *k, *v;
  const int *q_lengths, *kv_lengths, *first_keys, *page_table;
  unsigned short* o;
  float* stats;

  unsigned short *split_q, *split_o;
  float* split_stats;
  int *split_rows, *split_keys, *split_table;

  // A row at position p sees the keys from p - left to p + right.
  int left, right;
  int batch, queries, keys, heads, kv_heads, k_size, v_size, splits;
  // Query heads for each KV head, and the rows of Q in a split: `group` for each query.
  int group, rows;
  // A dense cache counts as pages too, which overlap: one starts at every token.
  int page_size, page_bits, pool_pages, split_pages;
  int bottom_right;
  float scale, soft_cap;
};

}  // namespace fmha::cudnn::split_kv
