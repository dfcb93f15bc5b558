// The CUDA source of the two kernels around cuDNN's pass over pieces. See pieces.h.
#pragma once

namespace fmha {

// Declares its argument here, and keeps its text for the kernels.
#define FMHA_SHARE(...) \
  __VA_ARGS__           \
  inline constexpr char kPieceDeclarations[] = #__VA_ARGS__;

// clang-format off
FMHA_SHARE(
  // cuDNN takes this many keys at a time.
  constexpr int kTile = 128;
  // For one row: its pieces and the keys beside them.
  constexpr int kMostParts = 384;
  constexpr int kRowsPerBlock = 4;

  struct PieceArguments {
    const unsigned short *q, *k, *v;
    const int *q_lengths, *kv_lengths, *first_keys, *page_table;
    unsigned short* o;
    float* stats;

    unsigned short *piece_q, *piece_o;
    float* piece_stats;
    int *piece_rows, *piece_keys, *piece_table;

    // A row at position p sees the keys from p - left to p + right.
    long long left, right;
    int batch, queries, keys, heads, kv_heads, k_size, v_size, pieces;
    // Of a piece: a group's heads for each query.
    int rows;
    // A dense cache counts as pages too, which run on from one example into the next.
    int page_size, pool_pages, piece_pages;
    int bottom_right;
    float scale, soft_cap;
  };
)
// clang-format on
#undef FMHA_SHARE

// Follows those declarations, and one of `kIsFloat16`.
inline constexpr char kPieceKernels[] = R"(
typedef long long int64;

__device__ int64 Clamp(int64 x, int64 low, int64 high) { return max(low, min(x, high)); }
__device__ int64 Divided(unsigned count, unsigned size) { return (count + size - 1) / size; }

struct Example {
  int64 queries, keys, first, origin;
  // The interior, and the keys of each piece of it.
  int64 low, high, step;

  __device__ Example(const PieceArguments& a, int b) {
    queries = a.q_lengths ? Clamp(a.q_lengths[b], 0, a.queries) : a.queries;
    keys = a.kv_lengths ? Clamp(a.kv_lengths[b], 0, a.keys) : a.keys;
    first = a.first_keys ? Clamp(a.first_keys[b], 0, keys) : 0;
    origin = a.bottom_right ? keys - queries : 0;
    // The positions of the first and the last row that see a key.
    const int64 top = max(origin, first - a.right);
    const int64 bottom = min(origin + queries - 1, keys - 1 + a.left);
    const int64 skew = a.page_table ? 0 : 1LL * b * a.keys;
    low = ((skew + Clamp(bottom - a.left, first, keys) + a.page_size - 1) & -a.page_size) - skew;
    high = ((skew + Clamp(top + a.right + 1, 0, keys)) & -a.page_size) - skew;
    if (top > bottom || low >= high) low = high = 0;
    step = Divided(high - low, a.pieces * kTile) * kTile;
  }
};

__device__ int64 Token(const PieceArguments& a, int b, unsigned key) {
  if (!a.page_table) return 1LL * b * a.keys + key;
  const int page = a.page_table[1LL * b * (a.keys / a.page_size) + key / a.page_size];
  return Clamp(page, 0, a.pool_pages - 1) * a.page_size + key % a.page_size;
}

// These kernels may be launched before the one ahead of them ends.
__device__ void AwaitInputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The blocks along x are the pieces of all examples. Those along y share a piece's work.
extern "C" __global__ void fmha_cut_cache(const PieceArguments a) {
  AwaitInputs();
  const int slot = blockIdx.x, b = slot / a.pieces, group = a.heads / a.kv_heads;
  const int thread = blockIdx.y * blockDim.x + threadIdx.x, threads = gridDim.y * blockDim.x;
  const Example example(a, b);
  const int64 start = min(example.low + slot % a.pieces * example.step, example.high);
  const int64 keys = min(example.high - start, example.step);

  if (thread == 0) {
    a.piece_rows[slot] = keys ? a.queries * group : 0;
    a.piece_keys[slot] = keys;
  }
  // cuDNN reads on to the end of a tile, so a page of real tokens fills the rest of the table.
  for (int i = thread; i < a.piece_pages; i += threads) {
    const int offset = i * a.page_size < keys ? i * a.page_size : 0;
    const int64 token = keys ? Token(a, b, start + offset) : 0;
    a.piece_table[1LL * slot * a.piece_pages + i] = token >> (__ffs(a.page_size) - 1);
  }

  // From [T, K, G, D] to [K, T, G, D], 16 bytes at a time.
  const int run = group * a.k_size / 8, count = a.queries * a.kv_heads * run;
  const uint4* from = reinterpret_cast<const uint4*>(a.q) + 1LL * b * count;
  uint4* to = reinterpret_cast<uint4*>(a.piece_q);
  for (int i = thread; keys && i < count; i += threads) {
    const int t = i / run % a.queries, head = i / run / a.queries;
    const int64 task = 1LL * slot * a.kv_heads + head;
    to[task * a.rows * (a.k_size / 8) + t * run + i % run] =
        from[(t * a.kv_heads + head) * run + i % run];
  }
}

__device__ float2 Widened(unsigned pair) {
  float2 wide = make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000));
  if (!kIsFloat16) return wide;
  asm("{.reg .f16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y;}"
      : "=f"(wide.x), "=f"(wide.y) : "r"(pair));
  return wide;
}

__device__ unsigned Narrowed(float x, float y) {
  unsigned pair;
  if (kIsFloat16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(y), "f"(x));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(y), "f"(x));
  return pair;
}

__device__ float Dot(unsigned first, unsigned second) {
  const float2 x = Widened(first), y = Widened(second);
  return x.x * y.x + x.y * y.y;
}

// The edges have long left the cache, and each miss in turn would cost a microsecond.
__device__ void Prefetch(const unsigned short* row, int size) {
  for (int i = 0; i < size; i += 32) asm volatile("prefetch.global.L2 [%0];" :: "l"(row + i));
}

__device__ float Score(const PieceArguments& a, const void* query, const void* key) {
  float sum = 0;
#pragma unroll 8
  for (int i = 0; i < a.k_size / 8; ++i) {
    const uint4 x = static_cast<const uint4*>(query)[i], y = static_cast<const uint4*>(key)[i];
    sum += Dot(x.x, y.x) + Dot(x.y, y.y) + Dot(x.z, y.z) + Dot(x.w, y.w);
  }
  return a.soft_cap ? a.soft_cap * tanhf(sum * a.scale / a.soft_cap) : sum * a.scale;
}

// A warp takes one row. A single key is a part like a piece: its value is the output, and its
// score the logsumexp.
extern "C" __global__ void fmha_merge_pieces(const PieceArguments a) {
  __shared__ float all_weights[kRowsPerBlock][kMostParts];
  __shared__ const unsigned short* all_values[kRowsPerBlock][kMostParts];
  AwaitInputs();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = a.heads / a.kv_heads;
  const int row = blockIdx.x * kRowsPerBlock + warp;
  const int head = row % a.heads, t = row / a.heads % a.queries, b = row / a.heads / a.queries;
  if (b >= a.batch) return;
  float* const weights = all_weights[warp];
  const unsigned short** const values = all_values[warp];

  const Example example(a, b);
  const int64 start = max(example.origin + t - a.left, example.first);
  const int64 stop = t < example.queries ? min(example.origin + t + a.right + 1, example.keys) : 0;
  const bool has_interior = start < stop && example.step;
  const int pieces = has_interior ? Divided(example.high - example.low, example.step) : 0;
  const int before = has_interior ? example.low - start : 0;
  const int64 resume = has_interior ? example.high : start;
  const int parts = pieces + before + max(stop - resume, 0LL);

  const float kNone = __uint_as_float(0xFF800000);
  float peak = kNone, total = 0;
  for (int i = lane; i < parts; i += 32) {
    if (i < pieces) {
      const int64 task = (1LL * b * a.pieces + i) * a.kv_heads + head / group;
      const int64 place = task * a.rows + t * group + head % group;
      weights[i] = a.piece_stats[place];
      values[i] = a.piece_o + place * a.v_size;
    } else {
      const int key = i - pieces + (i - pieces < before ? start : resume - before);
      const int64 place = Token(a, b, key) * a.kv_heads + head / group;
      const unsigned short *query = a.q + 1LL * row * a.k_size, *k = a.k + place * a.k_size;
      values[i] = a.v + place * a.v_size;
      Prefetch(query, a.k_size), Prefetch(k, a.k_size), Prefetch(values[i], a.v_size);
      weights[i] = Score(a, query, k);
    }
    peak = fmaxf(peak, weights[i]);
  }
  for (int i = 16; i; i /= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, i));
  if (peak == kNone) peak = 0;
  for (int i = lane; i < parts; i += 32) total += weights[i] = expf(weights[i] - peak);
  for (int i = 16; i; i /= 2) total += __shfl_xor_sync(~0u, total, i);
  __syncwarp();

  if (lane == 0) a.stats[(1LL * b * a.heads + head) * a.queries + t] = peak + logf(total);
  const float share = total == 0 ? 0 : 1 / total;
  for (int quad = lane; quad < a.v_size / 4; quad += 32) {
    float sums[4] = {};
    // Eight loads at a time, the last eight too.
    for (int first = 0; first < parts; first += 8) {
      uint2 loaded[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        loaded[i] = __ldcg(reinterpret_cast<const uint2*>(values[min(first + i, parts - 1)]) + quad);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (first + i >= parts) break;
        const float2 x = Widened(loaded[i].x), y = Widened(loaded[i].y);
        const float weight = weights[first + i] * share;
        sums[0] += weight * x.x, sums[1] += weight * x.y;
        sums[2] += weight * y.x, sums[3] += weight * y.y;
      }
    }
    reinterpret_cast<uint2*>(a.o + 1LL * row * a.v_size)[quad] =
        make_uint2(Narrowed(sums[0], sums[1]), Narrowed(sums[2], sums[3]));
  }
}
)";

}  // namespace fmha
