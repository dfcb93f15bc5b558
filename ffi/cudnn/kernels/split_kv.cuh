// The two kernels around cuDNN's split-KV pass, which ../split_kv.h explains. FMHA_FLOAT16 is 0
// or 1.
//
// A long KV cache evicts this code from the GPU's caches, so the code's size costs more time than
// its arithmetic: hence 32-bit indices and no unrolling.
#include "split_kv_arguments.h"

using namespace fmha::cudnn::split_kv;

typedef long long int64;

__device__ int Clamp(int x, int low, int high) { return max(low, min(x, high)); }

struct Example {
  int queries, keys, first, origin;
  // The interior: the keys from `low` up to `high`, which every row sees and cuDNN takes.
  int low, high;

  __device__ Example(const Arguments& a, int b) {
    queries = a.q_lengths ? Clamp(a.q_lengths[b], 0, a.queries) : a.queries;
    keys = a.kv_lengths ? Clamp(a.kv_lengths[b], 0, a.keys) : a.keys;
    first = a.first_keys ? Clamp(a.first_keys[b], 0, keys) : 0;
    origin = a.bottom_right ? keys - queries : 0;
    // The positions of the first and the last row that see a key.
    const int top = max(origin, first - a.right);
    const int bottom = min(origin + queries - 1, keys - 1 + a.left);
    low = Clamp(bottom - a.left, first, keys), high = Clamp(top + a.right + 1, 0, keys);
    // cuDNN reads whole pages. In a dense cache, what lies past the first split is the next one.
    if (a.page_table) low = (low + a.page_size - 1) & -a.page_size;
    const bool has_next = !a.page_table && a.splits > 1 && high - low > kTile;
    if (!has_next) high -= (high - low) & (a.page_size - 1);
    if (top > bottom || low >= high) low = high = 0;
  }
};

__device__ int64 Token(const Arguments& a, int b, int key) {
  if (!a.page_table) return 1LL * b * a.keys + key;
  const int page = a.page_table[1LL * b * (a.keys >> a.page_bits) + (key >> a.page_bits)];
  return 1LL * Clamp(page, 0, a.pool_pages - 1) * a.page_size + (key & (a.page_size - 1));
}

// Under programmatic dependent launch, waits for the kernel ahead and lets the next one start.
__device__ void AwaitInputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The blocks along x are the splits of all examples. Those along y share a split's work.
extern "C" __global__ void fmha_split_cache(const Arguments a) {
  const unsigned slot = blockIdx.x, b = slot / a.splits;
  const unsigned thread = blockIdx.y * blockDim.x + threadIdx.x, threads = gridDim.y * blockDim.x;
  AwaitInputs();
  const Example example(a, b);
  const unsigned all_tiles = a.splits * kTile;
  const int step = (example.high - example.low + all_tiles - 1) / all_tiles * kTile;
  // Splits are counted from the interior's end, so that only the one at its start can be short.
  const int stop = max(example.high - int(slot % a.splits) * step, example.low);
  const int start = max(stop - step, example.low), keys = stop - start;
  if (thread == 0) {
    a.split_rows[slot] = keys ? a.queries * a.group : 0;
    a.split_keys[slot] = keys;
  }

  // cuDNN reads on to the end of a tile, so a page of real tokens fills the rest of the table.
#pragma unroll 1
  for (unsigned i = thread; i < a.split_pages; i += threads) {
    const int offset = i * a.page_size < keys ? i * a.page_size : 0;
    const int64 token = keys ? Token(a, b, start + offset) : 0;
    a.split_table[1LL * slot * a.split_pages + i] = a.page_table ? token >> a.page_bits : token;
  }

  // Copies Q from [T, K, G, D] to [K, T, G, D], 16 bytes at a time.
  const unsigned run = a.group * (a.k_size / 8), count = a.queries * a.kv_heads * run;
#pragma unroll 1
  for (unsigned i = thread; keys && i < count; i += threads) {
    const unsigned t = i / run / a.kv_heads, head = i / run % a.kv_heads;
    const int64 task = 1LL * slot * a.kv_heads + head;
    reinterpret_cast<uint4*>(a.split_q)[task * a.rows * (a.k_size / 8) + t * run + i % run] =
        reinterpret_cast<const uint4*>(a.q)[1LL * b * count + i];
  }
}

// The eight entries of a head that this thread holds.
struct Eight {
  unsigned pairs[4];

  __device__ Eight(const unsigned short* heads, int64 head, int size) {
    const uint4* const from = reinterpret_cast<const uint4*>(heads + head * size);
    const uint4 x = 8 * threadIdx.x < size ? from[threadIdx.x] : uint4{};
    pairs[0] = x.x, pairs[1] = x.y, pairs[2] = x.z, pairs[3] = x.w;
  }

  __device__ float operator[](int i) const {
    const unsigned short bits = pairs[i / 2] >> i % 2 * 16;
    float wide = __uint_as_float(unsigned(bits) << 16);
    if (FMHA_FLOAT16) asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
  }
};

__device__ unsigned short Narrowed(float x) {
  unsigned short bits;
  if (FMHA_FLOAT16)
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  else
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ float Score(const Arguments& a, const Eight& query, const Eight& key) {
  float sum = 0;
  for (int i = 0; i < 8; ++i) sum += query[i] * key[i];
  for (int i = 16; i; i /= 2) sum += __shfl_xor_sync(~0u, sum, i);
  sum *= a.scale;
  return a.soft_cap ? a.soft_cap * tanhf(__fdividef(sum, a.soft_cap)) : sum;
}

// A block takes one row, and its warps share out the row's parts. A single key is a part like a
// split: its value is the output, and its score the logsumexp.
extern "C" __global__ void __launch_bounds__(1024) fmha_merge_splits(const Arguments a) {
  // For each warp: its unnormalised output, its row max and its row sum.
  extern __shared__ float results[][kLargestHead + 2];
  const unsigned head = blockIdx.y, kv_head = head / a.group, b = blockIdx.x / a.queries;
  const int t = blockIdx.x % a.queries;
  const int64 row = 1LL * blockIdx.x * a.heads + head;
  AwaitInputs();
  const Eight query(a.q, row, a.k_size);
  const Example example(a, b);
  const int start = max(example.origin + t - a.left, example.first);
  const int stop = t < example.queries ? min(example.origin + t + a.right + 1, example.keys) : 0;
  const bool has_interior = start < stop && example.high;
  const int splits = has_interior ? a.splits : 0, before = has_interior ? example.low - start : 0;
  const int resume = has_interior ? example.high : start;

  // The row max starts finite, so that a score of -inf gets a probability of 0 and not NaN.
  float peak = -3.4028234e38f, total = 0, sums[8] = {};
#pragma unroll 1
  for (int i = int(threadIdx.y) - splits; i < before + max(stop - resume, 0); i += blockDim.y) {
    const int slot = b * a.splits + i + splits;
    const int64 task = 1LL * slot * a.kv_heads + kv_head;
    const int64 place =
        i < 0 ? task * a.rows + t * a.group + head % a.group
              : Token(a, b, i + (i < before ? start : resume - before)) * a.kv_heads + kv_head;
    const Eight value(i < 0 ? a.split_o : a.v, place, a.v_size);
    const float score = i < 0 ? a.split_stats[place] : Score(a, query, Eight(a.k, place, a.k_size));
    if (i < 0 && a.split_keys[slot] == 0) continue;
    const float new_peak = fmaxf(peak, score);
    const float decay = __expf(peak - new_peak), weight = __expf(score - new_peak);
    peak = new_peak, total = total * decay + weight;
    for (int j = 0; j < 8; ++j) sums[j] = sums[j] * decay + weight * value[j];
  }
  float* const own = results[threadIdx.y];
  for (int j = 0; j < 8; ++j) own[8 * threadIdx.x + j] = sums[j];
  own[kLargestHead] = peak, own[kLargestHead + 1] = total;
  __syncthreads();

  // Merges the warps' results. In each warp, lane i weighs the result of warp i.
  const bool exists = threadIdx.x < blockDim.y;
  const float* const other = results[exists ? threadIdx.x : 0];
  peak = other[kLargestHead];
  for (int i = 16; i; i /= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, i));
  const float weight = exists ? __expf(other[kLargestHead] - peak) : 0;
  total = weight * other[kLargestHead + 1];
  for (int i = 16; i; i /= 2) total += __shfl_xor_sync(~0u, total, i);
  if (threadIdx.x + threadIdx.y == 0) {
    a.stats[(1LL * b * a.heads + head) * a.queries + t] = peak + __logf(total);
  }
#pragma unroll 1
  for (int first = 32 * threadIdx.y; first < a.v_size; first += 32 * blockDim.y) {
    const int entry = first + threadIdx.x;
    float sum = 0;
#pragma unroll 2
    for (int i = 0; i < blockDim.y; ++i) sum += __shfl_sync(~0u, weight, i) * results[i][entry];
    const float mean = total ? __fdividef(sum, total) : 0;
    if (entry < a.v_size) a.o[row * a.v_size + entry] = Narrowed(mean);
  }
}
