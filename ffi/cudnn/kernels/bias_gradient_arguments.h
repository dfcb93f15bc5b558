// The arguments and constants of the kernel in bias_gradient.cuh. The host includes this too.
#pragma once

namespace fmha::cudnn::bias_gradient {

// A block computes one tile of the result, and each of its two warpgroups half of the rows.
constexpr int kRows = 128, kKeys = 64, kThreads = 256;
// A stage holds this many columns of both operands of a GEMM, and 16 bytes of statistics a row.
constexpr int kColumns = 64, kTokenBytes = 2 * kColumns;
constexpr int kFactorBytes = (kRows + kKeys) * kTokenBytes;
// With a third stage only one block would fit on an SM, and two blocks measured faster.
constexpr int kStages = 2;

struct Shared {
  // A ring of pipeline stages, which TMA fills ahead of their use.
  char stages[kStages][kFactorBytes + 16 * kRows];
  // The bias, and in the end its gradient. The padding spreads rows over the banks.
  float tile[kRows][kKeys + 8];
  unsigned long long filled[kStages];
};

// An array of the scores' shape, with adjacent keys. A stride is 0 where it broadcasts.
struct Scores {
  void* data;
  long long example, head, row;
  int last_key;
};

// A CUtensorMap.
struct alignas(128) TokenMap {
  char opaque[128];
};

struct Arguments {
  TokenMap q, k, v, d_out;
  Scores bias, mask, dropout_mask, d_bias;
  const void* row_stats;
  const int *q_lengths, *kv_lengths;
  int examples, heads, group, queries, keys, k_size, v_size;
  // Partial sum i of dbias adds the examples i, i + example_parts and so on; likewise the heads.
  int example_parts, head_parts;
  // A row at position p sees the keys from p - left to p + right.
  int left, right;
  int bottom_right;
  float scale, dropout_scale;
};

}  // namespace fmha::cudnn::bias_gradient
