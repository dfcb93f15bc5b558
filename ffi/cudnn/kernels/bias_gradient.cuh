// The kernel for a bias gradient, which ../bias_gradient.h explains.
//
// A block owns one tile of the result, and each of its two warpgroups half of the rows. Thread 0
// also fills the ring of stages. The FMHA_ macros below are 0 or 1.
#include "bias_gradient_arguments.h"

using namespace fmha::cudnn::bias_gradient;

#if FMHA_FLOAT16
#define FMHA_HALF "f16"
#else
#define FMHA_HALF "bf16"
#endif

#if FMHA_FLOAT32_BIAS
typedef float Bias;
#else
typedef unsigned short Bias;
#endif

#if FMHA_FLOAT32_RESULT
typedef float Result;
#else
typedef unsigned short Result;
#endif

constexpr bool kHasLengths = FMHA_LENGTHS, kHasMask = FMHA_MASK, kHasDropout = FMHA_DROPOUT;

typedef unsigned long long uint64;

template <typename T>
__device__ T* RowOf(const Scores& x, int example, int head, int row) {
  return (T*)x.data + (example * x.example + head * x.head + row * x.row);
}

__device__ int Clamp(int x, int low, int high) { return max(low, min(x, high)); }

__device__ unsigned Address(const void* shared) { return __cvta_generic_to_shared(shared); }

__device__ void Convert(float from, float& to) { to = from; }
__device__ void Convert(unsigned short from, float& to) {
  asm("cvt.f32." FMHA_HALF " %0, %1;" : "=f"(to) : "h"(from));
}
__device__ void Convert(float from, unsigned short& to) {
  asm("cvt.rn." FMHA_HALF ".f32 %0, %1;" : "=h"(to) : "f"(from));
}

__device__ float Exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504f));
  return result;
}

// Which keys the rows of one example see, by their positions.
struct Band {
  int queries, keys, origin, left, right;

  __device__ Band(const Arguments& a, int example) : left(a.left), right(a.right) {
    queries = kHasLengths ? Clamp(a.q_lengths[example], 0, a.queries) : a.queries;
    keys = kHasLengths ? Clamp(a.kv_lengths[example], 0, a.keys) : a.keys;
    origin = a.bottom_right ? keys - queries : 0;
  }
  __device__ int Begin(int row) const { return max(origin + row - left, 0); }
  __device__ int End(int row) const { return min(origin + row + right + 1, keys); }
};

// The tile of dbias that this block computes.
struct Tile {
  int example, head, row, key;

  __device__ Tile(const Arguments& a) {
    const unsigned across = (a.keys + kKeys - 1) / kKeys, down = (a.queries + kRows - 1) / kRows;
    const unsigned part = blockIdx.x / across / down;
    key = blockIdx.x % across * kKeys, row = blockIdx.x / across % down * kRows;
    example = part / a.head_parts, head = part % a.head_parts;
  }
  __device__ bool Meets(const Band& band) const {
    const int last = min(row + kRows, band.queries) - 1;
    return last >= row && band.Begin(row) < min(key + kKeys, band.keys) && band.End(last) > key;
  }
};

// Iterates over the terms of a tile's sum: the dS of each example and head that shares the tile.
struct Term {
  int example, head;

  __device__ Term(const Arguments& a, const Tile& tile) : example(tile.example), head(tile.head) {
    if (!kHasLengths && !tile.Meets(Band(a, example))) example = a.examples;
    SkipHidden(a, tile);
  }
  __device__ bool Exists(const Arguments& a) const { return example < a.examples; }
  __device__ void Advance(const Arguments& a, const Tile& tile) {
    head += a.head_parts;
    if (head < a.heads) return;
    example += a.example_parts, head = tile.head;
    SkipHidden(a, tile);
  }
  __device__ void SkipHidden(const Arguments& a, const Tile& tile) {
    while (kHasLengths && Exists(a) && !tile.Meets(Band(a, example))) example += a.example_parts;
  }
};

// Starts a TMA load. Entries outside the array arrive as zeros.
__device__ void StartCopy(char* target, const TokenMap& map, int column, int token, int head,
                          int example, unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(Address(target)),
      "l"(&map), "r"(column), "r"(head), "r"(token), "r"(example), "r"(barrier)
      : "memory");
}

// The producer, on one thread. For each term it loads the operands of Q K^T, then those of dO V^T.
struct Filler {
  Term term;
  int column = 0, stage = 0;
  bool of_values = false;

  __device__ void StartNext(const Arguments& a, const Tile& tile, Shared& shared) {
    if (!term.Exists(a)) return;
    char* const target = shared.stages[stage];
    const unsigned barrier = Address(&shared.filled[stage]);
    const unsigned stats_bytes = 16 * min(a.queries - tile.row, kRows);
    const long long row = (1LL * term.example * a.heads + term.head) * a.queries + tile.row;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(kFactorBytes + stats_bytes)
                 : "memory");
    StartCopy(target, of_values ? a.d_out : a.q, column, tile.row, term.head, term.example,
              barrier);
    StartCopy(target + kRows * kTokenBytes, of_values ? a.v : a.k, column, tile.key,
              unsigned(term.head) / a.group, term.example, barrier);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(Address(target + kFactorBytes)),
        "l"((const float4*)a.row_stats + row), "r"(stats_bytes), "r"(barrier)
        : "memory");

    stage = (stage + 1) % kStages, column += kColumns;
    if (column < (of_values ? a.v_size : a.k_size)) return;
    if (of_values) term.Advance(a, tile);
    column = 0, of_values = !of_values;
  }
};

// Waits until the stage with pipeline index `count` is full, and returns it.
__device__ const char* AwaitStage(Shared& shared, unsigned count) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(Address(&shared.filled[count % kStages])),
      "r"(count / kStages % 2)
      : "memory");
  return shared.stages[count % kStages];
}

#define FMHA_4(x, i) "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3])
#define FMHA_16(x, i) FMHA_4(x, i), FMHA_4(x, i + 4), FMHA_4(x, i + 8), FMHA_4(x, i + 12)
#define FMHA_32(x) FMHA_16(x, 0), FMHA_16(x, 16)

// Starts square (+)= rows @ keys.T, for two operands of 64 tokens and 64 columns.
__device__ void StartProduct(float (&square)[32], const char* rows, const char* keys, bool add) {
  const auto descriptor = [](const char* factor) {
    // The 128-byte swizzle; then in units of 16 bytes, the stride of eight tokens and the address.
    return uint64(1) << 62 | uint64(64) << 32 | 1 << 16 | (Address(factor) & 0x3FFFF) >> 4;
  };
  asm volatile("wgmma.fence.sync.aligned;" : FMHA_32(square)::"memory");
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %34, 0;"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32." FMHA_HALF "." FMHA_HALF
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18,"
        " %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
        " %32, %33, add, 1, 1, 0, 0; }"
        : FMHA_32(square)
        : "l"(descriptor(rows) + 2 * step), "l"(descriptor(keys) + 2 * step),
          "r"(int(add || step > 0)));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ void FinishProduct(float (&square)[32]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : FMHA_32(square)::"memory");
}

// A thread holds 32 entries of the tile, in two rows. In a bit mask of them, a row takes 16 bits.
__device__ constexpr int Half(int entry) { return entry / 2 % 2; }
__device__ constexpr int KeyOf(int entry) { return entry / 4 * 8 + entry % 2; }
__device__ constexpr unsigned Bit(int entry) {
  return 1u << (16 * Half(entry) + entry / 4 * 2 + entry % 2);
}

// A bit mask of the entries that the band keeps, for the thread whose first is at (row, key).
__device__ unsigned InBand(const Band& band, int row, int key) {
  const auto before = [&](int end) {
    const int distance = Clamp(end - key, 0, kKeys);
    return (1u << (distance / 8 * 2 + min(distance % 8, 2))) - 1;
  };
  const auto in_row = [&](int row) {
    return row < band.queries ? before(band.End(row)) & ~before(band.Begin(row)) : 0;
  };
  return in_row(row) | in_row(row + 8) << 16;
}

// As InBand, for a mask array. Indices past the array's ends read its last row and key.
__device__ unsigned InMask(const Arguments& a, const Scores& mask, Term term, int row, int key) {
  typedef unsigned char Byte;
  const Byte* rows[] = {RowOf<Byte>(mask, term.example, term.head, min(row, a.queries - 1)),
                        RowOf<Byte>(mask, term.example, term.head, min(row + 8, a.queries - 1))};
  unsigned kept = 0;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (__ldg(rows[Half(i)] + unsigned(min(key + KeyOf(i), mask.last_key)))) kept |= Bit(i);
  }
  return kept;
}

// Between memory and the tile, a thread moves every kRowStep-th entry of one key.
constexpr int kRowStep = kThreads / kKeys;

template <typename T>
struct Column {
  T* first;
  long long step;
  int row, key, rows;

  __device__ Column(const Arguments& a, const Tile& tile, const Scores& x) {
    row = threadIdx.x / kKeys, key = threadIdx.x % kKeys;
    first = RowOf<T>(x, tile.example, tile.head, tile.row + row) + tile.key + key;
    step = kRowStep * x.row;
    rows = tile.key + key < a.keys ? a.queries - tile.row - row : 0;
  }
  __device__ void Load(Shared& shared) {
    T values[kRows / kRowStep] = {};
#pragma unroll
    for (int i = 0; i < kRows; i += kRowStep, first += step) {
      if (i < rows) values[i / kRowStep] = __ldg(first);
    }
#pragma unroll
    for (int i = 0; i < kRows; i += kRowStep) {
      Convert(values[i / kRowStep], shared.tile[row + i][key]);
    }
  }
  __device__ void Store(const Shared& shared) {
#pragma unroll
    for (int i = 0; i < kRows; i += kRowStep, first += step) {
      T value;
      Convert(shared.tile[row + i][key], value);
      if (i < rows) *first = value;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    fmha_bias_gradient(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  const Tile tile(a);
  Term term(a, tile);
  Filler filler = {term};
  if (threadIdx.x == 0) {
    for (uint64& barrier : shared.filled) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(Address(&barrier)) : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#pragma unroll 1
    for (int i = 1; i < kStages; ++i) filler.StartNext(a, tile, shared);
  }
  if (term.Exists(a)) Column<Bias>(a, tile, a.bias).Load(shared);

  // The warpgroup's first row. The shuffle tells the compiler that a warp's threads agree on it.
  const int top = __shfl_sync(~0u, threadIdx.x / 128, 0) * (kRows / 2);
  // The thread's first entry in the tile, where wgmma puts it.
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, key = threadIdx.x % 4 * 2;
  const auto pair = [&](int i) { return (float2*)&shared.tile[row + 8 * Half(i)][key + KeyOf(i)]; };

  // Runs the next GEMM, and returns the statistics of the thread's first row.
  unsigned used = 0;
  const auto multiply = [&](float (&product)[32], int size) {
    for (int column = 0;; column += kColumns) {
      // Once all threads pass this barrier, the previous stage may be filled again.
      __syncthreads();
      const char* stage = AwaitStage(shared, used++);
      StartProduct(product, stage + top * kTokenBytes, stage + kRows * kTokenBytes, column > 0);
      if (threadIdx.x == 0) filler.StartNext(a, tile, shared);
      __syncwarp();
      FinishProduct(product);
      if (column + kColumns >= size) return (const float4*)(stage + kFactorBytes) + row;
    }
  };

  float sum[32] = {};
  for (; term.Exists(a); term.Advance(a, tile)) {
    unsigned seen = InBand(Band(a, term.example), tile.row + row, tile.key + key), kept;
    if (kHasMask) seen &= InMask(a, a.mask, term, tile.row + row, tile.key + key);
    if (kHasDropout) kept = InMask(a, a.dropout_mask, term, tile.row + row, tile.key + key);

    float weights[32], d_weights[32];
    // A row's statistics are (logsumexp, offset, delta, unused).
    const float4* stats = multiply(weights, a.k_size);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float2 bias = *pair(i & ~1);
      const float score = weights[i] * a.scale + (i % 2 ? bias.y : bias.x);
      weights[i] = Exp(score - stats[8 * Half(i)].y - stats[8 * Half(i)].x);
    }
    // A logsumexp of -inf marks a row that sees nothing.
    if (__float_as_uint(stats[0].x) == 0xFF800000) seen &= 0xFFFF0000;
    if (__float_as_uint(stats[8].x) == 0xFF800000) seen &= 0x0000FFFF;

    stats = multiply(d_weights, a.v_size);
    const float means[] = {stats[0].z, stats[8].z};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float factor = !kHasDropout ? 1 : kept & Bit(i) ? a.dropout_scale : 0;
      // A masked entry may be NaN, so it is left out rather than multiplied by zero.
      if (seen & Bit(i)) sum[i] += weights[i] * (d_weights[i] * factor - means[Half(i)]);
    }
  }

#pragma unroll
  for (int i = 0; i < 32; i += 2) *pair(i) = {sum[i], sum[i + 1]};
  __syncthreads();
  Column<Result>(a, tile, a.d_bias).Store(shared);
}
